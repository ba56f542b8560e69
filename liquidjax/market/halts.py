"""The filler bars that some vendors write while nothing trades."""

import numpy as np
from jaxtyping import Bool

from liquidjax.market.bars import PRICES, Bars, replace_unchecked


def find_fillers(bars: Bars) -> Bool[np.ndarray, " bars"]:
    """The bars with no volume and no new price, and those that are copies of the one before.

    Without any volume, nothing tells a filler from a quiet bar, so there are none.
    """
    if not bars.volume.any():
        return np.zeros(len(bars), bool)

    def repeats(name: str) -> Bool[np.ndarray, " bars"]:
        return np.diff(getattr(bars, name), prepend=np.nan) == 0

    has_range = bars.high > bars.low
    # A bar of one price says nothing where every bar has only a close.
    is_stale = repeats("close") | (~has_range & has_range.any())
    is_copy = has_range & np.all([repeats(name) for name in (*PRICES, "volume")], axis=0)
    return ((bars.volume == 0) & is_stale | is_copy) & ~bars.is_roll


def at_last_trade(bars: Bars, is_filler: Bool[np.ndarray, " bars"]) -> Bars:
    """The bars, with each filler opening and closing at the last price that traded."""
    if not is_filler.any():
        return bars
    latest = np.maximum.accumulate(np.where(is_filler, 0, np.arange(len(bars))))
    close = bars.close[latest]
    return replace_unchecked(bars, open=np.where(is_filler, close, bars.open), close=close)
