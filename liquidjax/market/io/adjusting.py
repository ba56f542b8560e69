"""Stock splits: removed where there is an adjusted close, and pointed out where there is none."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float64

from liquidjax.errors import warn
from liquidjax.market.bars import PRICES
from liquidjax.market.io.outliers import find_spikes
from liquidjax.market.times import iso

_WILD = 1.5
_RATIOS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100])


def apply_adjusted_close(frame: pd.DataFrame) -> pd.DataFrame:
    """Scales each bar so that it closes at its adjusted close. `frame` is in time order."""
    if "adjusted" not in frame:
        return frame
    factor = (frame["adjusted"] / frame["close"]).where(frame["adjusted"] > 0)
    factor = factor.mask(_is_wild(frame["close"], factor))
    # Across a gap in the column, take whichever neighbour's factor keeps the price in line.
    before, after = factor.ffill(), factor.bfill()
    level = (frame["close"] * factor).ffill()
    misses = [np.abs(np.log(frame["close"] * side / level)) for side in (before, after)]
    factor = before.mask(misses[1] < misses[0], after).fillna(after).fillna(1)
    # A factor that comes straight back mends a bad close, and leaves the number of shares alone.
    lasting = factor.mask(find_spikes(np.log(factor.to_numpy()), _WILD)).ffill()
    step = (lasting / lasting.shift(-1)).fillna(1)
    splits = step.where((step < 0.85) | (step > 1 / 0.85), 1)  # A dividend leaves volume alone.
    shares = splits[::-1].cumprod()[::-1]
    prices = {name: frame[name] * factor for name in PRICES}
    return frame.assign(**prices, volume=frame["volume"] / shares)


def _is_wild(closes: pd.Series, factor: pd.Series) -> Bool[np.ndarray, " rows"]:
    """A split's factor takes a jump out of the price. A wild one puts a jump in, and goes back."""
    is_wild = factor.notna().to_numpy(copy=True)
    if is_wild.sum() < 3:
        return np.zeros_like(is_wild)
    raw, scale = (np.log(values.to_numpy()[is_wild]) for values in (closes, factor))
    is_odd = find_spikes(scale, _WILD) & find_spikes(raw + scale, _WILD)
    for end, neighbour in ((0, 1), (-1, -2)):  # There, it has no room to go back.
        jump = min(abs(values[end] - values[neighbour]) for values in (scale, raw + scale))
        is_odd[end] = jump > np.log(_WILD) and not is_odd[neighbour]
    is_wild[is_wild] = is_odd
    return is_wild


def looks_like_split(ratios: Float64[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Whether each open, as a share of the close before it, is near a usual ratio of a split."""
    is_suspect = (ratios > 1.4) | (ratios < 1 / 1.4)
    jumps = np.abs(np.log(ratios[is_suspect, None]))
    is_suspect[is_suspect] = np.abs(jumps - np.log(_RATIOS)).min(axis=1) < 0.05
    return is_suspect


def warn_of_splits(frame: pd.DataFrame) -> None:
    """Looks at the rows as they were read, since a longer bar could hide the jump inside it."""
    time, opens, closes, contracts = (
        frame[name].to_numpy() for name in ("time", "open", "close", "contract")
    )
    ratios = opens[1:] / closes[:-1]
    suspects = np.flatnonzero(looks_like_split(ratios) & (contracts[1:] == contracts[:-1]))
    if len(suspects):
        at = suspects[0]
        others = f", as it does {len(suspects) - 1} more times" if len(suspects) > 1 else ""
        warn(
            f"The price jumps from {closes[at]:g} to {opens[at + 1]:g} at"
            f" {iso(time[at + 1])}, which looks like a split{others}. It will count as a return:"
            " give adjusted prices, or an adjusted close."
        )
