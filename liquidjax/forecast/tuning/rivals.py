"""The baselines that learn from a study's bars."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.forecasting import contest
from liquidjax.forecast.tuning.study import Study
from liquidjax.market import Bars
from liquidjax.market.baselines import linear, trees
from liquidjax.market.baselines.linear import Features
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.targets import fit_garch
from liquidjax.market.universe.panel import Panel
from liquidjax.search.space import Space

_PENALTIES = np.logspace(-1, 8, 19).tolist()


class Fitted(NamedTuple):
    """The last fold's fit, and every fold's outputs on its validation rows."""

    predict: Callable[[Features], Series]
    validated: Series


class Learners:
    """Ridge regression, trees and GARCH, where the target has them and they are installed.

    The first two read the networks' inputs, and go through the same folds as a trial.

    Attributes:
        thresholds: By name, each one's best on the validation rows, or None if nothing is traded.
    """

    def __init__(self, study: Study, space: Space) -> None:
        data, fits, self.ridge_penalty = study.dataset, {}, None
        if not data.target.levels:
            fits["ridge"], self.ridge_penalty = _fit_ridge(study)
            if trees.why_unavailable() is None:
                fits["trees"] = _fit_trees(study)
        self._inputs, self._scaling, self._rules = data.inputs, data.scaling, study.backtester.rules
        self._garch = fit_garch(data.target, study.known)
        self._predictors = {name: fit.predict for name, fit in fits.items()}
        self.thresholds: dict[str, SignalThresholds | None] = dict.fromkeys(fits)
        self._targets, panels = {}, [data.panel(fold.validation) for fold in study.folds]
        for name, fit in fits.items():
            validated = functools.partial(data.frame.restore, fit.validated, study.rows)
            self._targets[name] = data.target.calibrated(panels, validated)
            if data.target.is_traded:
                self.thresholds[name] = study.backtester.best(validated(), space).thresholds

    def columns(self, panel: Panel) -> dict[str, Series]:
        """Theirs in a contest's table."""

        def of_member(bars: Bars, rows: slice) -> dict[str, Series]:
            features = self._inputs.compute(bars[rows.start - WARM_UP : rows.stop], panel.universe)
            x, found = self._scaling.apply(features[WARM_UP:]), dict[str, Series]()
            for name, target in self._targets.items():
                outputs, recent = self._predictors[name](x), target.volatility(bars)[rows]
                forecasts = target.forecasts(outputs[:, None], recent)
                found |= contest.entry(name, forecasts, self.thresholds[name], self._rules)
            return found

        columns = panel.each_named(self._garch)
        return columns | panel.each_named(of_member) if self._targets else columns


def _fit_ridge(study: Study) -> tuple[Fitted, float]:
    """At the penalty with the least pooled validation loss, which is returned too."""
    data, folds = study.dataset, study.folds
    fits = [linear.fit_ridge(*_labelled(data, fold.train), _PENALTIES) for fold in folds]
    validated = (data.panel(fold.validation).take(data.x) for fold in folds)
    outputs = np.concatenate(list(map(linear.predict, validated, fits)))
    best = np.argmin([np.nanmean((column - data.y[study.rows]) ** 2) for column in outputs.T])
    predict = functools.partial(linear.predict, weights=fits[-1][:, best])
    return Fitted(predict, outputs[:, best]), _PENALTIES[best]


def _fit_trees(study: Study) -> Fitted:
    data, validated = study.dataset, []
    for fold in study.folds:
        train, validation = (_labelled(data, rows) for rows in fold)
        predict = trees.fit(train, validation, study.settings.seed)
        validated.append(predict(data.panel(fold.validation).take(data.x)))
    return Fitted(predict, np.concatenate(validated))


def _labelled(data: Dataset, span: slice) -> tuple[Features, Series]:
    x, y = map(data.panel(span).take, (data.x, data.y))
    return (x[~gaps], y[~gaps]) if (gaps := np.isnan(y)).any() else (x, y)
