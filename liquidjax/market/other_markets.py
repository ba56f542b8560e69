"""Another market's features, as they stood at each of our decisions."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from liquidjax.market.bars import Bars, count_closed
from liquidjax.market.contracts import instrument_of
from liquidjax.market.features import FEATURE_NAMES, WARM_UP, compute_features, last_features

# Its time of day is ours again, so the age of its last bar takes the place of its clock.
_KEPT = FEATURE_NAMES.index("day_sin")
NAMES = (*FEATURE_NAMES[:_KEPT], "age")
_ROWS_AT_ONCE = 2**16
# Bars with no symbol are named after their file, and are UNKNOWN once they are saved as DBN.
_STAND_IN = re.compile(r"(?i)unnamed|unknown|.*\.([ct]sv|txt|dat|dbn|parquet|pq|xls.|zip|gz|zstd?)")


class Market(NamedTuple):
    """What a model remembers of another market."""

    name: str
    interval_ns: int

    @classmethod
    def of(cls, other: Bars) -> "Market":
        name = other.symbol or Path(other.source or "unnamed").name
        return cls(name, int(other.interval.astype(np.int64)))

    def could_be(self, other: Bars) -> bool:
        """False only if both have symbols, and those are of different instruments."""
        if not other.symbol or other.symbol == self.name:
            return True
        names = self.name, other.symbol
        return any(map(_STAND_IN.fullmatch, names)) or len(set(map(instrument_of, names))) == 1


def features(other: Bars, bars: Bars) -> Float32[np.ndarray, "bars features"]:
    """For each of `bars`, `NAMES` at the other's last closed bar. NaN until it has warmed up."""
    latest = count_closed(other, bars) - 1
    table = np.full((len(bars), len(NAMES)), np.nan, np.float32)
    start = int(latest.searchsorted(WARM_UP))
    while start < len(bars):  # In parts, since the other's bars may be many times as numerous.
        rows = slice(start, int(latest.searchsorted(latest[start] + _ROWS_AT_ONCE)))
        wanted, first = latest[rows], latest[start] - WARM_UP
        table[rows, :-1] = compute_features(other[first : wanted[-1] + 1])[wanted - first, :_KEPT]
        table[rows, -1] = _age(other, wanted, bars.time[rows] + bars.interval)
        start = rows.stop
    return table


def last(other: Bars, bars: Bars) -> Float32[np.ndarray, " features"]:
    """The last row of `features`, where all of the other's bars have closed by then."""
    row = np.full(len(NAMES), np.nan, np.float32)
    if len(other) > WARM_UP:
        row[:-1] = last_features(other)[:_KEPT]
        row[-1] = _age(other, -1, bars.time[-1] + bars.interval)
    return row


def _age(other: Bars, rows: np.ndarray | int, now: np.ndarray | np.datetime64) -> np.ndarray:
    return np.log1p((now - (other.time[rows] + other.interval)) / other.interval)
