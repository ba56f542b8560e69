"""The search, from bars to a verdict."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from liquidjax.errors import DataError, RunError
from liquidjax.market import Bars
from liquidjax.market.csv_writer import write_csv
from liquidjax.market.splits import Splits, purged_splits
from liquidjax.report.progress import Display
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.search import PSO, RandomSearch
from liquidjax.search.space import Space
from liquidjax.swarm.plan import Plan
from liquidjax.workflows import manifest
from liquidjax.workflows.forecaster import load
from liquidjax.workflows.run import Run
from liquidjax.workflows.settings import THRESHOLDS, Config, Settings, as_space
from liquidjax.workflows.study import Study


def tune(
    bars: Bars,
    config: Config = None,
    workdir: str | os.PathLike | None = None,
    *,
    progress: bool = True,
) -> Run:
    """Searches for the best forecaster, and scores it once on a holdout that the search never saw.

    Called again with the same bars, config and folder, it resumes. More generations extend a run.

    Args:
        bars: From `market.read_bars`.
        config: From `default_config`, or a dictionary of the keys that differ from it.
        workdir: The run folder. Default: `runs/SYMBOL`.
        progress: Whether to show progress on standard error.
    """
    return _run("tune", bars, Settings.parse(config), workdir, progress)


def train(
    bars: Bars,
    config: Config = None,
    workdir: str | os.PathLike | None = None,
    *,
    progress: bool = True,
) -> Run:
    """As `tune`, for the one model `config.hyperparameters`, by default in `runs/SYMBOL-train`."""
    return _run("train", bars, Settings.parse(config), workdir, progress)


def _run(
    command: str, bars: Bars, settings: Settings, workdir: str | os.PathLike | None, progress: bool
) -> Run:
    if not isinstance(bars, Bars):
        raise DataError(f"Expected bars from market.read_bars; got {type(bars).__name__}.")
    horizon, length = settings["target.horizon"], settings["train.sequence_length"]
    splits = purged_splits(len(bars), settings["split.holdout"], horizon, length)
    folder = RunFolder(_default_folder(command, bars) if workdir is None else workdir)
    identity = manifest.identity(command, bars, settings)

    def stored_config() -> Record | None:
        if (stored := folder.read_config()) is not None:
            manifest.check_same_run(folder.path, stored, identity)
        return stored

    stored_config()  # All that can be refused is refused before the folder is touched.
    study = Study(bars, splits, settings)
    with folder.locked():
        record = stored_config() or manifest.decide(settings, study.train, command == "train")
        trials = folder.read_trials()
        particles, generations = settings["search.particles"], settings["search.generations"]
        if command == "train":
            particles = generations = 1
        with Display(generations, done=len(trials) // particles, visible=progress) as display:
            if len(trials) < particles * generations:
                folder.write_config(record | identity)
                display.say(f"{'Resuming' if trials else 'Starting'} {folder.path} on {bars}.")
                _search(folder, study, settings, record, (particles, generations), display)
            _conclude(folder, bars, splits, display)
        return Run(folder.path)


def _search(
    folder: RunFolder,
    study: Study,
    settings: Settings,
    record: Record,
    size: tuple[int, int],
    display: Display,
) -> None:
    """Replays the recorded generations to the optimizer, then runs and records the rest."""
    particles, generations = size
    space, swarm = as_space(record["ranges"]), study.swarm(Plan(**record["plan"]))
    optimizer = _optimizer(settings, space, particles)
    trials = folder.read_trials()
    for generation in range(generations):
        first = generation * particles
        if first == len(trials):
            results = study.evaluate(swarm, optimizer.ask(), space, lambda p: display.update(*p))
            trials += [
                {"trial": first + i, "generation": generation, **result.record}
                for i, result in enumerate(results)
            ]
            best = _best(trials)
            leader = None if best is None else best["trial"]
            if leader is not None and leader >= first and (model := results[leader - first].model):
                model.save(folder.leader(leader))
            folder.write_trials(trials)
            folder.drop_leaders(keep=leader)
            display.finish_step(_standing(trials[first:], best))
        elif first + particles > len(trials):
            raise RunError(f"{folder.path}/trials.jsonl ends inside a generation: it was edited.")
        optimizer.tell([_score(trial) for trial in trials[first : first + particles]])


def _conclude(folder: RunFolder, bars: Bars, splits: Splits, display: Display) -> None:
    """Scores the winner on the holdout, unless that is done already."""
    trials, earlier = folder.read_trials(), folder.read_summary()
    if earlier is not None and earlier["trials"] == len(trials):
        display.say(f"{folder.path} is finished, with {len(trials)} trials.")
        return
    if (best := _best(trials)) is None:
        raise RunError(
            f"Every trial diverged: none of {len(trials)} had a finite validation loss."
            " Lower learning_rate, and start again in another folder."
        )
    folder.drop_leaders(keep=best["trial"])
    folder.crown(best["trial"])
    card = load(folder.path).backtest(bars, start=bars.time[splits.holdout.start])
    write_csv(card.rows, folder.path / "holdout.csv")
    folder.write_summary(
        {
            "verdict": card.verdict,
            "holdout": card.figures,
            "holdout_scored": 1 if earlier is None else earlier["holdout_scored"] + 1,
            "trials": len(trials),
            "best": best,
        }
    )


def _optimizer(settings: Settings, space: Space, particles: int) -> PSO | RandomSearch:
    if settings["search.objective"] == "loss":
        space = {name: space[name] for name in space if name not in THRESHOLDS}
    seed, start = settings["seed"], settings.hyperparameters
    if settings["search.method"] == "random":
        return RandomSearch(space, particles, seed=seed, start=start)
    neighbourhood = settings["search.neighbourhood"]
    return PSO(space, particles, seed=seed, start=start, neighbourhood=neighbourhood)


def _score(trial: Record) -> tuple[float, float] | None:
    return None if trial["objective"] is None else (trial["objective"], trial["val_loss"])


def _best(trials: Sequence[Record]) -> Record | None:
    finished = (trial for trial in trials if trial["status"] == "ok")
    return min(finished, key=lambda trial: _score(trial) or (), default=None)


def _standing(latest: Sequence[Record], best: Record | None) -> str:
    standing = "no winner yet"
    if best is not None:
        standing = f"best objective {best['objective']:.5g} (trial {best['trial']})"
    diverged = sum(trial["status"] == "diverged" for trial in latest)
    return f"{standing}; {diverged} diverged" if diverged else standing


def _default_folder(command: str, bars: Bars) -> Path:
    name = re.sub(r"[^\w.-]+", "_", bars.symbol or "").strip(".") or "bars"
    return Path("runs", name if command == "tune" else f"{name}-{command}")
