"""HAR (Corsi 2009), with the range and the clock: what a forecast of volatility has to beat.

It is least squares of the horizon's log volatility on that of the last few closes and ranges, with
an effect for each time of the day and for each hour of the week.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float64, Int64
from scipy import sparse

from liquidjax.market.bars import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import BPS, Series, close_to_close, lead, root_mean_square
from liquidjax.market.times import DAY, MONDAY
from liquidjax.market.universe.panel import Panel

_OF_CLOSES, _OF_RANGES = (5, 22, 66, 1), (1, 5, 22, 66)  # Windows, in bars.
_TERMS = 1 + len(_OF_CLOSES) + len(_OF_RANGES)
_IN_A_DAY, _IN_A_WEEK = 288, 168  # Slots of five minutes, and of an hour.
_SLOTS = _IN_A_DAY + _IN_A_WEEK
_PRIOR_ROWS = 20.0  # A slot's effect is shrunk as if so many more rows had shown none.
_ROWS_AT_ONCE = 2**16


@dataclasses.dataclass(frozen=True)
class Har:
    """A fit of it, pooled over a universe.

    Attributes:
        horizon, floor_bps: As its target has them.
        mean: The log volatility's, over the rows that it was fitted on.
        means: In a universe, each instrument's own. Telling a calm one from a wild one takes no
            skill, so R² is against these, and HAR reverts to them.
        weights: The intercept, and then one for each window.
        clock: The effect of each slot that training saw, by its number.
    """

    horizon: int
    floor_bps: float
    mean: float
    means: Mapping[str, float] | None
    weights: Sequence[float] = ()
    clock: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def fit(cls, train: Panel, horizon: int, floor_bps: float) -> Self:
        unfitted = cls(horizon, floor_bps, 0.0, None)
        actual = train.outcomes(unfitted.actual, horizon)
        each = np.split(actual, np.cumsum([part.size for part in train.parts])[:-1])
        members = list(zip(train, each, strict=True))
        means = {b.symbol or "": float(np.nanmean(y)) for (b, _), y in members if len(y) >= WARM_UP}
        is_pooled = len(train.universe) > 1
        har = cls(horizon, floor_bps, float(np.nanmean(actual)), means if is_pooled else None)

        gram = np.diag(np.r_[np.zeros(_TERMS), np.full(2 * _SLOTS, _PRIOR_ROWS)])
        moments = np.zeros(len(gram))
        for (bars, rows), y in members:
            for part, design, excess in har._designs(bars, rows):
                is_known = ~np.isnan(y[part])
                gram += (design[is_known].T @ design[is_known]).toarray()
                moments += design[is_known].T @ (y[part] - excess)[is_known]
        used, fitted = np.flatnonzero(moments), np.zeros(len(gram))
        fitted[used] = np.linalg.lstsq(gram[np.ix_(used, used)], moments[used])[0]
        clock = {str(slot - _TERMS): float(fitted[slot]) for slot in used if slot >= _TERMS}
        return dataclasses.replace(har, weights=fitted[:_TERMS].tolist(), clock=clock)

    def actual(self, bars: Bars) -> Series:
        """What it forecasts, after each bar."""
        return lead(self._log_size(close_to_close(bars), self.horizon), self.horizon)

    def forecast(self, bars: Bars, rows: slice) -> Series:
        weights = np.zeros(_TERMS + 2 * _SLOTS)
        weights[: len(self.weights)] = self.weights
        weights[[_TERMS + int(slot) for slot in self.clock]] = list(self.clock.values())
        return np.concatenate([x @ weights + excess for _, x, excess in self._designs(bars, rows)])

    def usual(self, bars: Bars) -> Series:
        """The instrument's training mean or, if training hardly saw it, its mean so far."""
        if self.means is None or bars.symbol in self.means:
            return np.full(len(bars), (self.means or {}).get(bars.symbol or "", self.mean))
        past = self._log_size(close_to_close(bars), self.horizon)
        return np.cumsum(past) / np.arange(1, len(bars) + 1)

    def _designs(self, bars: Bars, rows: slice) -> Iterator[tuple[slice, sparse.csr_array, Series]]:
        """Some of the `rows` at a time, their terms, and how much wilder this instrument is."""
        excess, time = self.usual(bars)[rows] - self.mean, bars.time[rows]
        memories = self._memories(bars)[rows] - excess[:, None]
        for start in range(0, len(time), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            ones, slots = np.ones((len(time[part]), 1)), _slots(time[part])
            values = np.hstack([ones, memories[part], ones, ones])
            places = np.hstack([np.tile(np.arange(_TERMS), ones.shape), _TERMS + slots])
            ends = np.arange(len(ones) + 1) * values.shape[1]
            shape = len(ones), _TERMS + 2 * _SLOTS
            yield (
                part,
                sparse.csr_array((values.ravel(), places.ravel(), ends), shape),
                excess[part],
            )

    def _memories(self, bars: Bars) -> Float64[np.ndarray, "bars windows"]:
        moves, ranges = close_to_close(bars), BPS * np.log(bars.high / bars.low)
        of_closes = [self._log_size(moves, window) for window in _OF_CLOSES]
        return np.column_stack(of_closes + [self._log_size(ranges, n) for n in _OF_RANGES])

    def _log_size(self, moves_bps: Series, window: int) -> Series:
        return np.log(np.maximum(root_mean_square(moves_bps, window), self.floor_bps))


def _slots(time: np.ndarray) -> Int64[np.ndarray, "rows 2"]:
    """Of the day and of the week. Most markets' hours move in summer, so that has its own slots."""
    local = pd.DatetimeIndex(time, tz="UTC").tz_convert("America/New_York").tz_localize(None)
    is_summer = time - local.to_numpy() < np.timedelta64(5, "h")
    in_day, in_week = (time - MONDAY) % DAY / DAY, (time - MONDAY) % (7 * DAY) / (7 * DAY)
    slots = np.column_stack([in_day * _IN_A_DAY, _IN_A_DAY + in_week * _IN_A_WEEK])
    return (slots + 1e-9).astype(np.int64) + _SLOTS * is_summer[:, None]
