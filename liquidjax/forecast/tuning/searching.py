"""The search, from bars to a verdict."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from liquidjax.config import Config, flatten
from liquidjax.errors import DataError, RunError, keeping_warnings, warn
from liquidjax.market import Bars, leaks
from liquidjax.market.bars import reading_warnings
from liquidjax.market.splits import Splits
from liquidjax.report.progress import Display
from liquidjax.store.folder import Record, RunFolder
from liquidjax.search import loop
from liquidjax.search.space import Point
from liquidjax.swarm.evaluation import warn_if_ignored
from liquidjax.swarm.training import Hosts, MonitorOptions, Plan, Progress
from liquidjax.hosts import connected_hosts
from liquidjax.forecast.dataset import Dataset, burn_in, training_stride
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import THRESHOLDS, Settings, as_space
from liquidjax.forecast.tuning import manifest, monitoring
from liquidjax.forecast.tuning.conclusion import conclude, lost_leaders
from liquidjax.forecast.tuning.run import Run
from liquidjax.forecast.tuning.study import Result, Study, score

_ROUNDING = 1e-4  # By this share, a validation loss may differ on another processor.


def tune(
    bars: Bars,
    config: Config = None,
    workdir: str | os.PathLike | None = None,
    *,
    progress: bool = True,
) -> Run:
    """Searches for the best forecaster, and scores it once on a holdout that the search never saw.

    Called again with the same bars, config and folder, it resumes. More generations extend a run.
    Under `jax.distributed`, call it alike on every host; only host 0 uses the folder.

    Args:
        bars: From `market.read_bars`.
        config: From `default_config`, or a dictionary of the keys that differ from it.
        workdir: The run folder. Default: `runs/SYMBOL`.
        progress: Whether to show progress on standard error.

    Returns:
        The finished run. Printed, it shows the scorecard and the verdict.
    """
    return _run("tune", bars, Settings.parse(config), workdir, progress)


def train(
    bars: Bars,
    config: Config = None,
    workdir: str | os.PathLike | None = None,
    *,
    progress: bool = True,
) -> Run:
    """Trains the one network that `config.hyperparameters` describes, and scores it as `tune` does.

    Args:
        bars, config, progress: As for `tune`.
        workdir: The run folder. Default: `runs/SYMBOL-train`.

    Returns:
        The finished run.
    """
    return _run("train", bars, Settings.parse(config), workdir, progress)


def _run(
    command: str, bars: Bars, settings: Settings, workdir: str | os.PathLike | None, progress: bool
) -> Run:
    if not isinstance(bars, Bars):
        raise DataError(f"Expected bars from market.read_bars; got {type(bars).__name__}.")
    folder = RunFolder(default_folder(command, bars) if workdir is None else workdir)
    particles, generations = settings.search.particles, settings.search.generations
    if command == "train":
        particles = generations = 1

    with connected_hosts() as hosts, contextlib.ExitStack() as stack:
        splits = settings.splits(bars)
        _check_hosts_agree(hosts, manifest.identity(command, bars, settings))
        kept = hosts.from_first(lambda: manifest.kept_defaults(folder, settings))
        settings = Settings.parse({**settings.values, **kept})
        identity = manifest.identity(command, bars, settings)
        monitoring.check(command, settings)
        warn_if_ignored([settings.particle({})], settings.train.optimizer)
        with keeping_warnings() as warned:
            study = Study(bars, splits, settings)
            _check_data(study.dataset, bars, splits)
        warnings = [*reading_warnings(bars), *warned]

        def open_folder() -> tuple[Record, list[Record], int]:
            # All that can be refused is refused before the folder is touched.
            stored = manifest.stored_run(folder, identity)
            if stored is None:
                shortest = study.dataset.training(splits.folds[0].train)
                record = manifest.decide(settings, shortest, fixed=command == "train")
            else:
                record = manifest.with_budget(stored, settings)
            study.check_fits(plan := Plan(**record["plan"]), as_space(record["ranges"]))
            stack.enter_context(folder.locked())
            if manifest.stored_run(folder, identity) != stored:
                raise RunError(f"Another process has just used {folder.path}. Try again.")
            trials = folder.read_generations(particles)
            if len(trials) < particles * generations:
                plan.check_can_train()
                folder.write_config(record | identity)
            return record, trials, folder.count_concluded()

        record, trials, concluded = hosts.from_first(open_folder)
        if len(trials) < concluded:
            warn(f"{folder.trials} was cut, so the trials from {len(trials)} on are trained again.")
            generations = max(generations, concluded // particles)
        done = len(trials) // particles
        with Display(generations, done=done, visible=progress and hosts.index == 0) as display:
            if kept:
                earlier = ", ".join(f"{key}={value}" for key, value in kept.items())
                display.say(f"{folder.path} keeps {earlier}, with which it began.")
            if done < generations:
                display.say(f"{'Resuming' if done else 'Starting'} {folder.path} on {bars}.")
                options = monitoring.plan(command, settings, folder, hosts, display.say)
                search = Search(study, record, folder, hosts, display, options)
                trials = search.run(trials, particles, generations)
            if lost := hosts.from_first(lambda: lost_leaders(folder, trials, study)):
                search = Search(study, record, folder, hosts, display, None)
                search.retrain(lost, trials, particles)
            summary = hosts.from_first(
                lambda: conclude(folder, study, bars, splits.holdout, warnings, display)
            )
    if command == "train":
        monitoring.warn_if_untracked(settings, summary)
    return Run._with_summary(folder.path, summary)


def _check_data(data: Dataset, bars: Bars, splits: Splits) -> None:
    """Says now what would otherwise show only once the search is over."""
    shortest, trained = splits.folds[0].train, splits.folds[-1].train
    if training_stride(shortest, data.length) < data.length - burn_in(data.length):
        warn(f"The data is short, so its {len(data.training(shortest))} training windows overlap.")
    data.inputs.check(bars)
    data.target.check_known(bars, [splits.holdout])
    for rows in (splits.folds[-1].validation, splits.holdout):
        data.inputs.warn_of_columns(bars[rows])
    data.inputs.warn_of_markets(bars[trained.start :])
    leaks.warn_of_leaks(bars, slice(None), data.inputs.columns, data.target)
    if data.target.column and (interval := bars.options.get("interval")):
        warn(
            f"Each {interval} bar takes the last known value of {data.target.column.name!r} within"
            " it. Check that this looks only past the bar's close, by at most target.horizon bars."
        )


def _check_hosts_agree(hosts: Hosts, identity: Record) -> None:
    mine = {"command": identity["command"], "bars": identity["data"]["fingerprint"]}
    first, *others = hosts.gather_json(mine | flatten(identity["config"]))
    for index, theirs in enumerate(others, 1):
        if differences := ", ".join(key for key in first if theirs.get(key) != first[key]):
            raise RunError(f"Host {index} has other bars or settings than host 0: {differences}.")


def default_folder(command: str, bars: Bars) -> Path:
    name = re.sub(r"[^\w.-]+", "_", bars.symbol or "").strip(".") or "bars"
    return Path("runs", name if command == "tune" else f"{name}-{command}")


@dataclasses.dataclass
class Search:
    """Every host runs the same searcher on the same trials. Host 0 alone writes."""

    study: Study
    manifest: Record
    folder: RunFolder
    hosts: Hosts
    display: Display
    options: MonitorOptions | None

    def __post_init__(self) -> None:
        self._space = as_space(self.manifest["ranges"])
        self._swarm = self.study.swarm(Plan(**self.manifest["plan"]), self.options)
        self._progress = Progress(0, compiling=False)
        self._results: dict[int, Result] = {}  # This host's share of the latest generation.

    def run(self, trials: list[Record], particles: int, generations: int) -> list[Record]:
        settings, space, search = self.study.settings, self._space, self.study.settings.search
        if search.objective == "loss":
            space = {name: space[name] for name in space if name not in THRESHOLDS}
        start = settings.seed, settings.hyperparameters
        return loop.run(
            loop.searcher(search.method, space, particles, *start, search.neighbourhood),
            trials,
            particles=particles,
            generations=generations,
            keep=search.ensemble,
            evaluate=self._evaluate,
            score=score,
            commit=lambda trials, leaders: self._commit(trials, particles, leaders),
        )

    def retrain(self, lost: list[int], trials: list[Record], particles: int) -> None:
        """Saves these leaders again. Their whole generations train, to round as they did."""
        folder, (*others, last) = self.folder, map(str, sorted(lost))
        names = f"trials {', '.join(others)} and {last}" if others else f"trial {last}"
        fault = f"The weights of {names} are missing or damaged, in {folder.model} and leader-N"
        warn(f"{fault}, so they are trained again.")
        for first in sorted({n - n % particles for n in lost}):
            points = [trial["hyperparameters"] for trial in trials[first : first + particles]]
            for again in self._evaluate(points, trials[:first]):
                if (n := again["trial"]) not in lost:
                    continue
                old, new = trials[n]["val_loss"], again["val_loss"]
                if again["status"] != "ok" or not math.isclose(new, old, rel_tol=_ROUNDING):
                    raise RunError(
                        f"{fault}. Trained again, trial {n} has a validation loss of {new} and not"
                        f" {old}. Put {folder.model} or {folder.leader(n)} back, or start again in"
                        " another folder."
                    )
                model = self._fetch(n)
                if self.hosts.index == 0:
                    model.save(folder.leader(n))

    def _evaluate(self, points: list[Point], earlier: list[Record]) -> list[Record]:
        first = len(earlier)
        self._results.clear()
        results = self.study.evaluate(
            self._swarm, points, self._space, earlier, self._observe, self.hosts
        )
        self._results.update((first + i, result) for i, result in results.items())
        shares = self.hosts.gather_json([[i, result.record] for i, result in results.items()])
        records = dict(pair for share in shares for pair in share)
        return [
            {"trial": first + i, "generation": first // len(points), **records[i]}
            for i in range(len(points))
        ]

    def _commit(self, trials: list[Record], new: int, leaders: list[int]) -> None:
        latest, folder = trials[-new:], self.folder
        models = {i: self._fetch(i) for i in leaders if i >= len(trials) - new}
        if self.hosts.index == 0:
            folder.commit(trials, new, leaders, lambda i: models[i].save(folder.leader(i)))
            if self.study.settings.monitor.tensorboard:
                monitoring.write_epoch_curves(folder, latest)
        self.display.count(*map(sum, zip(*self.hosts.gather_json(self._progress[2:]), strict=True)))
        self.display.finish_step(_standing(latest, trials[leaders[0]] if leaders else None))

    def _fetch(self, trial: int) -> Any:
        """Brings a trial's model to host 0, from whichever host trained it."""
        model = self._results[trial].model if trial in self._results else None
        message = model.to_bytes() if model and self.hosts.index else b""
        sent = b"".join(self.hosts.gather(message, only_to_first=True))
        return ForecastModel.from_bytes(sent) if sent else model

    def _observe(self, progress: Progress) -> None:
        self.hosts.check()
        self._progress = progress
        self.display.update(*progress)


def _standing(latest: Sequence[Record], best: Record | None) -> str:
    parts = ["no winner yet"]
    if best is not None:
        parts = [f"best objective {best['objective']:.5g} (trial {best['trial']})"]
    for status, text in {"pruned": "pruned to save time", "too_large": "too large"}.items():
        if count := sum(trial["status"] == status for trial in latest):
            parts.append(f"{count} {text}")
    return "; ".join(parts)
