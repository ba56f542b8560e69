"""From forecasts to positions, each of which is a share of one portfolio's equity.

A forecast makes a request, the last `horizon` requests are averaged, and the rules size what that
asks for. A portfolio of one instrument gives it the whole equity.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float64, Shaped

from liquidjax.market.bars import Bars, longest_pause
from liquidjax.market.returns import Series, close_to_close, rolling
from liquidjax.market.scoring.rules import MOST_LEVERAGE, RECENT_BARS, Rules
from liquidjax.market.universe.layout import Layout
from liquidjax.market.universe.panel import Panel

Risks = Float64[np.ndarray, "*times members"]

_LEAST_RISK_BPS = 1e-6
_CELLS_AT_ONCE = 2**22


class SignalThresholds(NamedTuple):
    """The sizes of forecast, in basis points, that ask for a half and for a whole position."""

    low: float
    high: float


def requests(forecast: Series, thresholds: SignalThresholds, rules: Rules) -> Series:
    """What each forecast asks for. Where ranks are traded, it is the forecast itself."""
    if rules.trades_ranks:
        return forecast
    size = np.abs(forecast)
    return np.sign(forecast) * (0.5 * (size >= thresholds.low) + 0.5 * (size >= thresholds.high))


def positions(asked: Series, sizes: Series, layout: Layout, rules: Rules) -> Series:
    """The positions to hold, from each row's mean request and its size of a whole position."""
    if not rules.trades_ranks:
        return rules.allowed(asked, sizes)
    layout = layout.exact
    ranks = np.nan_to_num(layout.ranks(asked))
    wanted = rules.allowed(_ratio(ranks, layout.mean(np.abs(ranks))[layout.moment]), sizes)
    # Unlike sizes would leave one side the larger, so that one is scaled down.
    long, short = (layout.total(np.maximum(side, 0))[layout.moment] for side in (wanted, -wanted))
    return wanted * _ratio(np.minimum(long, short), np.where(wanted > 0, long, short)) + 0.0


def sizes(panel: Panel, rules: Rules) -> Series:
    """How large a whole position is at each row: the rules' size of the instrument's share."""
    own, universe = panel.each(rules.sizes), panel.universe
    if len(universe) == 1:
        return own
    layout, risks = panel.layout.exact, list(map(risk, universe))
    step, found = max(1, _CELLS_AT_ONCE // len(universe)), np.empty(len(own))
    for first in range(0, len(layout.times), step):
        times, rows = layout.times[first : first + step], layout.moment // step == first // step
        pairs = zip(universe, risks, strict=True)
        table = np.column_stack([latest(*pair, times, panel.warm_up) for pair in pairs])
        found[rows] = shares(table, rules)[layout.moment[rows] - first, layout.member[rows]]
    return own * found


def shares(risks: Risks, rules: Rules) -> Risks:
    """How the equity is shared out. The risk of an instrument that is no member then is NaN."""
    is_member = ~np.isnan(risks)
    weights = 1.0 * is_member
    if rules.volatility_target is None and not rules.trades_ranks:  # A target evens risk already.
        # One that has hardly moved of late would otherwise take the whole portfolio.
        least = np.nanmean(risks, axis=-1, keepdims=True) / MOST_LEVERAGE + _LEAST_RISK_BPS
        weights /= np.fmax(risks, least)
    return weights / weights.sum(axis=-1, keepdims=True)


def risk(bars: Bars) -> Series:
    """At each close, the root mean square of the recent returns."""
    counts = np.minimum(np.arange(1, len(bars) + 1), RECENT_BARS)
    return np.sqrt(rolling(close_to_close(bars) ** 2, RECENT_BARS) / counts)


def latest(
    bars: Bars, values: Series, times: Shaped[np.ndarray, " times"], warm_up: int
) -> Float64[np.ndarray, " times"]:
    """The value at the last bar by each time, or NaN where the instrument is no member."""
    rows = bars.time.searchsorted(times, "right") - 1
    is_member = (rows >= warm_up) & (times - bars.time[rows] <= longest_pause(bars))
    return np.where(is_member, values[rows], np.nan)


def _ratio(top: Series, bottom: Series) -> Series:
    return np.divide(top, bottom, out=np.zeros(len(top)), where=bottom > 0)
