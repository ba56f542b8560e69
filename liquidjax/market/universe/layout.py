"""Whose each row of a table is and when, with the sums across instruments and along each."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float64, Int64, Shaped

from liquidjax.market import returns
from liquidjax.market.returns import Series

ByTime = Float64[np.ndarray, " times"]


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The instrument and the time of each row.

    What works along each instrument needs the rows end to end, an instrument at a time.

    Bars that overlap, as a day's do in Paris and New York, share the market's move. So they count
    as of one time, which lasts until some instrument has its next bar.

    Attributes:
        member: A number for each row's instrument.
        moment: Each row's place in `times`.
        times: The start of each, in order.
        time: Each row's own.
    """

    member: Int64[np.ndarray, " rows"]
    moment: Int64[np.ndarray, " rows"]
    times: Shaped[np.ndarray, " times"]
    time: Shaped[np.ndarray, " rows"]

    @classmethod
    def of(cls, member: Int64[np.ndarray, " rows"], time: Shaped[np.ndarray, " rows"]) -> "Layout":
        if (member == member[:1]).all() and (time[1:] > time[:-1]).all():  # It needs no sorting.
            return cls(member, np.arange(len(time)), time, time)
        times, moment = np.unique(time, return_inverse=True)
        is_start = _starts(member, moment, times)
        return cls(member, (np.cumsum(is_start) - 1)[moment], times[is_start], time)

    @functools.cached_property
    def exact(self) -> "Layout":
        """With only the same start counting as one time. A decision may know no later bar."""
        if (self.times[self.moment] == self.time).all():
            return self
        times, moment = np.unique(self.time, return_inverse=True)
        return Layout(self.member, moment, times, self.time)

    @classmethod
    def of_series(cls, count: int) -> "Layout":
        """One instrument's rows."""
        return cls.of(np.zeros(count, np.int64), np.arange(count))

    @classmethod
    def of_table(cls, table: pd.DataFrame) -> "Layout":
        """From its columns `time` and `symbol`."""
        if "symbol" not in table:
            return cls.of_series(len(table))
        return cls.of(pd.factorize(table["symbol"])[0], times_of(table))

    def __getitem__(self, is_kept: Bool[np.ndarray, " rows"]) -> "Layout":
        if is_kept.all():
            return self
        return Layout.of(self.member[is_kept], self.time[is_kept])

    def total(self, values: Series) -> ByTime:
        """Over the instruments, at each time."""
        return np.bincount(self.moment, values, len(self.times))

    def mean(self, values: Series) -> ByTime:
        """Over the instruments, at each time. They move together, so a test takes these."""
        return self.total(values) / self.counts

    def across(self, values: Series) -> Series:
        """Less the mean of the instruments at that time."""
        return values - self.mean(values)[self.moment]

    def ranks(self, values: Series) -> Series:
        """Among the rows of the same time, and centred on zero. NaN has none."""
        by_time = pd.Series(values).groupby(self.moment)
        return (by_time.rank() - (by_time.transform("count") + 1) / 2).to_numpy()

    @functools.cached_property
    def counts(self) -> Int64[np.ndarray, " times"]:
        return np.bincount(self.moment, minlength=len(self.times))

    @functools.cached_property
    def is_first(self) -> Bool[np.ndarray, " rows"]:
        """Of its instrument's rows."""
        return np.diff(self.member, prepend=-1) != 0

    def along(self, function: Callable[[Series], Series], values: Series) -> Series:
        """`function` of each instrument's values."""
        parts = np.split(values, np.flatnonzero(self.is_first)[1:])
        return joined(list(map(function, parts)))

    def previous(self, values: Series) -> Series:
        """The instrument's value a row earlier, or zero at its first."""
        return np.where(self.is_first, 0.0, returns.lag(values, 1))

    def rolling_mean(self, values: Series, window: int) -> Series:
        """`returns.mean` along each instrument. Zeros keep them apart, so one pass does all."""
        if window == 1 or not len(values):
            return values
        places = np.arange(len(values)) + (window - 1) * (np.cumsum(self.is_first) - 1)
        apart = np.zeros(places[-1] + 1)
        apart[places] = values
        return returns.mean(apart, window)[places]

    def reach(self, horizon: int) -> int:
        """How many `times` an outcome usually spans. It is more where the calendars interleave."""
        lives = pd.Series(self.moment).groupby(self.member).agg(["min", "max"])
        spanned = (lives["max"] - lives["min"] + 1).sum()
        return round(horizon * spanned / len(self.moment)) if len(self.moment) else horizon


def _starts(
    member: Int64[np.ndarray, " rows"],
    moment: Int64[np.ndarray, " rows"],
    times: Shaped[np.ndarray, " times"],
) -> Bool[np.ndarray, " times"]:
    """Cuts the times so that no part has an instrument twice, each time at the longest pause."""
    latest, pauses = np.full(len(times), -1), np.diff(times)
    np.maximum.at(latest, moment, pd.Series(moment).groupby(member).shift(fill_value=-1).to_numpy())
    is_start, start = np.arange(len(times)) == 0, 0
    for now, before in enumerate(latest.tolist()):
        if before >= start:
            start = now - int(pauses[before:now][::-1].argmax()) if now - before > 1 else now
            is_start[start] = True
    return is_start


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """End to end. One part is not copied, since it may be large."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0)])


def times_of(table: pd.DataFrame) -> Shaped[np.ndarray, " rows"]:
    return table["time"].dt.tz_localize(None).to_numpy("datetime64[ns]")
