"""Scores forecasts on bars, and says in plain words whether they show skill and an edge."""

from typing import Any, NamedTuple

import pandas as pd

from liquidjax.market import backtest, statistics
from liquidjax.market.bars import Bars, bars_per_year
from liquidjax.market.returns import Series, future_return, tradable_return

SIGNIFICANCE = 0.05
FEWEST_TRADES = 30


class Scorecard(NamedTuple):
    rows: pd.DataFrame  # time, forecast, actual, position, pnl_bps
    figures: dict[str, Any]
    verdict: dict[str, Any]


def score(
    bars: Bars, rows: slice, forecast: Series, position: Series, horizon: int, cost_bps: float
) -> Scorecard:
    """Scores the `forecast` and `position` made at each of `bars[rows]`."""
    actual = future_return(bars, horizon)[rows]
    pnl = backtest.profit(position, backtest.Fills.of(bars, rows), cost_bps)
    per_year = bars_per_year(bars)
    figures = {
        "bars": len(actual),
        "r2": statistics.r_squared(actual, forecast),
        "ic": statistics.information_coefficient(actual, forecast),
        # Against what could be traded: bid-ask bounce makes close-to-close returns predictable.
        "p_value": statistics.covariance_p_value(
            forecast, tradable_return(bars, horizon)[rows], horizon
        ),
        "sharpe": statistics.sharpe(pnl, per_year),
        "psr": statistics.chance_sharpe_exceeds(pnl),
        "trades": backtest.count_trades(position),
        "max_drawdown": statistics.max_drawdown(pnl),
        "total_pnl_bps": float(pnl.sum()),
        "cost_bps": cost_bps,
        "bars_per_year": per_year,
    }
    table = pd.DataFrame(
        {
            "time": pd.DatetimeIndex(bars.time[rows], tz="UTC"),
            "forecast": forecast,
            "actual": actual,
            "position": position,
            "pnl_bps": pnl,
        }
    )
    return Scorecard(table, figures, judge(figures))


def judge(figures: dict[str, Any]) -> dict[str, Any]:
    r2, p_value, psr, trades = (figures[name] for name in ("r2", "p_value", "psr", "trades"))

    def verdict(skill: bool, edge: bool, text: str) -> dict[str, Any]:
        return {"skill": skill, "edge": edge, "text": text}

    if r2 is None or r2 <= 0:
        reason = "the forecasts were no better than always forecasting zero"
        return verdict(False, False, f"No skill and no edge: {reason}.")
    if p_value is None or p_value >= SIGNIFICANCE:
        reason = "the forecasts did not follow tradable returns more closely than chance allows"
        return verdict(False, False, f"No skill and no edge: {reason}.")
    skill = "the forecasts predicted tradable returns"
    if trades < FEWEST_TRADES:
        reason = f"{trades} trades are too few to judge a profit ({FEWEST_TRADES} are needed)"
        return verdict(True, False, f"Skill, but no edge: {skill}, but {reason}.")
    if psr is None or psr < 1 - SIGNIFICANCE:
        reason = "trading them showed no reliable profit after costs"
        return verdict(True, False, f"Skill, but no edge: {skill}, but {reason}.")
    return verdict(True, True, f"Skill and an edge: {skill}, and trading them paid after costs.")
