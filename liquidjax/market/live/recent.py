"""The few latest bars that the next one's inputs need, as further bars are added to them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from liquidjax.market.bars import COLUMNS, PRICES, Bars, closed, replace_unchecked
from liquidjax.market.features import WARM_UP
from liquidjax.market.live import jumps
from liquidjax.market.live.records import Bar
from liquidjax.market.other_markets import Market


def appended(values: np.ndarray, value: Any) -> np.ndarray:
    longer = np.empty(len(values) + 1, values.dtype)
    longer[:-1], longer[-1] = values, value
    return longer


def followed_by(bars: Bars, bar: Bar, extra: Mapping[str, float]) -> Bars:
    """The new bar, after the `WARM_UP` before it. An own column that is not given has a gap."""
    new = *bar[:-1], bars.contract[-1] if bar.contract is None else bar.contract
    pairs = zip(COLUMNS, new, strict=True)
    columns = {name: appended(getattr(bars, name)[-WARM_UP:], value) for name, value in pairs}
    own = {n: appended(old[-WARM_UP:], extra.get(n, math.nan)) for n, old in bars.extra.items()}
    return replace_unchecked(bars, **columns, extra=own)


def adjusted(bars: Bars, split: jumps.StockSplit) -> Bars:
    prices = {name: getattr(bars, name) * split.ratio for name in PRICES}
    return replace_unchecked(bars, **prices, volume=bars.volume / split.ratio)


def ready_for(bars: Bars, bar: Bar, settle: str | None, subject: str = "The bar") -> Bars:
    """`bars`, adjusted if `bar` opens after a split. Refuses a jump that is not settled."""
    close = bars.close.item(-1)
    if settle is None:
        jumps.check_tick(bar, close, subject)
    if bar.contract not in (None, bars.contract.item(-1)):
        return bars
    split = jumps.find_split(bar, close, subject, settle, bars.options.get("splits"))
    return adjusted(bars, split) if split else bars


def latest(other: Bars, bars: Bars) -> Bars:
    """All that the other market's features need at the last of `bars`."""
    return replace_unchecked(closed(other, bars)[-WARM_UP - 1 :], extra={}, also=())


def joined(kept: Bars, given: Bars, settle: str | None) -> Bars:
    """Another market's `latest` bars, after those that were kept of it.

    Bars that have closed are final, so any of `given` that were seen before are passed over.
    """
    first = given.time.searchsorted(kept.time[-1], "right") if len(kept) else 0
    new = {name: getattr(given, name)[first:] for name in COLUMNS}
    if not (count := len(new["time"])):
        return kept
    if not len(kept) or count > WARM_UP:  # No bar that was kept is needed, or known to adjoin.
        return given
    close = kept.close.item(-1)
    if max(close, new["high"].max()) < jumps.CALM * min(close, new["low"].min()):
        both = {name: np.concatenate([getattr(kept, name), new[name]]) for name in COLUMNS}
        return replace_unchecked(kept, **both)[-WARM_UP - 1 :]
    kept = replace_unchecked(kept, options=given.options)
    subject = f"The bar of {Market.of(given).name!r}"
    for bar in map(Bar, *(column.tolist() for column in new.values())):
        kept = followed_by(ready_for(kept, bar, settle, subject), bar, {})
    return kept
