"""A universe: several instruments' bars, and the calendar of all their times."""

import collections
import contextvars
import dataclasses
import difflib
import functools
import hashlib
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Shaped

from liquidjax.errors import DataError, keeping_warnings, warn
from liquidjax.market import bars as one
from liquidjax.market.bars import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.times import describe_interval, iso
from liquidjax.market.universe.layout import Layout, joined
from liquidjax.market.universe.market_wide import Means
from liquidjax.terminal import printable

Result = TypeVar("Result")
_MOST_NAMED = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Universe:
    """Several instruments' bars, of one interval. `universe["AAPL"]` gives one instrument's.

    They may begin and end at different times, and keep unlike calendars. `read_universe` makes
    one, and so does `Universe([bars, other_bars])`.

    Attributes:
        members: Each instrument's bars, in the order of their symbols.
        source, options, dropped, warnings: As for `Bars`, but of the whole reading.
        too_short: The bars of those that reading left out. A stream goes on warming them up.
        is_lone: Whether it stands for plain `Bars`, whose results have no column of symbols.
        whole: The universe that it was cut from, if that still gives its market-wide inputs.
        skips_absences: As for `Bars`. It is given to each member.
    """

    members: Sequence[Bars]
    source: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dropped: Mapping[str, int] = dataclasses.field(default_factory=dict)
    warnings: Sequence[str] = ()
    too_short: Sequence[Bars] = ()
    is_lone: bool = False
    whole: "Universe | None" = None
    skips_absences: bool = True

    def __post_init__(self) -> None:
        members = tuple(self.members) if isinstance(self.members, Iterable) else ()
        if not members or not all(isinstance(bars, Bars) for bars in members):
            raise DataError("A universe is a list of one or more instruments' bars.")
        if not self.is_lone:
            _check_members(members)
            mark = functools.partial(one.replace_unchecked, skips_absences=self.skips_absences)
            members = tuple(map(mark, members))
            object.__setattr__(self, "too_short", tuple(map(mark, self.too_short)))
        object.__setattr__(self, "members", tuple(sorted(members, key=lambda b: b.symbol or "")))

    @classmethod
    def of(cls, data: "Bars | Universe") -> "Universe":
        """What a user gave, as a universe."""
        if isinstance(data, Universe):
            return data
        if not isinstance(data, Bars):
            raise DataError(
                f"Expected bars from market.read_bars or read_universe; got {type(data).__name__}."
            )
        return cls([data], data.source, data.options, data.dropped, data.warnings, is_lone=True)

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Bars]:
        return iter(self.members)

    def __contains__(self, symbol: object) -> bool:
        return symbol in self.symbols

    def __getitem__(self, symbol: str) -> Bars:
        for name in (symbol, f"{symbol}.FUT"):
            if name in self:
                return self.members[self.symbols.index(name)]
        raise unknown_symbol(str(symbol), self.symbols)

    def __repr__(self) -> str:
        if len(self) == 1:
            return repr(self.members[0])
        what = f"{sum(map(len, self)):,} {describe_interval(self.interval)} bars"
        return f"{what} of {len(self):,} instruments, {iso(self.time[0])} to {iso(self.time[-1])}"

    @functools.cached_property
    def symbols(self) -> list[str]:
        """The members' names, in order."""
        return [bars.symbol or "" for bars in self]

    @functools.cached_property
    def time(self) -> Shaped[np.ndarray, " times"]:
        """The calendar: each time at which any member has a bar, in order."""
        times = [bars.time for bars in self]
        return np.unique(np.concatenate(times)) if times[1:] else times[0]

    @functools.cached_property
    def times_per_year(self) -> float:
        """Bars of several members that overlap count as of one time."""
        members = np.arange(len(self)).repeat(list(map(len, self)))
        times = Layout.of(members, joined([bars.time for bars in self])).times
        return one.bars_per_year(self) * (len(times) / len(self.time))

    @property
    def interval(self) -> np.timedelta64:
        """A bar's length."""
        return self.members[0].interval

    @property
    def symbol(self) -> str | None:
        """That of its only member, if it has just one."""
        return self.members[0].symbol if len(self) == 1 else None

    @property
    def also(self) -> Sequence[Bars]:
        """The other markets, which all its members share."""
        return self.members[0].also

    @property
    def longest(self) -> Bars:
        return max(self, key=len)

    @property
    def market(self) -> "Universe":
        """The instruments of which its market-wide inputs are made."""
        return self.whole or self

    @functools.cached_property
    def means(self) -> Means:
        return self.whole.means if self.whole else Means.of(self, self.time)

    def between(self, start: Any = None, end: Any = None) -> "Universe":
        """Takes a stretch of time.

        Args:
            start: Keep bars from this time on. Without a zone it is UTC.
            end: Keep only those before this time.

        Returns:
            The members that have bars then.
        """

        def cut(members: Iterable[Bars]) -> list[Bars]:
            return list(filter(len, (one.in_time(bars, start, end) for bars in members)))

        if not (members := cut(self)):
            raise DataError(f"No bar lies between the start and the end. There are {self}.")
        whole = self.whole and self.whole.between(start, end)
        return dataclasses.replace(
            self, members=members, too_short=cut(self.too_short), whole=whole
        )

    def only(self, symbol: str) -> "Universe":
        """Takes one instrument, whose market-wide inputs still come from all.

        Args:
            symbol: Its name.

        Returns:
            A universe of that one.
        """
        found = self._with([self[symbol]])
        return dataclasses.replace(found, options={**self.options, "symbol": found.symbol})

    def until(self, stop: int) -> "Universe":
        """Its first `stop` times."""
        return self.changed(lambda bars: bars[: self.row_of(bars, stop)])

    def recent(self, start: int, count: int) -> "Universe":
        """Its times from `start` on, after at most `count` earlier bars of each member."""
        return self.changed(lambda bars: bars[max(0, self.row_of(bars, start) - count) :])

    def changed(self, change: Callable[[Bars], Bars]) -> "Universe":
        """With each member changed, and without any that this leaves empty."""
        members = list(map(change, self))
        return self._with(list(filter(len, members)) or members[:1])

    def row_of(self, bars: Bars, place: int) -> int:
        """How many of a member's bars are before that place in the calendar."""
        if place >= len(self.time):
            return len(bars)
        return int(bars.time.searchsorted(self.time[place]))

    def each(self, function: Callable[[Bars], Result]) -> list[Result]:
        """`function` of each member. Its errors and warnings say whose they are."""
        if self.is_lone:
            return [function(self.members[0])]
        found = by_symbol(self.symbols, lambda symbol: function(self[symbol]))
        return list(found.values())

    def _with(self, members: Sequence[Bars]) -> "Universe":
        return dataclasses.replace(self, members=members, too_short=(), whole=self.market)


def by_symbol(symbols: Iterable[str], function: Callable[[str], Result]) -> dict[str, Result]:
    """`function` of each symbol. Warnings that differ only in their figures are given once."""
    found, alike = {}, collections.defaultdict[str, dict[str, str]](dict)

    def quietly(symbol: str) -> list[str]:
        with warnings.catch_warnings(action="ignore"), keeping_warnings() as heard:
            found[symbol] = function(symbol)
        return heard

    for symbol in symbols:
        try:  # In a context of its own, no caller keeps its warnings.
            heard = contextvars.Context().run(quietly, symbol)
        except DataError as error:
            raise DataError(f"{printable(symbol)}: {error}") from error
        for text in heard:
            alike[re.sub(r"\d[\d,.:TZ-]*", "", text)].setdefault(symbol, text)
    for texts in alike.values():
        first, *others = texts
        warn(f"{first}: {texts[first]}" + (f" Likewise {listing(others)}." if others else ""))
    return found


def listing(symbols: Sequence[str], most: int = _MOST_NAMED) -> str:
    more = f" and {len(symbols) - most:,} more" if len(symbols) > most else ""
    return ", ".join(map(printable, symbols[:most])) + more


def unknown_symbol(symbol: str, known: Sequence[str]) -> DataError:
    near = difflib.get_close_matches(symbol.upper(), known, n=1)
    hint = f"Did you mean {near[0]!r}?" if near else f"It has {listing(known)}."
    return DataError(f"There is no symbol {symbol!r} in the data. {hint}")


def fingerprint(universe: Universe, columns: Sequence[str] = ()) -> str:
    """A hash of the members that have warmed up. The others have had no say in anything yet."""
    warm = [bars for bars in universe if universe.is_lone or len(bars) > WARM_UP]
    return fingerprint_of(warm, columns, universe.is_lone)


def fingerprint_of(members: Sequence[Bars], columns: Sequence[str], is_lone: bool) -> str:
    """Stored runs depend on it."""
    if is_lone:
        return one.fingerprint(members[0], columns)
    hashes = [f"{bars.symbol} {one.fingerprint(bars, columns)}" for bars in members]
    return hashlib.sha256("\n".join(hashes).encode(errors="backslashreplace")).hexdigest()


def reading_warnings(universe: Universe) -> list[str]:
    """Its own, and then those of each other market."""
    first = one.replace_unchecked(universe.members[0], warnings=universe.warnings)
    return one.reading_warnings(first)


def describe(universe: Universe) -> dict[str, Any]:
    """What was read, ready for JSON."""
    found = one.describe(universe.members[0])
    if universe.is_lone:
        return found
    del found["last_close"]
    return found | {
        "symbol": universe.symbol,
        "bars": sum(map(len, universe)),
        "first_time": iso(universe.time[0]),
        "last_time": iso(universe.time[-1]),
        "rolls": sum(int(bars.is_roll.sum()) for bars in universe),
        "dropped": dict(universe.dropped),
        "symbols": universe.symbols,
    }


def _check_members(members: Sequence[Bars]) -> None:
    symbols = collections.Counter(bars.symbol or "" for bars in members)
    if "" in symbols:
        raise DataError(
            "Each member of a universe needs a symbol. Give it one with"
            " dataclasses.replace(bars, symbol=NAME)."
        )
    if repeated := [symbol for symbol, count in symbols.items() if count > 1]:
        raise DataError(f"A universe has each symbol once, and this repeats {listing(repeated)}.")
    if empty := [bars.symbol or "" for bars in members if not len(bars)]:
        raise DataError(f"Each member of a universe needs bars, and {listing(empty)} has none.")
    by_interval = collections.defaultdict(list)
    for bars in members:
        by_interval[describe_interval(bars.interval)].append(bars.symbol or "")
    if len(by_interval) > 1:
        kinds = "; ".join(f"{kind} bars of {listing(own)}" for kind, own in by_interval.items())
        raise DataError(
            f"A universe's bars must be of one length, and there are {kinds}. Make them alike with"
            " --interval, or leave some out."
        )
    if len({tuple(other.symbol for other in bars.also) for bars in members}) > 1:
        raise DataError("The members of a universe must all have the same other markets in `also`.")
