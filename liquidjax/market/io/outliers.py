"""Values that cannot belong to the series around them."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float64

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import Bars
from liquidjax.market.io.rows import Rows
from liquidjax.market.times import YEAR, iso

LONGEST_SPIKE = 3
# A misplaced decimal point is ten times off. A real crash can leave a wick of that length.
_BAD_TICK_RATIOS = {"open": 8, "close": 8, "high": 50, "low": 50}


def find_spikes(logs: Float64[np.ndarray, " rows"], ratio: float) -> Bool[np.ndarray, " rows"]:
    """The few values in a row that are `ratio` times off, after which the series is back."""
    steps, is_spike = np.diff(logs), np.zeros(len(logs), bool)
    jumps = np.flatnonzero(np.abs(steps) > np.log(ratio))
    out, back = jumps[:-1], jumps[1:]
    is_undone = np.abs(logs[back + 1] - logs[out]) < 0.2 * np.abs(steps[out])
    is_pair = is_undone & (back - out <= LONGEST_SPIKE)
    ended = -1
    for first, last in zip(out[is_pair], back[is_pair], strict=True):
        if first != ended:  # The sound values between two spikes look like a spike too.
            is_spike[first + 1 : last + 1], ended = True, last
    return is_spike


def drop_bad_ticks(rows: Rows) -> Rows:
    """Of rows in time order. The last row is never one, since nothing shows that it comes back."""
    is_bad = np.zeros(len(rows.frame), bool)
    for name, ratio in _BAD_TICK_RATIOS.items():
        prices = rows.frame[name].to_numpy()
        if np.nanmax(prices) > ratio * np.nanmin(prices):
            is_bad |= find_spikes(np.log(prices), ratio)
    return rows.drop(is_bad, "a bad tick, far from the prices on both sides")


def could_be_bad_tick(row: Any, close: float) -> bool:
    """Whether a bar jumps as far from the `close` before it as one that is dropped does."""
    for name, ratio in _BAD_TICK_RATIOS.items():
        if not close / ratio <= getattr(row, name) <= close * ratio:
            return True
    return False


def check_positive(frame: pd.DataFrame) -> None:
    """Refuses rows, in time order, that go below zero as a market does and no placeholder would."""
    lows, closes = frame["low"].to_numpy(), frame["close"].to_numpy()
    if not (is_negative := lows < 0).any():
        return
    moves = np.abs(np.diff(closes))
    usual = np.median(moves[moves > 0]) if (moves > 0).any() else 0
    is_reached = (closes[:-1] > 0) & (closes[:-1] - lows[1:] < 10 * usual)
    goes_on = is_negative[:-1] & (lows[1:] != lows[:-1])
    if (is_negative[1:] & (is_reached | goes_on)).any():
        first, last = frame["time"].to_numpy()[is_negative][[0, -1]]
        remedy = (
            f" Keep the bars before that with --end {iso(first)}"
            if is_negative.argmax() > 1
            else ""
        )
        raise DataError(
            f"The price is below zero in {is_negative.sum():,} rows, from {iso(first)} to"
            f" {iso(last)}, as a spread's or power's can be. Returns need positive prices, and the"
            f" positive stretches cannot be joined.{remedy}"
        )


def warn_of_strays(bars: Bars) -> None:
    """A few bars that lie years from the rest stretch the calendar, and so every yearly figure."""
    few = min(max(10, len(bars) // 50), len(bars) // 4)
    breaks = np.flatnonzero(np.diff(bars.time) > max(YEAR, 20 * bars.interval)) + 1
    if len(early := breaks[breaks <= few]):
        warn(
            f"{early[-1]:,} stray bars, from {iso(bars.time[0])}, lie over a year before the rest."
            f" Leave them out with --start {iso(bars.time[early[-1]])}"
        )
    if len(late := breaks[breaks >= len(bars) - few]):
        warn(
            f"{len(bars) - late[0]:,} stray bars, to {iso(bars.time[-1])}, lie over a year after"
            f" the rest. Leave them out with --end {iso(bars.time[late[0]])}"
        )
