"""Intervals for a scorecard's figures, by a bootstrap of consecutive blocks of rows.

Whole blocks are drawn, because neighbouring rows share their outcome and their volatility. Each
figure follows from a few sums for each block, so a long holdout costs no more than a short one.
"""

import math

import numpy as np
import pandas as pd
from jaxtyping import Float64, Int

from liquidjax.market.forecast_columns import FORECAST, Values
from liquidjax.market.returns import Series
from liquidjax.market.scoring import losses, statistics
from liquidjax.market.scoring.backtest import is_ruined
from liquidjax.market.universe.layout import Layout

LEVEL = 0.95
FIGURES = ("r2", "ic", "sharpe", "max_drawdown", "total_pnl_bps")
_DRAWS = 2000
_FEWEST_BLOCKS = 10

Draws = Float64[np.ndarray, " draws"]


def bootstrap(
    rows: pd.DataFrame, horizon: int, bars_per_year: float, reference: Values | float = 0.0
) -> dict[str, list[float] | None]:
    """The low and high end, or None, for each of `FIGURES` or D², and for the figures of risk.

    R² is against `reference`. It and IC leave out the rows whose forecast is NaN. The rows are in
    the order of time, and those of one time are drawn together.
    """
    layout, of_risk = Layout.of_table(rows), losses.of_risk(rows)
    times, are_quantiles = len(layout.times), FORECAST not in rows
    blocks = times // max(math.isqrt(times), 4 * layout.reach(horizon))
    if blocks < _FEWEST_BLOCKS:
        return dict.fromkeys([*(["d2"] if are_quantiles else FIGURES), *of_risk])
    starts = np.arange(blocks) * times // blocks
    first_rows = layout.moment.searchsorted(starts)
    drawn = np.random.default_rng(0).integers(blocks, size=(_DRAWS, blocks))

    def total(values: Series) -> Draws:
        """Of a value for each time, or for each row."""
        return np.add.reduceat(values, starts if len(values) == times else first_rows)[drawn].sum(
            axis=1
        )

    def covariance(a: Series, b: Series, count: Draws) -> Draws:
        return (total(a * b) - total(a) * total(b) / count) / (count - 1)

    def variance(values: Series, count: Draws) -> Draws:
        # Of a draw that is constant, the sums leave their rounding error and not zero.
        found = covariance(values, values, count)
        return np.where(found > 1e-12 * total(values**2) / count, found, np.nan)

    risk = {name: _ends(total(own) / total(np.ones(len(rows)))) for name, own in of_risk.items()}
    if are_quantiles:
        whole = total(losses.of_rows(rows, np.asarray(reference)))
        with np.errstate(divide="ignore", invalid="ignore"):
            return {"d2": _ends(1 - total(of_risk["pinball"]) / whole)} | risk

    is_judged, pnl = rows["forecast"].notna().to_numpy(), layout.total(rows["pnl_bps"].to_numpy())
    y, f = (np.where(is_judged, rows[name], 0) for name in ("actual", "forecast"))
    judged, count = total(1.0 * is_judged), total(np.ones(times))
    with np.errstate(divide="ignore", invalid="ignore"):
        draws = {
            "r2": 1 - total((y - f) ** 2) / total((y - reference) ** 2),
            "ic": covariance(y, f, judged) / np.sqrt(variance(y, judged) * variance(f, judged)),
            "sharpe": total(pnl) / count * np.sqrt(bars_per_year / variance(pnl, count)),
            "max_drawdown": _drawdowns(np.split(statistics.log_growth(pnl), starts[1:]), drawn),
            "total_pnl_bps": total(pnl),
        }
    ends = {name: _ends(draws[name]) for name in FIGURES} | risk
    if (drawdown := ends["max_drawdown"]) is not None:  # The draws break a long fall up.
        drawdown[1] = max(drawdown[1], statistics.max_drawdown(pnl))
    if is_ruined(pnl):  # Most draws would leave the ruin out, or trade on after it.
        ends |= dict.fromkeys(("sharpe", "max_drawdown", "total_pnl_bps"))
    return ends if statistics.r_squared(y, f, reference) is not None else ends | {"r2": None}


def _drawdowns(blocks: list[Series], drawn: Int[np.ndarray, "draws blocks"]) -> Draws:
    paths = [np.r_[0, np.cumsum(block)] for block in blocks]
    shapes = np.array(
        [(p[-1], p.min(), p.max(), (np.maximum.accumulate(p) - p).max()) for p in paths]
    )
    below_peak, deepest = np.zeros((2, len(drawn)))
    for column in drawn.T:
        end, low, high, fall = shapes[column].T
        deepest = np.maximum(deepest, np.maximum(fall, below_peak - low))
        below_peak = np.maximum(below_peak, high) - end
    return 1 - np.exp(-deepest)


def _ends(draws: Draws) -> list[float] | None:
    defined = draws[np.isfinite(draws)]
    if len(defined) < LEVEL * len(draws):
        return None
    return np.quantile(defined, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
