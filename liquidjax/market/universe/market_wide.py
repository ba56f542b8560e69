"""The market-wide inputs: a few features, averaged over the instruments that have a bar at a time.

A universe's bars are of one length, so those that start together have closed together.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Float32, Shaped

from liquidjax.market.bars import Bars
from liquidjax.market.features import FEATURE_NAMES, WARM_UP, compute_features, last_features

_PLAIN = ("return", "absolute_return", "range", "volume_surprise", "return_5", "return_22")
# A level of volatility would change with who is a member, so each is set against its own past.
_RISES = (("volatility_5", "volatility_66"), ("volatility_22", "volatility_198"))
_MOST = 6.0  # So that one instrument's crash is not the market's.

NAMES = tuple(
    f"market: {name}" for name in (*_PLAIN, *(f"{now} less {past}" for now, past in _RISES))
)


class Means(NamedTuple):
    """The inputs at each time of a calendar. They are NaN until some instrument has warmed up."""

    time: Shaped[np.ndarray, " times"]
    values: Float32[np.ndarray, "times inputs"]

    @classmethod
    def of(cls, members: Iterable[Bars], time: Shaped[np.ndarray, " times"]) -> "Means":
        totals, counts = np.zeros((len(time), len(NAMES))), np.zeros((len(time), 1))
        for bars in members:
            places = time.searchsorted(bars.time[WARM_UP:])
            totals[places] += _terms(compute_features(bars)[WARM_UP:])
            counts[places] += 1
        return cls(time, (totals / np.where(counts, counts, np.nan)).astype(np.float32))

    def at(self, bars: Bars) -> Float32[np.ndarray, "bars inputs"]:
        return self.values[self.time.searchsorted(bars.time)]


def last(members: Sequence[Bars]) -> Float[np.ndarray, " inputs"]:
    """The means at the time with which all of these end. Each has warmed up."""
    return _terms(np.array(list(map(last_features, members)))).mean(axis=0, dtype=np.float64)


def _terms(features: Float32[np.ndarray, "rows 51"]) -> Float32[np.ndarray, "rows inputs"]:
    named = dict(zip(FEATURE_NAMES, features.T, strict=True))
    terms = [*(named[name] for name in _PLAIN), *(named[now] - named[past] for now, past in _RISES)]
    return np.column_stack(terms).clip(-_MOST, _MOST)
