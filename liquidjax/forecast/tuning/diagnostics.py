"""Experiments around a run's winner: which hyperparameters mattered, and which optimizer suits."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from liquidjax import swarm
from liquidjax.hyperparameters import HYPERPARAMETERS, Table
from liquidjax.market import Bars
from liquidjax.market.scoring.backtest import SignalThresholds
from liquidjax.report.progress import Display
from liquidjax.store.folder import Record, RunFolder
from liquidjax.search import Dimension
from liquidjax.swarm import Trial
from liquidjax.swarm.diagnostics import sweeps
from liquidjax.swarm.diagnostics.influence import Sensitivity
from liquidjax.swarm.diagnostics.race import DEFAULT_NETWORK, Race, parse_needs, race
from liquidjax.swarm.evaluation import Swarm
from liquidjax.networks import Family
from liquidjax.swarm.particle import Particle
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.settings import THRESHOLDS, Settings, as_space
from liquidjax.forecast.tuning.conclusion import write_report
from liquidjax.forecast.tuning.manifest import Data, recorded_bars
from liquidjax.forecast.tuning.study import Study

Needs = Mapping[str, float] | None

# A race validates hundreds of times, so on long data that would be most of its work.
_MOST_VALIDATION_BARS = 2**13


class WithThresholds(Particle):
    """A network with any thresholds, which move the Sharpe objective and need no training."""

    @classmethod
    def table(cls, family: Family) -> Table:
        return {**super().table(family), **{name: HYPERPARAMETERS[name] for name in THRESHOLDS}}

    @property
    def network(self) -> Particle:
        return Particle(self.family, {k: v for k, v in self.values.items() if k not in THRESHOLDS})


def analyse(
    folder: RunFolder,
    data: Data,
    leave_out: Collection[str],
    design: sweeps.Design,
    epochs: int | None,
    progress: bool,
) -> Sensitivity:
    """Scores twins and sweeps just as the search scored its trials, and saves the result."""
    folder.require_summary()
    stored = folder.require_config()
    settings = Settings.of_run(stored)
    train = settings.train if epochs is None else dataclasses.replace(settings.train, epochs=epochs)
    budget = dataclasses.replace(settings, train=train).budget
    bars = recorded_bars(stored["data"], data)
    study = Study(bars, settings.splits(bars), settings)
    swarm, by_sharpe = study.swarm(settings.plan()), settings.search.objective == "sharpe"
    trained: dict[Particle, Trial] = {}

    def measure(particles: Sequence[WithThresholds]) -> list[float | None]:
        networks = list(dict.fromkeys(particle.network for particle in particles))
        display.say(f"Training {len(networks)} networks around trial {best['trial']} on {bars}.")
        if len(networks) > 2 * summary["trials"]:
            display.say("That is more than the run trained; --epochs and --leave-out shorten it.")
        trials = swarm.evaluate(networks, budget, lambda p: display.update(*p))
        trained.update(zip(networks, trials.values(), strict=True))
        display.finish_step()
        found = sweeps.losses_of(list(trained.values()), centre.network)
        losses = dict(zip(trained, found, strict=True))
        if not by_sharpe:
            return [losses[particle.network] for particle in particles]
        return [_objective(study, trained[t.network], losses[t.network], t) for t in particles]

    with folder.locked(), Display(1, visible=progress) as display:
        summary = folder.require_summary()  # Again, now that no extension can change it.
        best = summary["best"]
        point = best["hyperparameters"]
        thresholds = {name: point[name] for name in THRESHOLDS if by_sharpe}
        winner = settings.particle(point, best["trial"])
        centre = WithThresholds(settings.family, {**winner.values, **thresholds})
        ranges = _searched_ranges(stored, by_sharpe)
        space = sweeps.dimensions(centre, swarm.optimizer, ranges, leave_out)
        figure = "Sharpe objective" if by_sharpe else "loss"
        result = sweeps.experiment(measure, centre, space, design, figure)
        result = dataclasses.replace(result, trials=len(trained))
        folder.write_sensitivity(
            {"trial": best["trial"], "epochs": budget.epochs, **result.to_json()}
        )
        write_report(folder.path)
    return result


def _searched_ranges(stored: Record, with_thresholds: bool) -> dict[str, Dimension]:
    """A dimension that a search fixed stays out, unless it is the learning rate."""
    if stored["command"] != "tune":
        return {}
    return {
        name: range_
        for name, range_ in as_space(stored["ranges"]).items()
        if with_thresholds or name not in THRESHOLDS
        if not (name == "learning_rate" and range_.is_fixed)
    }


def _objective(
    study: Study, trial: Trial, loss: float | None, particle: WithThresholds
) -> float | None:
    if loss is None or math.isnan(loss) or trial.outputs is None:
        return loss
    forecast = study.dataset.forecasts(study.validation, trial.outputs, study.rows)
    thresholds = SignalThresholds(*sorted(particle[name] for name in THRESHOLDS))
    return study.backtester.trade(forecast, thresholds).objective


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
    bars, settings = recorded_bars(stored["data"], data), Settings.of_run(stored)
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
    particle = settings.particle(point)
    splits = settings.splits(bars)
    train, validation = splits.folds[-1].train, splits.folds[-1].validation
    validation = slice(
        validation.start, min(validation.stop, validation.start + _MOST_VALIDATION_BARS)
    )
    dataset = Dataset.build(bars[: splits.holdout.start], train, settings)
    sequences = dataset.training(train), dataset.validation(validation)
    entrants = Swarm(*sequences, settings.plan(backend="jax"))
    with Display(1, visible=progress) as display:
        return race(
            entrants, particle, needs=needs, steps=steps, observe=lambda p: display.update(*p)
        )
