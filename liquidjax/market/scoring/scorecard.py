"""Scores forecasts on bars, and explains each figure that does not exist."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquidjax.market.bars import Bars, bars_per_year
from liquidjax.market.linear import Har
from liquidjax.market.returns import Series, future_return, hides_bounce, tradable_return
from liquidjax.market.scoring import backtest, statistics, verdict
from liquidjax.market.targets import Target

Figures = dict[str, Any]

OF_FORECASTS = ("r2", "ic", "rank_ic", "p_value", "hodrick_p_value")
OF_TRADING = ("sharpe", "psr", "trades", "max_drawdown", "total_pnl_bps", "cost_bps")


class Scorecard(NamedTuple):
    rows: pd.DataFrame  # time, forecast, actual, position, pnl_bps
    figures: Figures
    verdict: dict[str, Any]


def score_returns(
    bars: Bars, rows: slice, forecast: Series, position: Series, horizon: int, cost_bps: float
) -> Scorecard:
    """Scores the `forecast` and `position` made at each of `bars[rows]`."""
    actual = future_return(bars, horizon)[rows]
    pnl = backtest.profit(position, backtest.Fills.of(bars, rows), cost_bps)
    per_year = bars_per_year(bars)
    # Skill is tested on what could be traded: bounce makes close-to-close returns predictable.
    tradable, next_bar = tradable_return(bars, horizon)[rows], tradable_return(bars, 1)[: rows.stop]
    figures = _accuracy(actual, forecast) | {
        "p_value": statistics.covariance_p_value(forecast, tradable, horizon),
        "hodrick_p_value": statistics.hodrick_p_value(forecast, next_bar, horizon),
        "sharpe": statistics.sharpe(pnl, per_year),
        "psr": statistics.chance_sharpe_exceeds(pnl),
        "trades": backtest.count_trades(position),
        "max_drawdown": statistics.max_drawdown(pnl),
        "total_pnl_bps": float(pnl.sum()),
        "cost_bps": cost_bps,
        "bars_per_year": per_year,
    }
    if len(actual) < verdict.fewest_bars(horizon):
        figures |= dict.fromkeys(["p_value", "hodrick_p_value", "psr"])
    may_be_bounce = hides_bounce(bars[rows]) and not verdict.is_significant(
        statistics.covariance_p_value(forecast[:-1], tradable[1:], horizon)
    )
    table = _table(bars, rows, forecast=forecast, actual=actual, position=position, pnl_bps=pnl)
    return Scorecard(table, figures, verdict.judge_returns(figures, horizon, may_be_bounce))


def score_volatility(
    bars: Bars, rows: slice, forecast: Series, target: Target, har: Har
) -> Scorecard:
    """Scores a forecast of volatility against the training mean, and tests it against HAR's."""
    actual, horizon = target.actual(bars)[rows], target.horizon
    errors, rivals = (actual - forecast) ** 2, (actual - har.forecast(bars, rows, target)) ** 2
    test = statistics.diebold_mariano(errors, rivals, horizon)
    is_testable = len(actual) >= verdict.fewest_bars(horizon)
    figures = _accuracy(actual, forecast, har.mean) | {
        "p_value": test.p_value if test and is_testable else None,
        **dict.fromkeys(OF_TRADING),
        "bars_per_year": bars_per_year(bars),
    }
    table = _table(bars, rows, forecast=forecast, actual=actual, position=np.nan, pnl_bps=np.nan)
    return Scorecard(table, figures, verdict.judge_volatility(figures, horizon))


def explain_nulls(figures: Mapping[str, Any], horizon: int) -> dict[str, str]:
    """Why each figure that is None does not exist."""

    def reason(name: str) -> str:
        if name in OF_TRADING and figures["trades"] is None:
            return "a forecast of volatility is not traded"
        if figures["bars"] < (fewest := verdict.fewest_bars(horizon)):
            return f"too few bars: {figures['bars']}, where {fewest} are needed"
        if name in OF_TRADING:
            return "the P&L never varied" if figures["trades"] else "there were no trades"
        if figures["r2"] is None:
            return "the price never moved"
        if figures["ic"] is None:
            return "the forecast, or its outcome, was constant"
        return "the quantity to be tested never varied"

    return {name: reason(name) for name, value in figures.items() if value is None}


def _accuracy(actual: Series, forecast: Series, reference: float = 0.0) -> Figures:
    return {
        "bars": len(actual),
        "r2": statistics.r_squared(actual, forecast, reference),
        "ic": statistics.information_coefficient(actual, forecast),
        "rank_ic": statistics.rank_information_coefficient(actual, forecast),
    }


def _table(bars: Bars, rows: slice, **columns: Series | float) -> pd.DataFrame:
    return pd.DataFrame({"time": pd.DatetimeIndex(bars.time[rows], tz="UTC"), **columns})
