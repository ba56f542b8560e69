"""The search, from bars to a verdict."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from liquidjax.config import Config
from liquidjax.errors import DataError, RunError, keeping_warnings, warn
from liquidjax.forecast.dataset import Dataset, burn_in, training_stride
from liquidjax.forecast.settings import Settings, as_space
from liquidjax.forecast.tuning import manifest, market_wide, monitoring
from liquidjax.forecast.tuning.conclusion import conclude
from liquidjax.forecast.tuning.run import Run
from liquidjax.forecast.tuning.study import Study
from liquidjax.hosts import connected_hosts
from liquidjax.market import Bars, Universe, leaks
from liquidjax.market.features import WARM_UP
from liquidjax.market.io.files import stem
from liquidjax.market.splits import Splits
from liquidjax.market.targets import Column
from liquidjax.market.universe.members import listing, reading_warnings
from liquidjax.market.universe.panel import Panel
from liquidjax.report.progress import Display
from liquidjax.store.records import Manifest
from liquidjax.store.runs import RunFolder


def tune(
    bars: Bars | Universe,
    config: Config = None,
    workdir: str | os.PathLike | None = None,
    *,
    progress: bool = True,
) -> Run:
    """Searches for the best forecaster, and scores it once on a holdout that the search never saw.

    Called again with the same bars, config and folder, it resumes. More generations extend a run.
    Under `jax.distributed`, call it alike on every host; only host 0 uses the folder.

    Args:
        bars: From `market.read_bars` or, for one model of many instruments, `read_universe`.
        config: From `default_config`, or a dictionary of the keys that differ from it.
        workdir: The run folder. Default: `runs/SYMBOL`, or for a universe its file's name.
        progress: Whether to show progress on standard error.

    Returns:
        The finished run. Printed, it shows the scorecard and the verdict.

    Examples:
        >>> bars = market.simulate(8000).bars
        >>> run = liquidjax.tune(bars, {"search.generations": 1}, "runs/example")
        >>> len(run.trials)
        8
    """
    return _run("tune", Universe.of(bars), Settings.parse(config), workdir, progress)


def train(
    bars: Bars | Universe,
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
    return _run("train", Universe.of(bars), Settings.parse(config), workdir, progress)


def _run(
    command: str,
    bars: Universe,
    settings: Settings,
    workdir: str | os.PathLike | None,
    progress: bool,
) -> Run:
    settings = settings.suited_to(bars) if command == "tune" else settings
    folder = RunFolder(default_folder(command, bars) if workdir is None else workdir)
    particles, generations = settings.search.particles, settings.search.generations
    if command == "train":
        particles = generations = 1

    with connected_hosts() as hosts, contextlib.ExitStack() as stack:
        say, splits = Display(1, visible=progress and hosts.index == 0).say, settings.splits(bars)
        data = manifest.identity(command, bars, settings)["data"]
        asked = {"command": command, "bars": data["fingerprint"], **settings.values}
        hosts.check_agree(asked, what="bars")
        stored: Manifest | None = hosts.from_first(folder.read_manifest)
        wanted, settings = settings, settings.continuing(stored)
        identity = manifest.identity(command, bars, settings)
        monitoring.check(command, settings)
        with keeping_warnings() as warned:
            is_wide = settings.tries_market_wide(bars) and manifest.keeps_market_wide(stored)
            study = Study(bars, splits, settings, is_wide)
            _check_data(study.dataset, bars, splits, bool(settings.features.market_wide))

        def decide() -> dict[str, Any]:
            if stored is not None:
                manifest.check_same(folder, stored, identity)
                kept = {k: v for k, v in stored.items() if k in ("ranges", "market_wide")}
                return kept | {"memory_mb": manifest.memory_budget(stored, settings)}
            shortest = study.dataset.training(splits.folds[0].train)
            ranges = manifest.narrowed_ranges(settings, shortest, fixed=command == "train")
            budget = manifest.memory_budget(None, settings)
            found: dict[str, Any] = {"memory_mb": budget, "ranges": ranges}
            if is_wide and settings.features.market_wide is None:
                say(f"Trying the market-wide inputs on {bars}.")
                found["market_wide"] = market_wide.weigh(study, ranges, budget)
            return found

        decided = hosts.from_first(decide)
        if is_wide and not manifest.keeps_market_wide(decided):
            study = study.without_market_wide()
        space, monitor = (
            as_space(decided["ranges"]),
            monitoring.options(command, settings, folder, hosts, say),
        )
        search = study.search(space, particles, memory_mb=decided["memory_mb"], monitor=monitor)

        def open_folder() -> tuple[int, int]:
            """All that could be refused has been, so the folder may now be touched."""
            stack.enter_context(folder.locked())
            if folder.read_manifest() != stored:
                raise RunError(f"Another process has just used {folder.path}. Try again.")
            if (count := len(folder.read_generations(particles))) < particles * generations:
                folder.write_manifest(identity | decided)
                monitoring.discard_step_curves(folder)
            return count, folder.count_concluded()

        count, concluded = hosts.from_first(open_folder)
        if count < concluded:
            warn(f"{folder.trials} was cut, so the trials from {count} on are trained again.")
            generations = max(generations, concluded // particles)
        if kept := [f"{k}={v}" for k, v in settings.values.items() if v != wanted.values[k]]:
            say(f"{folder.path} keeps {', '.join(kept)}, with which it began.")
        if count < particles * generations:
            say(f"{'Resuming' if count else 'Starting'} {folder.path} on {bars}.")

        def write_curves(_: object) -> None:
            if settings.monitor.tensorboard and hosts.index == 0:
                monitoring.write_epoch_curves(folder, search.records)

        search.run(generations, folder, on_generation=write_curves, progress=progress)
        write_curves(None)
        warnings = [*reading_warnings(bars), *warned]
        holdout = Panel.warm(bars, splits.holdout)
        summary = hosts.from_first(lambda: conclude(folder, study, search, holdout, warnings, say))
    if command == "train":
        monitoring.warn_if_untracked(settings, summary)
    return Run._with_summary(folder.path, summary)


def _check_data(data: Dataset, bars: Universe, splits: Splits, insists_on_wide: bool) -> None:
    """Says now what would otherwise show only once the search is over."""
    shortest, holdout = splits.folds[0].train, Panel.warm(bars, splits.holdout)
    if training_stride(len(data.panel(shortest)), data.length) < data.length - burn_in(data.length):
        warn(f"The data is short, so its {len(data.training(shortest))} training windows overlap.")
    if short := [own.symbol or "" for own in bars if len(own) <= WARM_UP]:
        warn(f"Left out, with no bar after the {WARM_UP} of warm-up: {listing(short, len(short))}.")
    if not holdout.parts:
        raise DataError(f"No instrument of the holdout has had the {WARM_UP} bars of warm-up.")
    data.inputs.check(bars)
    data.target.check_known([holdout])
    for panel in (data.panel(splits.folds[-1].validation), holdout):
        data.inputs.warn_of_columns(panel)
    data.inputs.warn_of_markets(bars.longest[WARM_UP:])
    leaks.warn_of_leaks(bars, data.inputs.columns, data.target, insists_on_wide)
    if isinstance(data.target, Column) and (interval := bars.options.get("interval")):
        warn(
            f"Each {interval} bar takes the last known value of {data.target.name!r} within"
            " it. Check that this looks only past the bar's close, by at most target.horizon bars."
        )


def default_folder(command: str, bars: Universe) -> Path:
    name = bars.symbol or ("" if bars.is_lone else stem(bars.source or "universe"))
    name = re.sub(r"[^\w.-]+", "_", name).strip(".") or "bars"
    return Path("runs", name if command == "tune" else f"{name}-{command}")
