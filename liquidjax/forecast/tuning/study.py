"""Scores points of the search space on the bars before the holdout."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from liquidjax.errors import ConfigError, warn
from liquidjax.hyperparameters import in_order
from liquidjax.market import Bars
from liquidjax.market.bars import bars_per_year
from liquidjax.market.features import WARM_UP
from liquidjax.market.linear import Har
from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest, statistics
from liquidjax.market.scoring.backtest import Fills, SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.verdict import FEWEST_TRADES
from liquidjax.market.splits import Splits
from liquidjax.store.folder import Record
from liquidjax.search import Dimension, pruning
from liquidjax.search.space import Point
from liquidjax.swarm import Trial
from liquidjax.swarm.evaluation import Swarm
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import Hosts, MonitorOptions, Observer, Plan
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.forecasting import inference
from liquidjax.forecast.forecasting.model import ForecastModel, Network
from liquidjax.forecast.settings import THRESHOLDS, Settings
from liquidjax.forecast.tuning import overfitting_checks

_QUANTILES = (0.0, 0.3, 0.5, 0.7, 0.85, 0.95)


class Outcome(NamedTuple):
    thresholds: SignalThresholds
    pnl: Series
    sharpe: float | None
    trades: int

    @property
    def objective(self) -> float:
        """Lower is better. A good Sharpe ratio from few trades counts for less.

        One that ends in ruin counts for nothing.
        """
        if self.sharpe is None or (self.sharpe > 0 and backtest.is_ruined(self.pnl)):
            return 0.0
        return -self.sharpe * (min(1, self.trades / FEWEST_TRADES) if self.sharpe > 0 else 1)


@dataclasses.dataclass(frozen=True)
class Backtester:
    """Trades any forecasts on some stretches of bars, starting each one flat."""

    stretches: Sequence[Fills]
    horizon: int
    rules: Rules
    bars_per_year: float

    def trade(self, forecast: Series, thresholds: SignalThresholds) -> Outcome:
        ends = np.cumsum([len(fills.sizes) for fills in self.stretches])[:-1]
        profits, trades = [], 0
        for part, fills in zip(np.split(forecast, ends), self.stretches, strict=True):
            asked = backtest.positions(part, thresholds, self.horizon)
            position = self.rules.allowed(asked, fills.sizes)
            profits.append(fills.profit(position))
            trades += fills.count_trades(position, profits[-1])
        pnl = np.concatenate(profits)
        return Outcome(thresholds, pnl, statistics.sharpe(pnl, self.bars_per_year), trades)

    def best(self, forecast: Series, candidates: list[SignalThresholds]) -> Outcome:
        outcomes = (self.trade(forecast, thresholds) for thresholds in candidates)
        return min(outcomes, key=lambda outcome: outcome.objective)


def sweep(forecast: Series, space: Mapping[str, Dimension] | None = None) -> list[SignalThresholds]:
    """Pairs from the forecast's own quantiles and from the space. A fixed threshold stays fixed.

    The quantiles matter because a typical forecast is 0.03 bps on minute bars and 5 on daily ones.
    """
    quantiles = np.quantile(np.abs(forecast), _QUANTILES).tolist()
    lows = highs = quantiles
    if space is not None:
        lows, highs = (
            [range_.low] if range_.is_fixed else [*quantiles, range_.low, range_.decode(0.5)]
            for range_ in (space[name] for name in THRESHOLDS)
        )
    pairs = list(itertools.product(lows, highs))
    in_order = [pair for pair in pairs if pair[0] <= pair[1]] or pairs
    return sorted({SignalThresholds(*sorted(map(float, pair))) for pair in in_order})


class Result(NamedTuple):
    """A line for `trials.jsonl`, and the trial's model unless it failed."""

    record: Record
    model: ForecastModel | None


def score(trial: Record) -> tuple[float, float] | None:
    return None if trial["objective"] is None else (trial["objective"], trial["val_loss"])


class Study:
    """It drops the holdout's bars on arrival, so that no trial can depend on them."""

    def __init__(self, bars: Bars, splits: Splits, settings: Settings) -> None:
        self._cut_off, bars = bars.time[-1], bars[: splits.holdout.start]
        self._bars, self.settings, self.folds = bars, settings, splits.folds
        horizon, rules = settings.target.horizon, settings.rules.for_bars(bars)
        # The folds share their rows, so the scaler may see only what all of them train on.
        self.dataset = Dataset.build(bars, self.folds[0].train, settings)
        target = self.dataset.target
        target.check_known(bars, [fold.validation for fold in self.folds])
        self.train, self.validation, self._windows = self.dataset.folded(self.folds)
        self.rows = np.r_[*(fold.validation for fold in self.folds)]
        stretches = [Fills.of(bars, fold.validation, rules) for fold in self.folds]
        self.backtester = Backtester(stretches, horizon, rules, bars_per_year(bars))
        is_volatility = target.kind == "volatility"
        self._har = Har.fit(bars, self.folds[-1].train, target) if is_volatility else None
        self._has_warned = False

    def swarm(self, plan: Plan, monitor: MonitorOptions | None = None) -> Swarm:
        data, optimizer = (self.train, self.validation), self.settings.train.optimizer
        backend = self.settings.swarm.backend
        return Swarm(*data, plan, True, self._windows, optimizer, monitor=monitor, backend=backend)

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
        bars = tuple(self._bar(earlier, fold) for fold in range(len(self.folds)))
        budget = dataclasses.replace(self.settings.budget, prune_above=bars)
        particles = [self._particle(point, n) for n, point in enumerate(points, len(earlier))]
        trials = swarm.evaluate(particles, budget, observe, hosts)
        if self.dataset.target.is_traded:
            self._warn_if_out_of_reach(list(trials.values()), space)
        return {i: self._result(in_order(points[i]), trials[i], space) for i in trials}

    def with_own_thresholds(
        self, ensemble: ForecastModel, space: Mapping[str, Dimension]
    ) -> ForecastModel:
        """A mean of forecasts is smaller than each, so it takes a sweep of its own.

        The sweep is on the last fold's validation bars, the only ones that it did not train on.
        """
        rows = self.folds[-1].validation
        forecast = inference.forecast(ensemble, self._bars[: rows.stop])[0][rows.start - WARM_UP :]
        backtester = dataclasses.replace(self.backtester, stretches=self.backtester.stretches[-1:])
        best = backtester.best(forecast, sweep(forecast, space))
        return dataclasses.replace(ensemble, thresholds=best.thresholds)

    def _bar(self, earlier: Sequence[Record], fold: int) -> tuple[float, ...]:
        def curve(trial: Record) -> pruning.Curve:
            learning = trial["folds"][fold] if trial.get("folds") else trial
            return pruning.Curve(trial["status"], learning["curves"]["val_loss"])

        curves, search = list(map(curve, earlier)), self.settings.search
        rules = search.prune, search.halving, len(self.folds)
        return pruning.bar(curves, self.settings.train.epochs, *rules)

    def _particle(self, point: Point, trial: int = 0) -> Particle:
        return self.settings.particle(in_order(point), trial)

    def _result(self, point: Point, trial: Trial, space: Mapping[str, Dimension]) -> Result:
        record = _record(point, trial)
        if trial.outputs is None:
            return Result(record, None)
        forecast = self.dataset.forecasts(self.validation, trial.outputs, self.rows)
        record |= {"objective": trial.val_loss, "variants": 1}
        if not self.dataset.target.is_traded:
            errors = forecast - self.dataset.frame.restore(self.dataset.y[self.rows], self.rows)
            errors = errors[~np.isnan(errors)]
            return Result(
                record | {"blocks": overfitting_checks.blocks(errors**2)}, self._model(trial, point)
            )

        if THRESHOLDS[0] in point:
            candidates = [SignalThresholds(*(point[name] for name in THRESHOLDS))]
        else:
            candidates = sweep(forecast, space)
        outcome = self.backtester.best(forecast, candidates)
        point = point | dict(zip(THRESHOLDS, outcome.thresholds, strict=True))
        record |= {
            "hyperparameters": point,
            "sharpe": outcome.sharpe,
            "trades": outcome.trades,
            "variants": len(candidates),
            "blocks": overfitting_checks.blocks(outcome.pnl),
        }
        if self.settings.search.objective == "sharpe":
            record["objective"] = outcome.objective
        return Result(record, self._model(trial, point, outcome.thresholds))

    def _model(
        self, trial: Trial, point: Point, thresholds: SignalThresholds | None = None
    ) -> ForecastModel:
        assert trial.params is not None
        assert trial.best_epoch is not None
        network = Network(trial.spec, trial.params, point, trial.best_epoch, cell=trial.family.name)
        return ForecastModel(
            networks=(network,),
            scaler=self.dataset.scaler,
            kind=self.dataset.target.kind,
            horizon=self.dataset.target.horizon,
            thresholds=thresholds,
            har=self._har,
            sequence_length=self.dataset.length,
            rules=self.backtester.rules,
            inputs=self.dataset.inputs,
            column=self.dataset.target.column,
            interval=self._bars.interval,
            symbol=self._bars.symbol,
            cut_off=self._cut_off,
            last_seen=self._bars.time[-1],
        )

    def _warn_if_out_of_reach(self, trials: list[Trial], space: Mapping[str, Dimension]) -> None:
        ranges = [space[name] for name in THRESHOLDS]
        is_swept = self.settings.search.objective == "loss" and not all(
            range_.is_fixed for range_ in ranges
        )
        trained = [trial for trial in trials if trial.outputs is not None]
        if is_swept or self._has_warned or not trained:
            return
        outputs = min(trained, key=lambda trial: trial.val_loss or 0).outputs
        assert outputs is not None
        forecast = self.dataset.forecasts(self.validation, outputs, self.rows)
        large, least = np.quantile(np.abs(forecast), 0.99), min(range_.low for range_ in ranges)
        if least > large:
            self._has_warned = True
            warn(
                f"The thresholds start at {least:g} bps, above 99% of the forecasts ({large:.2g}"
                " bps), so there will be few trades. Lower signal_low_bps and signal_high_bps."
            )


def _record(point: Point, trial: Trial) -> Record:
    """A trial's line, but for what its forecasts decide."""
    return {
        "hyperparameters": point,
        "status": trial.status,
        "objective": None,
        "sharpe": None,
        "trades": None,
        "seconds": round(trial.seconds, 4),
        "variants": 0,
        "blocks": None,
        **_learning(trial),
        "convergence": trial.convergence and trial.convergence.to_json(),
        "sensitivity": trial.sensitivity and trial.sensitivity.to_json(),
        "folds": [_learning(fold) for fold in trial.folds],
    }


def _learning(trial: Trial) -> Record:
    curves = {"train_loss": trial.train_losses, "val_loss": trial.val_losses}
    return {
        **{name: getattr(trial, name) for name in (*curves, "epochs", "best_epoch", "health")},
        "curves": {
            name: [loss if math.isfinite(loss) else None for loss in curve]
            for name, curve in curves.items()
        },
    }
