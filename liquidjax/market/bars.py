"""One instrument's price bars."""

import dataclasses
import difflib
import hashlib
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jaxtyping import Bool, Float64, Int64, Shaped

from liquidjax.errors import DataError
from liquidjax.market.times import SECOND, YEAR, describe_interval, iso, nanoseconds, to_time
from liquidjax.terminal import printable

PRICES = ("open", "high", "low", "close")
COLUMNS = ("time", *PRICES, "volume", "contract")
_LONGEST_PAUSE, _INTERVALS_OF_PAUSE = np.timedelta64(31, "D"), 3
_DTYPES = {"time": "datetime64[ns]", "contract": "int64"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bars:
    """Bars in time order, as NumPy arrays. `bars[a:b]` takes some of them.

    Attributes:
        time: When each bar starts, as `datetime64[ns]` in UTC.
        open, high, low, close, volume: As traded; a futures series is not adjusted.
        contract: An id that changes where the series rolls to another contract.
        interval: A bar's length. An interval without trades has no bar.
        symbol: The instrument's name, if known.
        source: The path that the bars were read from, if any.
        dropped: How many rows reading left out, by reason.
        columns: For a table, which columns were read, as `read_bars` takes them.
        options: The options of `read_bars` that chose and shaped them, but for `start` and `end`.
        roll_gaps: The real move in basis points over the break before a roll, by the bar's time in
            epoch nanoseconds, where the data held both contracts.
        may_end_unfinished: Whether the last bar was built from rows that stop before it ends.
        extra: Further columns by name, for `features.columns` and `target.column`. NaN is a gap.
        also: Other markets, whose features are further inputs. Taking some bars keeps them whole.
        warnings: What reading warned of. A run keeps them, and shows them beside its verdict.
        skips_absences: Whether the move over a pause of more than a month counts as none, as the
            step at a roll does. A universe sets it, since its members leave and come back.
    """

    time: Shaped[np.ndarray, " bars"]
    open: Float64[np.ndarray, " bars"]
    high: Float64[np.ndarray, " bars"]
    low: Float64[np.ndarray, " bars"]
    close: Float64[np.ndarray, " bars"]
    volume: Float64[np.ndarray, " bars"]
    contract: Int64[np.ndarray, " bars"]
    interval: np.timedelta64
    symbol: str | None = None
    source: str | None = None
    dropped: Mapping[str, int] = dataclasses.field(default_factory=dict)
    columns: str | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    roll_gaps: Mapping[int, float] = dataclasses.field(default_factory=dict)
    may_end_unfinished: bool = False
    extra: Mapping[str, Float64[np.ndarray, " bars"]] = dataclasses.field(default_factory=dict)
    also: Sequence["Bars"] = ()
    warnings: Sequence[str] = ()
    skips_absences: bool = False

    def __post_init__(self) -> None:
        for name in COLUMNS:
            column = self._column(name, getattr(self, name), _DTYPES.get(name, "float64"))
            object.__setattr__(self, name, column)
        extra = {str(n): self._column(f"column {n!r}", v, "float64") for n, v in self.extra.items()}
        for name, column in extra.items():
            if np.isinf(column).any():  # A ratio to zero is no more known than a gap is.
                extra[name] = np.where(np.isinf(column), np.nan, column)
        object.__setattr__(self, "extra", extra)
        object.__setattr__(self, "also", as_markets(self.also))
        object.__setattr__(self, "interval", np.timedelta64(self.interval, "ns"))
        if not self.interval > np.timedelta64(0, "ns"):
            raise DataError(f"The interval must be positive; got {self.interval}.")
        faults = find_faults(vars(self))
        faults["a time not after the previous bar's"] = np.r_[
            np.isnat(self.time[:1]), ~(self.time[1:] > self.time[:-1])
        ]
        for fault, rows in faults.items():
            if rows.any():
                raise DataError(f"The bar at {iso(self.time[rows.argmax()])} has {fault}.")

    def _column(self, name: str, values: Any, dtype: str) -> Shaped[np.ndarray, " bars"]:
        try:
            column = np.asarray(values, dtype)
        except (TypeError, ValueError) as error:
            raise DataError(f"The bars' {name} is not usable: {error}.") from error
        if column.shape != (len(self.time),):
            raise DataError(f"{name} has shape {column.shape}, for {len(self.time)} times.")
        return column

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: slice | np.ndarray) -> "Bars":
        if not isinstance(rows, slice) and np.ndim(rows) != 1:
            raise TypeError("Take bars by slice or mask, as in bars[:100]; or use bars.close[i].")
        # Reading the source again, from a start to an end, gives only bars that lie together.
        is_stretch = isinstance(rows, slice) and rows.step in (None, 1)
        columns = {name: getattr(self, name)[rows] for name in COLUMNS}
        has_last = np.array_equal(columns["time"][-1:], self.time[-1:])
        taken = replace_unchecked(
            self,
            source=self.source if is_stretch else None,
            may_end_unfinished=self.may_end_unfinished and has_last,
            extra={name: column[rows] for name, column in self.extra.items()},
            **columns,
        )
        return taken if is_stretch else dataclasses.replace(taken)  # The order may have changed.

    def __repr__(self) -> str:
        what = f"{len(self):,} {describe_interval(self.interval)} bars"
        what += f" of {printable(self.symbol)}" if self.symbol else ""
        return f"{what}, {iso(self.time[0])} to {iso(self.time[-1])}" if len(self) else what

    @property
    def is_roll(self) -> Bool[np.ndarray, " bars"]:
        """True at the first bar of each new contract."""
        return np.diff(self.contract, prepend=self.contract[:1]) != 0


def replace_unchecked(bars: Bars, **fields: Any) -> Bars:
    """`dataclasses.replace`, for fields that are known to be sound. The checks take far longer."""
    changed = object.__new__(Bars)
    vars(changed).update(vars(bars), **fields)
    return changed


def longest_pause(bars: Bars) -> np.timedelta64:
    """A holiday cannot be told from a delisting until later, so a silent member stays this long."""
    return max(_LONGEST_PAUSE, _INTERVALS_OF_PAUSE * bars.interval)


def in_time(bars: Bars, start: Any, end: Any) -> Bars:
    """Any bars from `start` and before `end`. Either may be None."""
    first, stop = (None if t is None else bars.time.searchsorted(to_time(t)) for t in (start, end))
    return bars[first:stop]


def as_markets(others: Any) -> tuple[Bars, ...]:
    """One market's bars, or several markets'."""
    markets = tuple(others) if isinstance(others, list | tuple) else (others,)
    for other in markets:
        if not isinstance(other, Bars):
            raise DataError(f"Another market is bars from read_bars; got {type(other).__name__}.")
    return markets


def own_column(bars: Bars, name: str) -> Float64[np.ndarray, " bars"]:
    names = list(bars.extra)
    return bars.extra[name if name in bars.extra else names[find_name(names, name, "The data")]]


def plain_name(name: str) -> str:
    """Without regard to case, to spaces for underscores, or to a spreadsheet's apostrophe."""
    text = unicodedata.normalize("NFKC", name).strip().removeprefix("'")
    return text.casefold().replace(" ", "_")


def find_name(names: Sequence[str], wanted: str, source: str) -> int:
    """The place of the one column that is named `wanted`, exactly or else by `plain_name`."""
    places = [i for i, name in enumerate(names) if name == wanted]
    places = places or [i for i, name in enumerate(names) if plain_name(name) == plain_name(wanted)]
    if len(places) > 1:
        raise DataError(f"{source} has several columns named {wanted!r}. Rename all but one.")
    if not places:
        near = difflib.get_close_matches(wanted, names, n=1)
        present = ", ".join(map(repr, names[:20])) or "no further named columns of numbers"
        hint = f"Did you mean {near[0]!r}?" if near else f"It has {present}."
        raise DataError(f"{source} has no column {wanted!r}. {hint}")
    return places[0]


def find_faults(columns: Mapping[str, Any]) -> dict[str, Bool[np.ndarray, " rows"]]:
    """The rows that cannot be bars, by reason."""
    opens, highs, lows, closes, volume = (np.asarray(columns[n]) for n in (*PRICES, "volume"))
    prices = (opens, highs, lows, closes)
    # Vendors' rounding and auctions do put some a little outside.
    is_outside = (opens > highs) | (closes > highs) | (opens < lows) | (closes < lows)
    if is_outside.any():
        top, bottom = np.maximum(opens, closes), np.minimum(opens, closes)
        is_outside = (top > 1.05 * highs) | (bottom < lows / 1.05)
    return {
        "a missing or undefined price": ~np.all([np.isfinite(p) for p in prices], axis=0),
        "a price that is not positive": np.any([p <= 0 for p in prices], axis=0),
        "a high below the low": highs < lows,
        "an open or close far outside its range": is_outside,
        "a negative or undefined volume": ~(np.isfinite(volume) & (volume >= 0)),
    }


def find_fault(open: float, high: float, low: float, close: float, volume: float) -> str | None:
    """`find_faults` for one bar, and quick for an ordinary one."""
    if 0 < low <= open <= high < math.inf and low <= close <= high and 0 <= volume < math.inf:
        return None
    columns = dict(zip((*PRICES, "volume"), (open, high, low, close, volume), strict=True))
    return next((fault for fault, has_it in find_faults(columns).items() if has_it), None)


def elapsed(bars: Bars) -> Float64[np.ndarray, " bars"]:
    """Intervals since the previous bar: the cell's `dt`. Differences are taken as integers."""
    times, steps = bars.time.view(np.int64), np.empty(len(bars))
    steps[:1], steps[1:] = 1, (times[1:] - times[:-1]) / nanoseconds(bars.interval)
    return steps


def count_closed(other: Bars, bars: Bars) -> Int64[np.ndarray, " bars"]:
    """How many of the other market's bars have closed by the close of each of `bars`."""
    return other.time.searchsorted(bars.time + (bars.interval - other.interval), "right")


def closed(other: Bars, bars: Bars) -> Bars:
    """The other market's bars that have closed by the close of the last of `bars`."""
    return other[: count_closed(other, bars[-1:]).max(initial=0)]


class Timed(Protocol):
    """One instrument's bars, or a universe's calendar."""

    @property
    def time(self) -> Shaped[np.ndarray, " times"]: ...

    @property
    def interval(self) -> np.timedelta64: ...


def bars_per_year(bars: Timed) -> float:
    """As the data really has them, nights and weekends being part of the year."""
    return float(len(bars.time) * (YEAR / (bars.time[-1] - bars.time[0] + bars.interval)))


def fingerprint(bars: Bars, columns: Iterable[str] = ()) -> str:
    """A hash of the bars' interval, times, prices, volumes and rolls. Stored runs depend on it.

    It takes in the own `columns`, and each other market as far as it has closed.
    """
    digest = hashlib.sha256(bars.interval.astype("<i8").tobytes())
    for column in (bars.time.astype("<i8"), bars.is_roll):
        digest.update(column.tobytes())
    for name in (*PRICES, "volume"):
        digest.update(getattr(bars, name).astype("<f8").tobytes())
    for name in columns:
        values = own_column(bars, name)
        digest.update(np.where(np.isnan(values), np.inf, values).astype("<f8").tobytes())
    for other in bars.also:
        digest.update(fingerprint(dataclasses.replace(closed(other, bars), also=())).encode())
    return digest.hexdigest()


def reading_warnings(bars: Bars) -> list[str]:
    """Those of the bars, and then those of each other market, which say whose they are."""
    theirs = (
        f"In the other market {other.symbol or other.source or 'without a name'}: {text}"
        for other in bars.also
        for text in other.warnings
    )
    return [*bars.warnings, *theirs]


def describe(bars: Bars) -> dict[str, Any]:
    """What was read, ready for JSON."""
    seconds = float(bars.interval / SECOND)
    return {
        "symbol": bars.symbol,
        "bars": len(bars),
        "first_time": iso(bars.time[0]),
        "last_time": iso(bars.time[-1]),
        "last_close": float(bars.close[-1]),
        "interval_seconds": int(seconds) if seconds.is_integer() else seconds,
        "rolls": int(bars.is_roll.sum()),
        **({"columns": bars.columns} if bars.columns else {}),
        "dropped": dict(bars.dropped),
    }
