"""Log returns in basis points, and sums over windows of them.

At a roll, the step from the old contract's close to the new one's open is no move, and counts as
zero. What is forecast and what is earned count the real move over that break, where it is known.
Features do not, because a live stream sees one contract and must give the same forecasts.
"""

import numpy as np
from jaxtyping import Float64

from liquidjax.market.bars import Bars, longest_pause

BPS = 1e4

Series = Float64[np.ndarray, " bars"]


def as_simple(log_bps: Series) -> Series:
    """A log return as the gain of a position of 1, in basis points too."""
    return BPS * np.expm1(log_bps / BPS)


def gaps(bars: Bars) -> Series:
    """From the previous close to each open."""
    return BPS * np.log(bars.open / previous_close(bars))


def roll_gaps(bars: Bars) -> Series:
    """The real move from the previous close to the open, at the rolls where it is known."""
    moves, rolls = np.zeros(len(bars)), np.flatnonzero(bars.is_roll)
    moves[rolls] = [bars.roll_gaps.get(time, 0.0) for time in bars.time[rolls].tolist()]
    return moves


def close_to_close(bars: Bars) -> Series:
    """From the previous close to each close."""
    return BPS * np.log(bars.close / previous_close(bars))


def previous_close(bars: Bars) -> Series:
    """At the first bar, at a roll and after an absence, the bar's own open."""
    previous, adjoins = bars.open.copy(), bars.contract[1:] == bars.contract[:-1]
    if bars.skips_absences:
        adjoins &= bars.time[1:] - bars.time[:-1] <= longest_pause(bars)
    np.copyto(previous[1:], bars.close[:-1], where=adjoins)
    return previous


def open_to_open(bars: Bars) -> Series:
    """From the previous open to each open."""
    end = np.where(bars.is_roll, np.r_[bars.open[:1], bars.close[:-1]], bars.open)
    return BPS * np.log(end / np.r_[bars.open[:1], bars.open[:-1]]) + roll_gaps(bars)


def future_return(bars: Bars, horizon: int) -> Series:
    """The target: from each close to the close `horizon` bars later. NaN where unknown."""
    return lead(rolling(close_to_close(bars) + roll_gaps(bars), horizon), horizon)


def tradable_return(bars: Bars, horizon: int) -> Series:
    """What acting at each close can earn: from the next open, over `horizon` bars."""
    return lead(rolling(open_to_open(bars), horizon), horizon + 1)


def hides_bounce(bars: Bars) -> bool:
    """Whether returns tend to reverse, while each open only repeats the close before it.

    Some vendors fill the open in that way. A fill at that open is then a fill at the very print
    that the forecast saw, and bid-ask bounce looks like a profit.
    """
    moves = close_to_close(bars)
    has_moved = moves[:-1] != 0
    if not has_moved.any() or np.mean(gaps(bars)[1:][has_moved] == 0) < 0.9:
        return False
    products = (moves[1:] - moves.mean()) * (moves[:-1] - moves.mean())
    return bool(products.sum() < -3 * np.sqrt(products @ products))


def rolling(values: Series, window: int, combine: np.ufunc = np.add) -> Series:
    """Combines each value with the `window - 1` before it, or with as many as there are.

    It doubles spans and does not difference a running total, so each result depends on its own
    window alone, to the last bit. So a feature does not change with where the history began.
    """
    total, covered = values.copy(), 1
    block, span, rest = values, 1, window - 1
    while rest:
        if rest & 1:
            combine(total[covered:], block[:-covered], out=total[covered:])
            covered += span
        rest >>= 1
        if rest:
            block = np.concatenate([block[:span], combine(block[span:], block[:-span])])
            span *= 2
    return total


def mean(values: Series, window: int) -> Series:
    return rolling(values, window) / window


def root_mean_square(values: Series, window: int) -> Series:
    return np.sqrt(mean(values**2, window))


def lag(values: Series, bars: int) -> Series:
    """The value `bars` earlier; zero before the start."""
    return np.concatenate([np.zeros(bars), values])[: len(values)]


def lead(values: Series, bars: int) -> Series:
    """The value `bars` later; NaN past the end."""
    return np.concatenate([values, np.full(bars, np.nan)])[bars:]
