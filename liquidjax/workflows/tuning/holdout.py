"""Everything that is measured on the holdout: the model, and the baselines beside it."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from liquidjax.market import Bars, compute_features, linear
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest, intervals, statistics
from liquidjax.market.scoring.scorecard import OF_FORECASTS, Figures, Scorecard, explain_nulls
from liquidjax.market.scoring.verdict import fewest_bars
from liquidjax.runs.folder import Record
from liquidjax.search.space import Space
from liquidjax.workflows.forecasting.forecaster import Forecaster
from liquidjax.workflows.forecasting.model import ForecastModel
from liquidjax.workflows.tuning.study import Study, sweep

_PENALTIES = np.logspace(-1, 8, 19).tolist()


class Findings(NamedTuple):
    rows: pd.DataFrame  # holdout.csv
    baselines: pd.DataFrame  # baselines.csv
    summary: Record


def examine(model: ForecastModel, study: Study, space: Space, bars: Bars, rows: slice) -> Findings:
    card = Forecaster(model).backtest(bars, start=bars.time[rows.start])
    rivals, penalty = score_baselines(study, space, model, bars, rows)
    figures = _credible(card.figures, model.horizon)
    reference = 0.0 if model.har is None else model.har.mean
    ends = intervals.bootstrap(card.rows, model.horizon, figures["bars_per_year"], reference)
    reasons = explain_nulls(figures, model.horizon)
    if figures["r2"] is not None and ends["r2"] is None:
        reasons["intervals"] = "the holdout is too short to be cut into ten blocks"
    elif figures["sharpe"] is not None and ends["sharpe"] is None:
        reasons["intervals"] = "for the Sharpe ratio, the trades fall in too few blocks"
    summary = {
        "verdict": card.verdict,
        "target": {"kind": model.kind, "horizon": model.horizon},
        "thresholds_bps": model.thresholds and model.thresholds._asdict(),
        "holdout": figures,
        "intervals": {name: None if figures[name] is None else ends[name] for name in ends},
        "baselines": {name: _credible(c.figures, model.horizon) for name, c in rivals.items()},
        "ridge_penalty": penalty,
        "costs": _costs(card.rows, bars, rows, figures) if figures["sharpe"] is not None else None,
        "reasons": reasons,
    }
    column = "pnl_bps" if model.target.is_traded else "forecast"
    columns = {f"{name}_{column}": rival.rows[column] for name, rival in rivals.items()}
    return Findings(card.rows, card.rows[["time"]].assign(**columns), summary)


def _credible(figures: Figures, horizon: int) -> Figures:
    """A ratio from a handful of bars would only mislead."""
    if figures["bars"] >= fewest_bars(horizon):
        return figures
    return figures | dict.fromkeys((*OF_FORECASTS, "sharpe"))


def _costs(table: pd.DataFrame, bars: Bars, rows: slice, figures: Figures) -> Record:
    """The same positions at other costs, up to past the one at which they break even."""
    position, fills = table["position"].to_numpy(), backtest.Fills.of(bars, rows)
    gross = backtest.profit(position, fills, 0.0)
    turnover = gross - backtest.profit(position, fills, 1.0)
    break_even = float(gross.sum() / turnover.sum())
    costs = np.linspace(0, max(2 * figures["cost_bps"], 1.5 * break_even) or 1, 13).tolist()
    return {
        "break_even_bps": break_even if break_even > 0 else None,
        "cost_bps": costs,
        "sharpe": [
            statistics.sharpe(gross - c * turnover, figures["bars_per_year"]) for c in costs
        ],
        "total_pnl_bps": [float(np.sum(gross - cost * turnover)) for cost in costs],
    }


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

    thresholds = study.backtester.best(validated, sweep(validated, space)).thresholds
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
