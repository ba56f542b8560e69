"""The rows of a universe's members in one stretch of its calendar."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int64, Shaped

from liquidjax.market.bars import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series
from liquidjax.market.times import iso
from liquidjax.market.universe.absences import unless_left
from liquidjax.market.universe.layout import Layout, joined, times_of
from liquidjax.market.universe.members import Universe


class Part(NamedTuple):
    """One member's share of a panel."""

    member: int
    rows: slice

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


@dataclasses.dataclass(frozen=True, eq=False)
class Panel:
    """Some consecutive rows of each member that has any. Iterating gives its bars and those rows.

    An array with a value for each of its rows has them end to end, a member at a time.

    Attributes:
        warm_up: A member's first bars, at which it is not yet forecast or traded.
    """

    universe: Universe
    parts: tuple[Part, ...]
    warm_up: int

    @classmethod
    def of(cls, data: Bars | Universe, span: slice, warm_up: int = 0) -> "Panel":
        """The rows at a `span` of the calendar."""
        universe = Universe.of(data)
        ends = span.indices(len(universe.time))[:2]
        parts = []
        for member, bars in enumerate(universe):
            start, stop = (universe.row_of(bars, end) for end in ends)
            parts.append(Part(member, slice(max(start, warm_up), stop)))
        return cls(universe, tuple(part for part in parts if part.size > 0), warm_up)

    @classmethod
    def warm(cls, data: Bars | Universe, span: slice) -> "Panel":
        """Those at which a model can forecast."""
        return cls.of(data, span, WARM_UP)

    @classmethod
    def purged(cls, data: Bars | Universe, span: slice, horizon: int, fewest: int = 1) -> "Panel":
        """Those to learn from, of the members that have the `fewest`.

        A member that lacks some of the calendar's times looks further ahead than `horizon` of
        them. So it stops earlier, and no outcome reaches into the span that follows.
        """
        panel = cls.warm(data, span)
        universe, parts = panel.universe, []
        for member, rows in panel.parts:
            known = universe.row_of(universe.members[member], span.stop + horizon)
            parts.append(Part(member, slice(rows.start, min(rows.stop, known - horizon))))
        return dataclasses.replace(panel, parts=tuple(p for p in parts if p.size >= fewest))

    def with_lead_in(self, horizon: int) -> "Panel":
        """After the bars just before, whose requests each member's first positions take in."""
        parts = (
            Part(member, slice(max(self.warm_up, rows.start - horizon + 1), rows.stop))
            for member, rows in self.parts
        )
        return dataclasses.replace(self, parts=tuple(parts))

    def with_history(self) -> "Panel":
        """After all of each member's earlier bars."""
        parts = (Part(member, slice(0, rows.stop)) for member, rows in self.parts)
        return dataclasses.replace(self, parts=tuple(parts))

    def is_in(self, panel: "Panel") -> Bool[np.ndarray, " rows"]:
        """Which of its rows are those of the `panel` that it leads into."""
        pairs = zip(self.parts, panel.parts, strict=True)
        return joined([np.arange(long.size) >= long.size - own.size for long, own in pairs])

    def __iter__(self) -> Iterator[tuple[Bars, slice]]:
        return ((self.universe.members[member], rows) for member, rows in self.parts)

    def __len__(self) -> int:
        return sum(part.size for part in self.parts)

    def __str__(self) -> str:
        return " to ".join(iso(self.layout.exact.times[[0, -1]]))

    def gather(self, function: Callable[[Bars], np.ndarray]) -> np.ndarray:
        """Its rows of a `function` that gives a value at each of a member's bars."""
        return joined([function(bars)[rows] for bars, rows in self])

    def outcomes(self, function: Callable[[Bars], Series], horizon: int) -> Series:
        """The same, for what followed over `horizon` bars. It is NaN where a member had left."""
        return self.gather(lambda bars: unless_left(self.universe, bars, function(bars), horizon))

    def each(self, function: Callable[[Bars, slice], np.ndarray]) -> np.ndarray:
        """The same, for a `function` that gives values only at the rows."""
        return joined([function(bars, rows) for bars, rows in self])

    def each_named(
        self, function: Callable[[Bars, slice], Mapping[str, np.ndarray]]
    ) -> dict[str, np.ndarray]:
        """The same, for a `function` that gives several columns."""
        found = [function(bars, rows) for bars, rows in self]
        return {name: joined([own[name] for own in found]) for name in (found or [{}])[0]}

    @functools.cached_property
    def places(self) -> list[slice]:
        """Where its parts lie among all the members' bars, laid end to end."""
        firsts = np.cumsum([0, *map(len, self.universe)]).tolist()
        return [slice(firsts[m] + rows.start, firsts[m] + rows.stop) for m, rows in self.parts]

    def take(self, everything: np.ndarray) -> np.ndarray:
        """Its rows of an array that has all the members' bars, end to end."""
        return joined([everything[rows] for rows in self.places])

    @functools.cached_property
    def time(self) -> Shaped[np.ndarray, " rows"]:
        return self.gather(lambda bars: bars.time).astype("datetime64[ns]", copy=False)

    @functools.cached_property
    def layout(self) -> Layout:
        members = np.array([part.member for part in self.parts], np.int64)
        return Layout.of(members.repeat([part.size for part in self.parts]), self.time)

    def table(self, **columns: Any) -> pd.DataFrame:
        """In the order of time, and after the columns `time` and, in a universe, `symbol`."""
        named = {"time": pd.DatetimeIndex(self.time, tz="UTC")}
        if not self.universe.is_lone:
            named["symbol"] = pd.Series(self.universe.symbols).array.take(self.layout.member)
        table = pd.DataFrame(named | columns)
        return table.sort_values("time", kind="stable", ignore_index=True)

    def locate(self, table: pd.DataFrame) -> Int64[np.ndarray, " rows"]:
        """For each of its rows, that row's place in such a table, or -1."""
        calendar, members = self.universe.time, 0
        if "symbol" in table:
            members = pd.Index(self.universe.symbols).get_indexer(table["symbol"])
        theirs = members * len(calendar) + calendar.searchsorted(times_of(table))
        ours = self.layout.member * len(calendar) + calendar.searchsorted(self.time)
        return pd.Index(theirs).get_indexer(ours)
