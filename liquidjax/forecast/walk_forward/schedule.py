"""When a walk's periods begin, and which bars were known by then."""

import dataclasses
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from liquidjax.errors import ConfigError, DataError, check_choice
from liquidjax.forecast.settings import Settings
from liquidjax.market import Bars, Universe
from liquidjax.market.bars import Timed, find_name
from liquidjax.market.times import describe_interval, iso, to_interval, to_time

UPDATES = ("none", "adapt", "refit", "tune")
_MONTHS = {"mo": 1, "y": 12}


class Period(NamedTuple):
    """A span between two updates. Only one that has bars is counted."""

    number: int
    start: np.datetime64
    rows: slice


class Schedule(NamedTuple):
    """When a walk updates its model and how, as `walk.json` has it."""

    first: str
    every: str
    update: str

    @classmethod
    def parse(cls, first: Any, every: str, update: str) -> "Schedule":
        check_choice("update", update, UPDATES)
        _step(every)
        try:
            return cls(iso(to_time(first)), every, update)
        except DataError as error:
            raise ConfigError(f"first: {error}") from error

    def changes(self, earlier: "Schedule") -> list[str]:
        is_same = {
            "first": self.first == earlier.first,
            "every": repr(_step(self.every)) == repr(_step(earlier.every)),
            "update": self.update == earlier.update,
        }
        names = (name for name in is_same if not is_same[name])
        return [f"{name} was {getattr(earlier, name)}, not {getattr(self, name)}" for name in names]

    def periods(self, bars: Timed, horizon: int) -> list[Period]:
        """A bar belongs to the period in which it starts. The last period may be unfinished."""
        first = int(bars.time.searchsorted(to_time(self.first)))
        if first == 0 or len(bars.time) - first <= horizon + 1:
            side = "no bar before it to tune on" if first == 0 else "no bar from then on to score"
            raise DataError(f"first is {self.first}, which leaves {side}. There are {bars}.")
        starts = self._starts(bars)
        edges = [*bars.time.searchsorted(starts).tolist(), len(bars.time)]
        kept = np.flatnonzero(np.diff(edges))
        return [Period(n, starts[i], slice(edges[i], edges[i + 1])) for n, i in enumerate(kept)]

    def _starts(self, bars: Timed) -> Shaped[np.ndarray, " periods"]:
        first, last, step = to_time(self.first), bars.time[-1], _step(self.every)
        if isinstance(step, int):
            months = (last.astype("M8[M]") - first.astype("M8[M]")).astype(int)
            offsets = (pd.DateOffset(months=n) for n in range(0, months + 1, step))
            return np.array([to_time(pd.Timestamp(first) + offset) for offset in offsets])
        if step < bars.interval:
            raise ConfigError(
                f"every is {self.every}, less than one of these"
                f" {describe_interval(bars.interval)} bars. Make it longer."
            )
        return first + step * np.arange((last - first) // step + 1)


def known_before(universe: Universe, period: Period, settings: Settings) -> Universe:
    """All that may shape a period's model.

    An own target looks ahead, so its last values were not yet known, whatever the file has now.
    """
    known, column = universe.until(period.rows.start), settings.target.column
    if column is None:
        return known

    def without_the_last(bars: Bars) -> Bars:
        name = list(bars.extra)[find_name(list(bars.extra), column, "The data")]
        values = bars.extra[name].copy()
        values[-settings.target.horizon :] = np.nan
        return dataclasses.replace(bars, extra={**bars.extra, name: values})

    return known.changed(without_the_last)


def _step(every: str) -> int | np.timedelta64:
    """A number of calendar months, or a fixed length."""
    match = re.fullmatch(r"([1-9]\d{0,3}) ?(s|m|min|h|d|w|mo|y)", str(every).lower())
    if match is None:
        raise ConfigError(f"every must be a length, as in 12h, 90d, 2w, 3mo or 1y; got {every!r}.")
    count, unit = int(match[1]), match[2]
    if unit == "m":
        raise ConfigError(f"every is {every}. Write {count}mo for months, or {count}min.")
    return count * _MONTHS[unit] if unit in _MONTHS else to_interval(match[0])
