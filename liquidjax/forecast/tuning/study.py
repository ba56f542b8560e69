"""A market as the swarm's search takes it: its sequences, and the judge of its trials."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np

from liquidjax import hyperparameters, swarm
from liquidjax.errors import warn
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.settings import THRESHOLDS, Settings
from liquidjax.forecast.tuning import overfitting_checks
from liquidjax.forecast.tuning.trading import Backtester
from liquidjax.market import Bars, Universe
from liquidjax.market.forecast_columns import FORECAST
from liquidjax.market.returns import Series
from liquidjax.market.scoring import losses
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.splits import Splits
from liquidjax.market.universe.layout import Layout, joined
from liquidjax.market.universe.panel import Panel
from liquidjax.search.space import Space
from liquidjax.store.records import Json, TrialRecord

_SHARE_OF_GAIN, _SHARE_OF_SHARPE = 0.2, 0.5  # What a member may lack of the best one's.
# Two good networks' losses at `n` times differ by chance by about this share, over √n.
_NOISE = 0.25


class Study:
    """The bars before the holdout. It drops the rest at once, so no trial can depend on them.

    Attributes:
        rows: Where each fold's validation rows lie in the dataset, a fold after another.
        layout: Whose those rows are, and when.
    """

    def __init__(
        self, data: Bars | Universe, splits: Splits, settings: Settings, market_wide: bool = False
    ) -> None:
        given = Universe.of(data)
        self._cut_off, universe = given.time[-1], given.until(splits.holdout.start)
        self.settings, self.folds = settings, splits.folds
        horizon, rules = settings.target.horizon, settings.backtest.for_bars(universe)
        # The folds share their rows, so the scales may see only what all of them train on.
        self._use(Dataset.build(universe, self.folds[0].train, settings, market_wide))
        panels = [self.dataset.panel(fold.validation) for fold in self.folds]
        self.dataset.target.check_known(panels)
        self.rows = np.r_[*(rows for panel in panels for rows in panel.places)]
        members, times = zip(*((panel.layout.member, panel.time) for panel in panels), strict=True)
        self.layout = Layout.of(joined(members), joined(times))
        stretches = [Fills.of(panel, rules) for panel in panels]
        self.backtester = Backtester(stretches, horizon, rules, universe.times_per_year)

    def _use(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.train, self.validation, self._windows = dataset.folded(self.folds)

    def without_market_wide(self) -> Self:
        other = copy.copy(self)
        other._use(self.dataset.without_market_wide())
        return other

    @property
    def known(self) -> Panel:
        """All the rows that train or validate."""
        return self.dataset.panel(slice(0, self.folds[-1].validation.stop))

    @property
    def keywords(self) -> dict[str, Any]:
        """Those of `swarm.evaluate` under which its trials train."""
        return self.settings.keywords | {"folds": self._windows}

    def search(self, space: Space, particles: int, **changes: Any) -> swarm.Search:
        """Under the loss, the thresholds are not searched: each trial takes a sweep's best."""
        settings, search = self.settings, self.settings.search
        names = [name for name in space if name not in THRESHOLDS or search.objective == "sharpe"]
        return swarm.Search(
            {name: space[name] for name in names},
            self.train,
            self.validation,
            particles=particles,
            start=settings.shared | {name: settings.hyperparameters[name] for name in names},
            objective=Judge(self, space),
            **{n: getattr(search, n) for n in ("method", "neighbourhood", "prune", "halving")},
            ensemble=search.ensemble,
            **self.keywords | changes,
        )

    def model(self, search: swarm.Search, space: Space) -> ForecastModel:
        """The search's model, with all that it needs to forecast and trade this market."""
        data, bars, members = self.dataset, self.dataset.universe, search.members
        point = members[0]["hyperparameters"]
        model = ForecastModel(
            networks=search.model.networks,
            loss=search.model.loss,
            scaling=data.scaling,
            has_memory=data.length > 1,
            inputs=data.inputs,
            target=data.target.fit_references(data.panel(self.folds[-1].train)),
            rules=self.backtester.rules,
            thresholds=_thresholds(point) if data.target.is_traded else None,
            sequence_length=data.length,
            interval=bars.interval,
            instruments=len(bars),
            symbol=bars.symbol,
            cut_off=self._cut_off,
            last_seen=bars.time[-1],
        )
        if len(members) == 1 or not data.target.is_traded:
            return model.calibrated(self.known)
        # A mean of forecasts is smaller than each, so it takes a sweep of its own. That is on the
        # last fold's validation bars, the only ones that it did not train on.
        forecast = model.forecast(data.panel(self.folds[-1].validation))[FORECAST]
        backtester = dataclasses.replace(self.backtester, stretches=self.backtester.stretches[-1:])
        return dataclasses.replace(model, thresholds=backtester.best(forecast, space).thresholds)


class Judge(swarm.Objective):
    """Trades each trial's forecasts on validation, and ranks it by its loss or its Sharpe ratio."""

    hyperparameters = hyperparameters.of("trading")

    def __init__(self, study: Study, space: Space) -> None:
        self._study, self._space, self._has_warned = study, space, False
        self._by_sharpe = study.settings.search.objective == "sharpe"
        self.name = "minus the validation Sharpe ratio" if self._by_sharpe else "validation loss"

    def judge(self, trial: swarm.Trial, point: Mapping[str, Any]) -> Json:
        study, data, point = self._study, self._study.dataset, hyperparameters.in_order(point)
        found: Json = dict.fromkeys(("objective", "sharpe", "trades", "blocks"))
        found |= {"hyperparameters": point, "variants": 0}
        if trial.outputs is None:
            return found
        forecast = data.forecasts(study.validation, trial.outputs, study.rows)
        found |= {"objective": trial.val_loss, "variants": 1}
        if not data.target.is_traded:
            learnt = data.frame.restore(data.y[study.rows], study.rows)
            each, is_known = losses.loss(learnt, forecast, data.target.levels), ~np.isnan(learnt)
            by_time = study.layout[is_known].mean(each[is_known])
            return found | {"blocks": overfitting_checks.blocks(by_time)}

        self._warn_if_out_of_reach(forecast)
        if THRESHOLDS[0] in point:
            outcome = study.backtester.trade(forecast, _thresholds(point))
        else:
            outcome = study.backtester.best(forecast, self._space)
        return {
            "hyperparameters": point | dict(zip(THRESHOLDS, outcome.thresholds, strict=True)),
            "objective": outcome.objective if self._by_sharpe else trial.val_loss,
            "sharpe": outcome.sharpe,
            "trades": outcome.trades,
            "variants": outcome.variants,
            "blocks": overfitting_checks.blocks(outcome.pnl),
        }

    def members(self, leaders: Sequence[TrialRecord]) -> Sequence[TrialRecord]:
        """Those that are not far behind the best.

        No subset is ever tried on validation, so noise there can only choose among networks that
        are about equally good. The limit only falls as a search goes on, so a trial that is left
        out is never needed again.
        """
        best = cast(float, leaders[0]["objective"])
        if self._by_sharpe:  # If even the best loses, none stands out.
            limit = (1 - _SHARE_OF_SHARPE) * best if best < 0 else math.inf
        else:
            targets = self._study.dataset.y[self._study.rows]
            is_known = ~np.isnan(targets)  # An own target may have gaps.
            gain = losses.of_constant(targets[is_known], self._study.settings.target.levels) - best
            times = len(self._study.layout[is_known].times)
            limit = best + max(_SHARE_OF_GAIN * gain, _NOISE * best / math.sqrt(times))
        return [trial for trial in leaders if cast(float, trial["objective"]) <= limit]

    def _warn_if_out_of_reach(self, forecast: Series) -> None:
        ranges = [self._space[name] for name in THRESHOLDS]
        is_swept = not self._by_sharpe and not all(range_.is_fixed for range_ in ranges)
        if is_swept or self._has_warned:
            return
        large, least = np.quantile(np.abs(forecast), 0.99), min(range_.low for range_ in ranges)
        if least > large:
            self._has_warned = True
            warn(
                f"The thresholds start at {least:g} bps, above 99% of the forecasts ({large:.2g}"
                " bps), so there will be few trades. Lower signal_low_bps and signal_high_bps."
            )


def _thresholds(point: Mapping[str, Any]) -> SignalThresholds:
    return SignalThresholds(*(point[name] for name in THRESHOLDS))
