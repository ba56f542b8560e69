"""Scores forecasts on bars, and explains each figure that does not exist."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquidjax.market.bars import Bars, bars_per_year
from liquidjax.market.returns import Series, future_return, hides_bounce, lead
from liquidjax.market.scoring import statistics, verdict
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.rules import Rules

Figures = dict[str, Any]

OF_FORECASTS = ("r2", "ic", "rank_ic", "p_value", "hodrick_p_value")
OF_ALPHA = ("alpha_t", "beta")
OF_TRADING = (
    *("sharpe", "psr", *OF_ALPHA, "trades"),
    *("max_drawdown", "total_pnl_bps", "total_return", "cost_bps"),
)
NOT_TRADED = "this target is not traded"


class Scorecard(NamedTuple):
    """How some forecasts did.

    Attributes:
        rows: `time`, `forecast`, `actual`, `position` and `pnl_bps`, as in `holdout.csv`.
        figures: R², the Sharpe ratio and the rest, as in the `holdout` of `summary.json`.
        verdict: `skill`, `edge` and `text`.
    """

    rows: pd.DataFrame  # time, forecast, actual, position, pnl_bps
    figures: Figures
    verdict: dict[str, Any]

    def without_verdict(self, reason: str) -> "Scorecard":
        """The same figures, where they cannot be trusted."""
        return self._replace(verdict=verdict.withheld(reason))


def score_returns(
    bars: Bars, rows: slice, forecast: Series, position: Series, horizon: int, rules: Rules
) -> Scorecard:
    """Scores the `forecast`, NaN where none was made, and the `position` at each of `rows`.

    Skill is judged on the forecasts that can be acted on, and is tested on what acting earns.
    Bounce makes close-to-close returns predictable, and volatility makes log returns so.
    """
    actual, per_year = future_return(bars, horizon)[rows], bars_per_year(bars)
    fills, history = Fills.of(bars, rows, rules), Fills.of(bars, slice(None), rules)
    pnl, holding = fills.profit(position), Fills.of(bars, rows, Rules()).earned_bps
    is_made = ~np.isnan(forecast)
    is_judged = is_made & fills.can_trade
    judged, tradable = forecast[is_judged], history.earned_over(horizon)[rows]
    next_bar = history.earned_bps[: rows.stop][history.can_trade[: rows.stop]]
    figures = _accuracy(actual[is_judged], judged) | {
        "bars": int(is_made.sum()),
        "p_value": statistics.covariance_p_value(judged, tradable[is_judged], horizon),
        "hodrick_p_value": statistics.hodrick_p_value(
            np.nan_to_num(forecast[fills.can_trade]), next_bar, horizon
        ),
        "sharpe": statistics.sharpe(pnl, per_year),
        "psr": statistics.chance_sharpe_exceeds(pnl),
        **statistics.against_holding(pnl, holding, horizon)._asdict(),
        "trades": fills.count_trades(position, pnl),
        "max_drawdown": statistics.max_drawdown(pnl),
        "total_pnl_bps": float(pnl.sum()),
        "total_return": float(statistics.gains(pnl)[-1]),
        "cost_bps": rules.cost_bps,
        "bars_per_year": per_year,
    }
    if len(judged) < verdict.fewest_bars(horizon):
        figures |= dict.fromkeys(["p_value", "hodrick_p_value", "psr", *OF_ALPHA])
    may_be_bounce = hides_bounce(bars[rows]) and not verdict.is_significant(
        statistics.covariance_p_value(judged[:-1], lead(tradable, 1)[is_judged][:-1], horizon)
    )
    table = _table(bars, rows, forecast=forecast, actual=actual, position=position, pnl_bps=pnl)
    return Scorecard(table, figures, verdict.judge_returns(figures, horizon, may_be_bounce))


def score_volatility(
    bars: Bars,
    rows: slice,
    forecast: Series,
    actual: Series,
    horizon: int,
    har: Series,
    mean: Series,
) -> Scorecard:
    """Scores a forecast of volatility against the training `mean`, and tests it against HAR's."""
    test = statistics.diebold_mariano((actual - forecast) ** 2, (actual - har) ** 2, horizon)
    table, figures = _untraded(bars, rows, forecast, actual, mean)
    if test and len(actual) >= verdict.fewest_bars(horizon):
        figures["p_value"] = test.p_value
    judged = verdict.judge_untraded(figures, horizon, "the volatility forecasts", "HAR's")
    return Scorecard(table, figures, judged)


def score_column(
    bars: Bars, rows: slice, forecast: Series, actual: Series, horizon: int, mean: Series, name: str
) -> Scorecard:
    """Scores a forecast of the user's own target, where that is known, against its training mean.

    A better constant would beat the mean too, so the forecast must also move with the target.
    """
    known = np.flatnonzero(~np.isnan(actual))
    actual, forecast, mean = actual[known], forecast[known], mean[known]
    test = statistics.diebold_mariano((actual - forecast) ** 2, (actual - mean) ** 2, horizon)
    follows = statistics.covariance_p_value(forecast, actual, horizon)
    table, figures = _untraded(bars, rows.start + known, forecast, actual, mean)
    if test and follows is not None and len(actual) >= verdict.fewest_bars(horizon):
        figures["p_value"] = max(test.p_value, follows)
    subject = f"the forecasts of {name!r}"
    return Scorecard(
        table, figures, verdict.judge_untraded(figures, horizon, subject, "a constant")
    )


def explain_nulls(figures: Mapping[str, Any], horizon: int) -> dict[str, str]:
    """Why each figure that is None does not exist."""

    def reason(name: str) -> str:
        if name in OF_TRADING and figures["trades"] is None:
            return NOT_TRADED
        if figures["judged_bars"] < (fewest := verdict.fewest_bars(horizon)):
            return f"too few bars: {figures['judged_bars']}, where {fewest} are needed"
        if name in OF_ALPHA and figures["sharpe"] is not None:
            return "the P&L was the market's own, or the market never moved"
        if name in OF_TRADING:
            return "the P&L never varied" if figures["trades"] else "there were no trades"
        if figures["r2"] is None:
            return (
                "the price never moved"
                if figures["trades"] is not None
                else "the target never varied"
            )
        if figures["ic"] is None:
            return "the forecast, or its outcome, was constant"
        return "the quantity to be tested never varied"

    return {name: reason(name) for name, value in figures.items() if value is None}


def _untraded(
    bars: Bars, rows: slice | np.ndarray, forecast: Series, actual: Series, mean: Series | float
) -> tuple[pd.DataFrame, Figures]:
    table = _table(bars, rows, forecast=forecast, actual=actual, position=np.nan, pnl_bps=np.nan)
    absent = dict.fromkeys(("p_value", *OF_TRADING))
    return table, _accuracy(actual, forecast, mean) | absent | {
        "bars_per_year": bars_per_year(bars)
    }


def _accuracy(actual: Series, forecast: Series, reference: Series | float = 0.0) -> Figures:
    return {
        "bars": len(actual),
        "judged_bars": len(actual),
        "r2": statistics.r_squared(actual, forecast, reference),
        "ic": statistics.information_coefficient(actual, forecast),
        "rank_ic": statistics.rank_information_coefficient(actual, forecast),
    }


def _table(bars: Bars, rows: slice | np.ndarray, **columns: Series | float) -> pd.DataFrame:
    return pd.DataFrame({"time": pd.DatetimeIndex(bars.time[rows], tz="UTC"), **columns})
