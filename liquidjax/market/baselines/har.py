"""HAR (Corsi 2009), with the range and the clock: what a forecast of volatility has to beat.

It is least squares of the horizon's log volatility on that of the last few closes and ranges, with
an effect for each time of the day and for each hour of the week. Most markets' hours move in summer
and some do not, so the day has its effects twice: by New York's clock, and by UTC.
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
_SLOTS = np.array([288, 288, 168])  # Of five minutes in the two days, and of an hour in the week.
_FIRST_SLOTS = _TERMS + _SLOTS.cumsum() - _SLOTS
_WIDTH = _TERMS + _SLOTS.sum()
_FIRST_PENALTY, _PENALTIES, _ROUNDS = 10.0, (0.1, 1e9), 8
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

        gram, moments, squares = np.zeros((_WIDTH, _WIDTH)), np.zeros(_WIDTH), 0.0
        for (bars, rows), y in members:
            for part, design, excess in har._designs(bars, rows):
                is_known = ~np.isnan(y[part])
                design, target = design[is_known], (y[part] - excess)[is_known]
                gram += (design.T @ design).toarray()
                moments, squares = moments + design.T @ target, squares + target @ target
        used, fitted = np.flatnonzero(gram.diagonal()), np.zeros(_WIDTH)
        groups = _FIRST_SLOTS.searchsorted(used, "right")
        fitted[used] = _shrunk(gram[np.ix_(used, used)], moments[used], squares, groups)
        clock = {str(slot - _TERMS): float(fitted[slot]) for slot in used if slot >= _TERMS}
        return dataclasses.replace(har, weights=fitted[:_TERMS].tolist(), clock=clock)

    def actual(self, bars: Bars) -> Series:
        """What it forecasts, after each bar."""
        return lead(self._log_size(close_to_close(bars), self.horizon), self.horizon)

    def forecast(self, bars: Bars, rows: slice) -> Series:
        weights = np.zeros(_WIDTH)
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
            values = np.hstack([ones, memories[part], np.ones(slots.shape)])
            places = np.hstack([np.tile(np.arange(_TERMS), ones.shape), slots])
            ends = np.arange(len(ones) + 1) * values.shape[1]
            shape = len(ones), _WIDTH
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


def _slots(time: np.ndarray) -> Int64[np.ndarray, "rows 3"]:
    local = pd.DatetimeIndex(time, tz="UTC").tz_convert("America/New_York").tz_localize(None)
    clocks = np.column_stack([time, local, local]) - MONDAY
    return _FIRST_SLOTS + clocks // (DAY.astype("m8[s]") * np.array([1, 1, 7]) // _SLOTS) % _SLOTS


def _shrunk(
    gram: Float64[np.ndarray, "terms terms"],
    moments: Float64[np.ndarray, " terms"],
    squares: float,
    groups: Int64[np.ndarray, " terms"],
) -> Float64[np.ndarray, " terms"]:
    """Ridge regression, with the penalty for each group that the evidence favours (MacKay 1992).

    So a clock that tells nothing adds no noise. The first group is not penalised.
    """
    penalties = np.r_[1e-9 * gram[0, 0], np.full(groups.max(), _FIRST_PENALTY)]
    for _ in range(_ROUNDS):
        inverse = np.linalg.inv(gram + np.diag(penalties[groups]))
        weights = inverse @ moments
        noise = (squares - 2 * weights @ moments + weights @ gram @ weights) / gram[0, 0]
        freedom = np.bincount(groups, 1 - penalties[groups] * inverse.diagonal())
        sizes = np.bincount(groups, weights**2) + 1e-30
        penalties[1:] = (noise * freedom / sizes).clip(*_PENALTIES)[1:]
    return weights
