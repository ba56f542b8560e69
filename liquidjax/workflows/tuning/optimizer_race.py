"""Races the optimizers on bars, or on the built-in task."""

from collections.abc import Mapping
from typing import Any

from liquidjax import swarm
from liquidjax.market import Bars
from liquidjax.report.progress import Display
from liquidjax.runs.folder import RunFolder
from liquidjax.swarm.diagnostics.race import DEFAULT_NETWORK, race
from liquidjax.swarm.diagnostics.ranking import Race, parse_needs
from liquidjax.swarm.evaluation import Swarm
from liquidjax.workflows.dataset import Dataset
from liquidjax.workflows.settings import Settings
from liquidjax.workflows.tuning.recorded_bars import Data, recorded_bars
from liquidjax.workflows.tuning.study import as_particle

Needs = Mapping[str, float] | None

# A race validates hundreds of times, so on long data that would be most of its work.
_MOST_VALIDATION_BARS = 2**13


def race_winner(
    folder: RunFolder,
    data: Data,
    changes: Mapping[str, Any],
    needs: Needs,
    steps: int,
    progress: bool = True,
) -> Race:
    """On a run's data and with its winner's network, but for `changes`."""
    parse_needs(needs)
    point = folder.require_summary()["best"]["hyperparameters"] | dict(changes)
    stored = folder.require_config()
    bars, settings = recorded_bars(stored["data"], data), Settings.parse(stored["config"])
    return _race(bars, settings, point, needs, steps, progress)


def race_without_run(
    bars: Bars | None, changes: Mapping[str, Any], needs: Needs, steps: int
) -> Race:
    """On `bars` as the default config splits them, or if there are none on the built-in task."""
    if bars is not None:
        return _race(
            bars, Settings.parse(None), DEFAULT_NETWORK | dict(changes), needs, steps, True
        )
    with Display(1) as display:
        return swarm.rank_optimizers(
            changes, needs=needs, steps=steps, observe=lambda p: display.update(*p)
        )


def _race(
    bars: Bars,
    settings: Settings,
    point: Mapping[str, Any],
    needs: Needs,
    steps: int,
    progress: bool,
) -> Race:
    particle = as_particle({**point, **settings.unsearched}, settings["seed"])
    splits = settings.splits(len(bars))
    train, validation = splits.folds[-1].train, splits.folds[-1].validation
    validation = slice(
        validation.start, min(validation.stop, validation.start + _MOST_VALIDATION_BARS)
    )
    keys = ("target.horizon", "train.sequence_length", "target.kind")
    dataset = Dataset.build(bars[: splits.holdout.start], train, *(settings[key] for key in keys))
    sequences = dataset.training(train), dataset.validation(validation)
    entrants = Swarm(*sequences, settings["model.mode"], settings.plan())
    with Display(1, visible=progress) as display:
        return race(
            entrants, particle, needs=needs, steps=steps, observe=lambda p: display.update(*p)
        )
