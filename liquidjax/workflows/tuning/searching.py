"""The search, from bars to a verdict."""

import contextlib
import os
import re
from pathlib import Path

from liquidjax.config import flatten
from liquidjax.errors import DataError, RunError
from liquidjax.market import Bars
from liquidjax.report.progress import Display
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.swarm.evaluation import warn_if_ignored
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training.hosts import Hosts, connected_hosts
from liquidjax.swarm.training.plan import Plan
from liquidjax.workflows.settings import Config, Settings, as_space
from liquidjax.workflows.tuning import manifest, monitoring
from liquidjax.workflows.tuning.conclusion import conclude
from liquidjax.workflows.tuning.generations import Search
from liquidjax.workflows.tuning.run import Run
from liquidjax.workflows.tuning.study import Study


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
    folder = RunFolder(_default_folder(command, bars) if workdir is None else workdir)
    particles, generations = settings["search.particles"], settings["search.generations"]
    if command == "train":
        particles = generations = 1

    with connected_hosts() as hosts, contextlib.ExitStack() as stack:
        splits = settings.splits(len(bars))
        identity = manifest.identity(command, bars, settings)
        _check_hosts_agree(hosts, identity)
        monitoring.check(command, settings)
        warn_if_ignored([Particle.parse(settings.unsearched)], settings["train.optimizer"])
        study = Study(bars, splits, settings)

        def open_folder() -> tuple[Record, list[Record]]:
            # All that can be refused is refused before the folder is touched.
            stored = manifest.stored_run(folder, identity)
            if stored is None:
                shortest = study.dataset.training(splits.folds[0].train)
                record = manifest.decide(settings, shortest, fixed=command == "train")
            else:
                record = manifest.with_budget(stored, settings)
            study.check_fits(Plan(**record["plan"]), as_space(record["ranges"]))
            stack.enter_context(folder.locked())
            if manifest.stored_run(folder, identity) != stored:
                raise RunError(f"Another process has just used {folder.path}. Try again.")
            trials = folder.read_trials()
            if len(trials) % particles:
                raise RunError(
                    f"{folder.path}/trials.jsonl was edited: it ends inside a generation."
                )
            if len(trials) < particles * generations:
                folder.write_config(record | identity)
            return record, trials

        record, trials = hosts.from_first(open_folder)
        done = len(trials) // particles
        with Display(generations, done=done, visible=progress and hosts.index == 0) as display:
            if done < generations:
                display.say(f"{'Resuming' if done else 'Starting'} {folder.path} on {bars}.")
                watch = monitoring.plan(command, settings, folder, hosts, display.say)
                search = Search(study, settings, record, particles, folder, hosts, display, watch)
                search.run(trials, generations)
            summary = hosts.from_first(
                lambda: conclude(folder, study, bars, splits.holdout, display)
            )
    if command == "train":
        monitoring.warn_if_untracked(settings, summary)
    return Run._with_summary(folder.path, summary)


def _check_hosts_agree(hosts: Hosts, identity: Record) -> None:
    mine = {"command": identity["command"], "bars": identity["data"]["fingerprint"]}
    first, *others = hosts.gather_json(mine | flatten(identity["config"]))
    for index, theirs in enumerate(others, 1):
        if differences := ", ".join(key for key in first if theirs.get(key) != first[key]):
            raise RunError(f"Host {index} has other bars or settings than host 0: {differences}.")


def _default_folder(command: str, bars: Bars) -> Path:
    name = re.sub(r"[^\w.-]+", "_", bars.symbol or "").strip(".") or "bars"
    return Path("runs", name if command == "tune" else f"{name}-{command}")
