"""Scores points of the search space on the bars before the holdout."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from liquidjax.errors import ConfigError, warn
from liquidjax.market import Bars
from liquidjax.market.backtest import Fills, Thresholds
from liquidjax.market.bars import bars_per_year
from liquidjax.market.splits import Splits
from liquidjax.runs.folder import Record
from liquidjax.search import Dimension
from liquidjax.search.space import Point
from liquidjax.swarm import Trial
from liquidjax.swarm.evaluation import Swarm
from liquidjax.swarm.hosts import Hosts
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.plan import Plan
from liquidjax.swarm.pruning import median_bar
from liquidjax.swarm.trainer import Observer
from liquidjax.workflows import trading
from liquidjax.workflows.dataset import Dataset
from liquidjax.workflows.model import Model
from liquidjax.workflows.settings import THRESHOLDS, TIME_CONSTANTS, Settings


class Result(NamedTuple):
    """A line for `trials.jsonl`, and the trial's model unless it failed."""

    record: Record
    model: Model | None


def as_particle(point: Mapping[str, float], seed: int) -> Particle:
    return Particle.parse({name: point[name] for name in point if name not in THRESHOLDS}, seed)


class Study:
    """It drops the holdout's bars on arrival, so that no trial can depend on them."""

    def __init__(self, bars: Bars, splits: Splits, settings: Settings) -> None:
        self._cut_off, bars = bars.time[-1], bars[: splits.holdout.start]
        self._bars, self._rows, self._settings = bars, splits.validation, settings
        horizon, length = settings["target.horizon"], settings["train.sequence_length"]
        self._dataset = Dataset.build(bars, splits.train, horizon, length)
        self.train = self._dataset.training(splits.train)
        self.validation = self._dataset.validation(splits.validation)
        self._desk = trading.Desk(
            Fills.of(bars, self._rows), horizon, settings["backtest.cost_bps"], bars_per_year(bars)
        )
        self._has_warned = False

    def swarm(self, plan: Plan) -> Swarm:
        mode = self._settings["model.mode"]
        return Swarm(self.train, self.validation, mode, plan, keeps_outputs=True)

    def check_fits(self, plan: Plan, space: Mapping[str, Dimension]) -> None:
        smallest = self._particle({name: space[name].low for name in space})
        planner = self.swarm(plan).planner([smallest])
        if not planner.groups():
            needed = plan.memory_mb + (planner.bytes(planner.group([0])) - planner.room) / 10**6
            raise ConfigError(
                f"The smallest network asked for needs about {needed:,.0f} MB with the data, and"
                f" {plan.memory_mb:,} MB can be used. Lower hidden_size, or see swarm.memory_mb."
            )

    def evaluate(
        self,
        swarm: Swarm,
        points: Sequence[Point],
        space: Mapping[str, Dimension],
        earlier: Sequence[Record],
        observe: Observer,
        hosts: Hosts,
    ) -> dict[int, Result]:
        """This host's share of the results. A point without thresholds takes a sweep's best."""
        budget = self._settings.budget
        if self._settings["search.prune"]:
            curves = [trial["curves"]["val_loss"] for trial in earlier if trial["status"] == "ok"]
            budget = dataclasses.replace(budget, prune_above=(median_bar(curves, budget.epochs),))
        trials = swarm.evaluate(list(map(self._particle, points)), budget, observe, hosts)
        self._warn_if_out_of_reach(list(trials.values()), space)
        return {i: self._result(_in_order(points[i]), trials[i], space) for i in trials}

    def _particle(self, point: Point) -> Particle:
        return as_particle(_in_order(point), self._settings["seed"])

    def _result(self, point: Point, trial: Trial, space: Mapping[str, Dimension]) -> Result:
        curves = {"train_loss": trial.train_losses, "val_loss": trial.val_losses}
        is_finite = all(math.isfinite(loss) for curve in curves.values() for loss in curve)
        record: Record = {
            "hyperparameters": point,
            "status": trial.status,
            "objective": None,
            "val_loss": trial.val_loss,
            "train_loss": trial.train_loss,
            "epochs": trial.epochs,
            "best_epoch": trial.best_epoch,
            "sharpe": None,
            "trades": None,
            "health": [] if is_finite else ["non_finite"],
            "seconds": round(trial.seconds, 4),
            "variants": 0,
            "blocks": None,
            "curves": {
                name: [loss if math.isfinite(loss) else None for loss in curve]
                for name, curve in curves.items()
            },
        }
        if trial.outputs is None:
            return Result(record, None)

        forecast = self._dataset.forecasts(self.validation, trial.outputs, self._rows)
        if THRESHOLDS[0] in point:
            candidates = [Thresholds(*(point[name] for name in THRESHOLDS))]
        else:
            candidates = trading.sweep(forecast, space)
        outcome = self._desk.best(forecast, candidates)
        by_loss = self._settings["search.objective"] == "loss"
        record |= {
            "hyperparameters": point | dict(zip(THRESHOLDS, outcome.thresholds, strict=True)),
            "objective": trial.val_loss if by_loss else outcome.objective,
            "sharpe": outcome.sharpe,
            "trades": outcome.trades,
            "variants": len(candidates),
            "blocks": outcome.blocks(),
        }
        return Result(record, self._model(trial, outcome.thresholds, record["hyperparameters"]))

    def _model(self, trial: Trial, thresholds: Thresholds, hyperparameters: Point) -> Model:
        assert trial.params is not None
        assert trial.best_epoch is not None
        return Model(
            spec=trial.spec,
            params=trial.params,
            scaler=self._dataset.scaler,
            thresholds=thresholds,
            horizon=self._desk.horizon,
            sequence_length=self._dataset.length,
            cost_bps=self._desk.cost_bps,
            interval=self._bars.interval,
            symbol=self._bars.symbol,
            cut_off=self._cut_off,
            last_seen=self._bars.time[-1],
            hyperparameters=hyperparameters,
            epochs=trial.best_epoch,
        )

    def _warn_if_out_of_reach(self, trials: list[Trial], space: Mapping[str, Dimension]) -> None:
        ranges = [space[name] for name in THRESHOLDS]
        is_swept = self._settings["search.objective"] == "loss" and not all(
            range_.is_fixed for range_ in ranges
        )
        trained = [trial for trial in trials if trial.outputs is not None]
        if is_swept or self._has_warned or not trained:
            return
        outputs = min(trained, key=lambda trial: trial.val_loss or 0).outputs
        assert outputs is not None
        forecast = self._dataset.forecasts(self.validation, outputs, self._rows)
        large, least = np.quantile(np.abs(forecast), 0.99), min(range_.low for range_ in ranges)
        if least > large:
            self._has_warned = True
            warn(
                f"The thresholds start at {least:g} bps, above 99% of the forecasts ({large:.2g}"
                " bps), so there will be few trades. Lower signal_low_bps and signal_high_bps."
            )


def _in_order(point: Point) -> Point:
    """Swaps a low value that exceeds its high one."""
    point = dict(point)
    for low, high in (THRESHOLDS, TIME_CONSTANTS):
        if low in point and point[low] > point[high]:
            point[low], point[high] = point[high], point[low]
    return point
