"""Simple forecasters, fitted on the winner's rows and scored on its holdout at its cost."""

import numpy as np

from liquidjax.market import Bars, compute_features, linear
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest
from liquidjax.market.scoring.scorecard import OF_FORECASTS, Scorecard
from liquidjax.search.space import Space
from liquidjax.workflows.forecasting.model import ForecastModel
from liquidjax.workflows.tuning import backtester
from liquidjax.workflows.tuning.study import Study

_PENALTIES = np.logspace(-1, 8, 19).tolist()


def score_baselines(
    study: Study, space: Space, model: ForecastModel, bars: Bars, rows: slice
) -> tuple[dict[str, Scorecard], float]:
    """Each baseline's scorecard on `rows`, and the penalty that validation chose for ridge."""

    def score(forecast: Series, position: Series) -> Scorecard:
        return model.score(bars, rows, forecast, position, model.cost_bps)

    zero = np.zeros(rows.stop - rows.start)
    weights, penalty, validated = _fit_ridge(study)
    # Like the model's, ridge's first positions take in the requests made just before.
    earlier = model.horizon - 1
    span = slice(rows.start - earlier, rows.stop)
    features = compute_features(bars[span.start - WARM_UP : span.stop])[WARM_UP:]
    outputs = linear.predict(model.scaler.apply_in_place(features), weights)
    ridge = model.target.frame(bars).restore(outputs, span)
    if model.har is not None:
        har = model.har.forecast(bars, rows, model.target)
        forecasts = {"mean": zero + model.har.mean, "har": har, "ridge": ridge[earlier:]}
        return {name: score(forecast, zero) for name, forecast in forecasts.items()}, penalty

    thresholds = study.backtester.best(validated, backtester.sweep(validated, space)).thresholds
    position = backtest.positions(ridge, thresholds, model.horizon)
    held = score(zero, zero + 1)
    return {
        "zero": score(zero, zero),
        "buy_and_hold": held._replace(figures=held.figures | dict.fromkeys(OF_FORECASTS)),
        "ridge": score(ridge[earlier:], position[earlier:]),
    }, penalty


def _fit_ridge(study: Study) -> tuple[linear.Weights, float, Series]:
    """Ridge goes through the same folds as a trial, and keeps its last fold's weights.

    Returns those, the penalty with the least pooled validation loss, and its forecasts there.
    """
    data = study.dataset
    fits = [linear.fit_ridge(data.x[f.train], data.y[f.train], _PENALTIES) for f in study.folds]
    outputs = np.concatenate(
        [
            linear.predict(data.x[f.validation], fit)
            for f, fit in zip(study.folds, fits, strict=True)
        ]
    )
    best = np.argmin([np.mean((column - data.y[study.rows]) ** 2) for column in outputs.T])
    return fits[-1][:, best], _PENALTIES[best], data.frame.restore(outputs[:, best], study.rows)
