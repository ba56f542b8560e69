"""Experiments around a run's winner: which hyperparameters mattered, and which optimizer suits."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from liquidjax import swarm
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.settings import THRESHOLDS, Settings, as_space
from liquidjax.forecast.tuning.conclusion import write_report
from liquidjax.forecast.tuning.manifest import Data, keeps_market_wide, recorded_bars
from liquidjax.forecast.tuning.study import Judge, Study
from liquidjax.market import Bars, Universe
from liquidjax.report.progress import Display
from liquidjax.search import Dimension
from liquidjax.store.records import Manifest
from liquidjax.store.runs import RunFolder

Needs = Mapping[str, float] | None

# A race validates hundreds of times, so on long data that would be most of its work.
_MOST_VALIDATION_BARS = 2**13


def analyse(
    folder: RunFolder, data: Data, epochs: int | None, progress: bool, **design: Any
) -> swarm.Sensitivity:
    """Scores twins and sweeps just as the search scored its trials, and saves the result."""
    folder.require_summary()
    stored = folder.require_manifest()
    settings = Settings.of_run(stored)
    if epochs is not None:
        settings = settings.with_epochs(epochs)
    bars = recorded_bars(stored["data"], data)
    is_wide = settings.tries_market_wide(bars) and keeps_market_wide(stored)
    study = Study(bars, settings.splits(bars), settings, is_wide)
    by_sharpe = settings.search.objective == "sharpe"
    with folder.locked():
        best = folder.require_summary()["best"]  # Again, now that no extension can change it.
        point = best["hyperparameters"]
        thresholds = {name: point[name] for name in THRESHOLDS if by_sharpe}
        Display(1, visible=progress).say(
            f"Sweeping around trial {best['trial']} on {bars}. --epochs and --leave-out shorten it."
        )
        result = swarm.sensitivity(
            settings.particle(point, best["trial"]) | thresholds,
            study.train,
            study.validation,
            ranges=_searched_ranges(stored, by_sharpe),
            objective=Judge(study, as_space(stored["ranges"])) if by_sharpe else None,
            progress=progress,
            **design,
            **study.keywords,
        )
        result = dataclasses.replace(result, figure="Sharpe objective") if by_sharpe else result
        own = {"trial": best["trial"], "epochs": settings.train.epochs}
        folder.write_sensitivity(own | result.to_json())
        write_report(folder.path)
    return result


def _searched_ranges(stored: Manifest, with_thresholds: bool) -> dict[str, Dimension]:
    """A dimension that a search fixed stays out, unless it is the learning rate."""
    if stored["command"] != "tune":
        return {}
    return {
        name: range_
        for name, range_ in as_space(stored["ranges"]).items()
        if with_thresholds or name not in THRESHOLDS
        if not (name == "learning_rate" and range_.is_fixed)
    }


def race_winner(
    folder: RunFolder,
    data: Data,
    changes: Mapping[str, Any],
    needs: Needs,
    steps: int,
    progress: bool = True,
) -> swarm.Race:
    """On a run's data and with its winner's network, but for `changes`."""
    point = folder.require_summary()["best"]["hyperparameters"] | dict(changes)
    stored = folder.require_manifest()
    bars, settings = recorded_bars(stored["data"], data), Settings.of_run(stored)
    is_wide = settings.tries_market_wide(bars) and keeps_market_wide(stored)
    return _race(bars, settings, point, needs, steps, progress, is_wide)


def race_without_run(
    bars: Bars | Universe | None, changes: Mapping[str, Any], needs: Needs, steps: int
) -> swarm.Race:
    """On `bars` as the default config splits them, or if there are none on the built-in task."""
    if bars is not None:
        return _race(Universe.of(bars), Settings.parse(None), changes, needs, steps, True)
    with Display(1) as display:
        return swarm.rank_optimizers(
            changes, needs=needs, steps=steps, observe=lambda p: display.update(*p)
        )


def _race(
    bars: Universe,
    settings: Settings,
    point: Mapping[str, Any],
    needs: Needs,
    steps: int,
    progress: bool,
    market_wide: bool = False,
) -> swarm.Race:
    splits = settings.splits(bars)
    train, validation = splits.folds[-1].train, splits.folds[-1].validation
    most = max(_MOST_VALIDATION_BARS // len(bars), 2 * settings.train.sequence_length)
    validation = slice(validation.start, min(validation.stop, validation.start + most))
    dataset = Dataset.build(bars.until(splits.holdout.start), train, settings, market_wide)
    sequences = dataset.training(train), dataset.validation(validation)
    keywords: dict[str, Any] = vars(settings.swarm) | {"needs": needs, "steps": steps}
    keywords["loss"] = settings.keywords.get("loss")
    with Display(1, visible=progress) as display:
        return swarm.rank_optimizers(
            settings.particle(point), *sequences, observe=lambda p: display.update(*p), **keywords
        )
