"""A column of times, in any usual form, as nanoseconds in UTC.

Text is split into a date and a time of day. Each has few distinct values however long the column
is, so each distinct value is parsed once, in Python.
"""

import contextlib
import dataclasses
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Shaped

from liquidjax.errors import DataError, warn
from liquidjax.market.readers import dates
from liquidjax.market.readers.numbers import is_text
from liquidjax.market.readers.options import Options, is_zone
from liquidjax.market.times import DAY, SECOND, iso

Times = Shaped[np.ndarray, " rows"]

_NAT = np.datetime64("NaT", "ns")
_STAMP = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?(?P<date>{dates.PATTERN})(?P<clock>.*)$"
)
_CLOCK = re.compile(
    r"[.,;T_\s-]*(?:(?P<hours>\d{1,2})(?:(?P<mark>[:.h-]?)(?P<minutes>\d\d)"
    r"(?:(?P=mark)(?P<seconds>\d\d)(?:[.,:](?P<fraction>\d+))?)?)?"
    r"(?:[-\s]?(?P<half>[AP])\.?M\.?)?)?\s*"
    r"(?:(?:(?P<utc>Z|UTC|GMT)?\s*(?:(?P<sign>[-+−])(?P<east>\d\d?):?(?P<extra>\d\d)?)?)"
    r"|(?P<zone>[A-Z][\w/+-]+))(?:\s*\(.*\))?",
    re.IGNORECASE,
)


def parse_times(source: str, column: pa.Array, clock: pa.Array | None, options: Options) -> Times:
    """`clock` is a separate column of times of day. A cell without a digit is NaT."""
    if clock is not None:
        column = _join(column, clock)
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _from_arrow(source, column, options)
    if not is_text(column):
        return _from_numbers(source, column, options)
    for kind in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            pc.cast(column[:100], kind)  # Failing on a whole column is slow.
            typed = pc.cast(column, kind)
            break
    else:
        return _from_text(source, column, options)
    return parse_times(source, typed, None, options)


def with_stated_zone(source: str, label: str, options: Options) -> Options:
    """Heeds a zone in the time column's name, such as "Gmt time" or "Time (Europe/Berlin)"."""
    if re.search(r"(?i)(?<![a-z])(gmt|utc)(?![a-z]|\s*[-+]\s*\d)", label):
        return dataclasses.replace(options, timezone=None)
    stated = re.search(r"[A-Z]\w+/\w+|\(([A-Z]{1,3}T)\)|(?:GMT|UTC)\s*[-+]\s*\d+", label)
    if stated is None or options.timezone is not None:
        return options
    if "/" in stated[0]:
        return dataclasses.replace(options, timezone=stated[0]) if is_zone(stated[0]) else options
    raise _unclear_zone(source, stated[1] or stated[0])


def _unclear_zone(source: str, zone: str) -> DataError:
    return DataError(
        f"{source} gives its zone as {zone!r}. Name it with --timezone, as in America/New_York."
    )


def _from_arrow(source: str, column: pa.Array, options: Options) -> Times:
    zone = getattr(column.type, "tz", None)
    try:
        times = pc.cast(column, pa.timestamp("ns", zone)).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid as error:
        raise DataError(f"{source} has a time that is out of range: {error}.") from error
    return times if zone else _localize(source, times, options.timezone)


def _from_numbers(source: str, column: pa.Array, options: Options) -> Times:
    """An epoch in any unit, digits such as 20240131, or a spreadsheet's count of days."""
    size = pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    known = np.isfinite(size)
    size, times = size[known], np.full(len(size), _NAT)
    if not len(size):
        return times
    is_date = [
        (size >= 1e6) & (size < 32e6),
        *((size // 10**n >= 19) & (size // 10**n <= 20) for n in (10, 12)),
    ]
    if any(map(np.all, is_date)):
        digits = pc.cast(pc.cast(column, pa.int64(), safe=False), pa.string())
        return _from_text(source, pc.utf8_lpad(digits, 8, "0"), options, numeric=False)
    if np.all((size > 10_000) & (size < 80_000)):
        times[known] = (
            np.datetime64("1899-12-30", "ns")
            + np.rint(size * (DAY / SECOND)).astype(np.int64) * SECOND
        )
        return _localize(source, times, options.timezone)

    # From 1973 to 2255, the four units do not overlap.
    unit = 1000 ** np.searchsorted([-1e17, -1e14, -1e11], -size)
    if (odd := (size < 1e8) | (size * unit > 9e18)).any():
        raise DataError(
            f"{source}: {size[odd][0]:g} is not a time. Name the time column with --columns."
        )
    whole = pc.cast(column.filter(known), pa.int64(), safe=False).to_numpy()
    fraction = np.round((size - whole) * unit, -3) if pa.types.is_floating(column.type) else 0
    times[known] = (whole * unit + np.asarray(fraction, np.int64)).view("datetime64[ns]")
    return times


def _from_text(source: str, column: pa.Array, options: Options, numeric: bool = True) -> Times:
    column = pc.utf8_trim(pc.replace_substring_regex(column, r"\p{Z}", " "), " \t'\"=")
    known = pc.fill_null(pc.match_substring_regex(column, r"\d"), False)
    times, column = np.full(len(column), _NAT), column.filter(known)
    known = known.to_numpy(zero_copy_only=False)
    if not len(column):
        return times
    if numeric and pc.all(pc.match_substring_regex(column, r"^\d+([.,]\d+)?$")).as_py():
        is_whole = pc.all(pc.match_substring_regex(column, r"^\d{1,18}$|^[1-8]\d{18}$")).as_py()
        numbers = pc.cast(
            pc.replace_substring(column, ",", "."), "int64" if is_whole else "float64"
        )
        times[known] = _from_numbers(source, numbers, options)
        return times

    parts = pc.extract_regex(column, _STAMP)
    if parts.null_count:
        raise _unreadable(source, column.filter(parts.is_null())[0].as_py())
    date, clock = (parts.field(name).dictionary_encode() for name in ("date", "clock"))
    days = dates.parse_dates(source, date.dictionary.to_pylist(), options.date_order)
    clocks = [_read_clock(source, text, options) for text in clock.dictionary.to_pylist()]
    has_offsets = any(
        re.search(r":\d\d.*[-+]0?[1-9]", text) for text in clock.dictionary.to_pylist()
    )
    which = clock.indices.to_numpy()
    offsets = np.array([offset for offset, _ in clocks], "timedelta64[ns]")
    local = days[date.indices.to_numpy()] + offsets[which]
    if options.timezone is None and len({zone is None for _, zone in clocks}) > 1 and has_offsets:
        raise DataError(f"{source} gives a UTC offset for only some times. Add --timezone.")
    for zone in {zone for _, zone in clocks}:
        rows = np.array([theirs == zone for _, theirs in clocks])[which]
        local[rows] = _localize(source, local[rows], zone)
    times[known] = local
    return times


def _read_clock(source: str, text: str, options: Options) -> tuple[int, str | None]:
    """Nanoseconds after midnight, and the zone in which they are counted."""
    if (match := _CLOCK.fullmatch(text)) is None:
        raise _unreadable(source, text.strip())
    hours, minutes, seconds, east, extra = (
        int(match[name] or 0) for name in ("hours", "minutes", "seconds", "east", "extra")
    )
    if hours > (12 if match["half"] else 24) or max(minutes, seconds) > 59 or east > 14:
        raise _unreadable(source, text.strip())
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"].upper() == "P")
    minutes -= (60 * east + extra) * (1 if match["sign"] == "+" else -1)
    fraction = int((match["fraction"] or "").ljust(9, "0")[:9])
    nanoseconds = (3600 * hours + 60 * minutes + seconds) * 10**9 + fraction

    if match["utc"] or match["sign"]:
        return nanoseconds, "UTC"
    if match["zone"] and "/" in match["zone"] and is_zone(match["zone"]):
        return nanoseconds, match["zone"]
    if match["zone"] and options.timezone is None:
        raise _unclear_zone(source, match["zone"])
    return nanoseconds, options.timezone


def _localize(source: str, times: Times, zone: str | None) -> Times:
    """The hour that repeats when clocks go back is told apart by the order of the rows."""
    if zone in (None, "UTC") or not len(times):
        return times
    order = slice(None, None, -1 if times[0] > times[-1] else 1)
    local = pd.DatetimeIndex(times[order])
    try:
        return local.tz_localize(zone, ambiguous="infer").tz_convert(None).to_numpy()[order]
    except Exception as error:  # Its kind depends on the version of pandas.
        placed = local.tz_localize(zone, ambiguous=np.ones(len(local), bool), nonexistent="NaT")
        if (skipped := placed.isna() & local.notna()).any():
            raise DataError(
                f"{source}: {iso(local.to_numpy()[skipped][0])[:-1]} was skipped by a"
                f" clock change in {zone}. Check --timezone; Etc/GMT+5 is a fixed UTC−5."
            ) from error
    warn(
        f"{source} has times in the hour that {zone} repeats. They could be either, so are dropped."
    )
    return local.tz_localize(zone, ambiguous="NaT").tz_convert(None).to_numpy()[order]


def _join(date: pa.Array, clock: pa.Array) -> pa.Array:
    date, clock = (pc.utf8_trim_whitespace(pc.cast(c, pa.large_string())) for c in (date, clock))
    clock = pc.replace_substring_regex(clock, r"^(1899|1900)-\d\d-\d\d[ T]", "")  # A sheet's day 0.
    if pc.any(pc.match_substring_regex(clock, r"^0\.\d")).as_py():
        raise DataError("Times of day are given as fractions, such as 0.25. Format them as 06:00.")
    if pc.any(pc.match_substring_regex(clock, r"\d+[-/]\d+[-/]\d|^\d{9}")).as_py():
        return clock  # It is a whole time by itself.
    date = pc.replace_substring_regex(date, r"[ T](0?0:00[0:.]*|12:00[0:]* ?AM)$", "")
    if pc.any(pc.match_substring_regex(date, r"[ T]\d*[1-9]\d*:\d|^\d{9}")).as_py():
        return date
    is_bare = pc.match_substring_regex(clock, r"^\d+$")
    if pc.any(is_bare).as_py():  # 930 has lost a zero.
        longest = pc.max(pc.utf8_length(clock.filter(is_bare))).as_py()
        clock = pc.if_else(is_bare, pc.utf8_lpad(clock, longest + longest % 2, "0"), clock)
    joined = pc.binary_join_element_wise(date, clock, pa.scalar(" ", pa.large_string()))
    is_whole = pc.and_(*(pc.match_substring_regex(part, r"\d") for part in (date, clock)))
    return pc.if_else(is_whole, joined, None) if pc.any(is_whole).as_py() else date


def _unreadable(source: str, text: str) -> DataError:
    return DataError(f"{source}: {text!r} is not a time. Write times as 2024-01-31 14:30:00.")
