"""What a network has to beat. Each that learns goes through the same folds as a trial."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from liquidjax.market import Bars, linear, trees
from liquidjax.market.features import WARM_UP
from liquidjax.market.linear import Features
from liquidjax.market.returns import Series
from liquidjax.market.scoring.backtest import SignalThresholds
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.scoring.summary import passive_baselines
from liquidjax.search.space import Space
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.tuning.study import Study, sweep

_PENALTIES = np.logspace(-1, 8, 19).tolist()


class Baselines(NamedTuple):
    cards: dict[str, Scorecard]
    ridge_penalty: float
    reasons: dict[str, str]  # Why one is absent.


class Fitted(NamedTuple):
    """The last fold's fit, and every fold's outputs on its validation rows."""

    predict: Callable[[Features], Series]
    validated: Series


def training_mean(model: ForecastModel) -> float:
    """What R² is measured against, which for a return is zero."""
    fitted = model.har or model.column
    return 0.0 if fitted is None else fitted.mean


class Learners:
    """The baselines that learn from a study's inputs.

    Attributes:
        thresholds: By name, each one's best on the validation rows, or None if nothing is traded.
        reasons: Why one is absent.
    """

    def __init__(self, study: Study, space: Space) -> None:
        ridge, self.ridge_penalty = _fit_ridge(study)
        fits, why, data = {"ridge": ridge}, trees.why_unavailable(), study.dataset
        if why is None:
            fits["trees"] = _fit_trees(study)
        self.reasons = {} if why is None else {"trees": why}
        self._inputs, self._scaler, self._target = data.inputs, data.scaler, data.target
        self._predictors = {name: fit.predict for name, fit in fits.items()}
        self.thresholds: dict[str, SignalThresholds | None] = dict.fromkeys(fits)
        for name, fit in fits.items() if data.target.is_traded else ():
            validated = data.frame.restore(fit.validated, study.rows)
            best = study.backtester.best(validated, sweep(validated, space))
            self.thresholds[name] = best.thresholds

    def forecasts(self, bars: Bars, rows: slice) -> dict[str, Series]:
        features = self._inputs.compute(bars[rows.start - WARM_UP : rows.stop])
        x, frame = self._scaler.apply_in_place(features)[WARM_UP:], self._target.frame(bars)
        return {name: frame.restore(f(x), rows) for name, f in self._predictors.items()}


def score_baselines(
    study: Study, space: Space, model: ForecastModel, bars: Bars, rows: slice
) -> Baselines:
    """Each baseline's scorecard on `rows`."""
    learners, zero = Learners(study, space), np.zeros(rows.stop - rows.start)
    if model.target.is_traded:
        cards = passive_baselines(bars, rows, model.horizon, model.rules)
    else:
        cards = {"mean": model.score(bars, rows, zero + training_mean(model), zero)}
    if model.har is not None:
        cards["har"] = model.score(bars, rows, model.har.forecast(bars, rows, model.target), zero)

    # Like the model's, their first positions take in the requests made just before.
    span = slice(rows.start - model.horizon + 1, rows.stop)
    for name, forecast in learners.forecasts(bars, span).items():
        trader = dataclasses.replace(model, thresholds=learners.thresholds[name])
        position = trader.positions(bars, rows, forecast)
        cards[name] = model.score(bars, rows, forecast[-len(zero) :], position)
    return Baselines(cards, learners.ridge_penalty, learners.reasons)


def _fit_ridge(study: Study) -> tuple[Fitted, float]:
    """At the penalty with the least pooled validation loss, which is returned too."""
    data, folds = study.dataset, study.folds
    fits = [linear.fit_ridge(*_labelled(data, fold.train), _PENALTIES) for fold in folds]
    pairs = zip(folds, fits, strict=True)
    outputs = np.concatenate([linear.predict(data.x[fold.validation], fit) for fold, fit in pairs])
    best = np.argmin([np.nanmean((column - data.y[study.rows]) ** 2) for column in outputs.T])
    predict = functools.partial(linear.predict, weights=fits[-1][:, best])
    return Fitted(predict, outputs[:, best]), _PENALTIES[best]


def _fit_trees(study: Study) -> Fitted:
    data, validated = study.dataset, []
    for fold in study.folds:
        train, validation = (_labelled(data, rows) for rows in fold)
        predict = trees.fit(train, validation, study.settings.seed)
        validated.append(predict(data.x[fold.validation]))
    return Fitted(predict, np.concatenate(validated))


def _labelled(data: Dataset, rows: slice) -> tuple[Features, Series]:
    x, y = data.x[rows], data.y[rows]
    return (x[~gaps], y[~gaps]) if (gaps := np.isnan(y)).any() else (x, y)
