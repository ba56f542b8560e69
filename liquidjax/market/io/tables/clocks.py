"""Joins a column of dates to a separate column of times of day."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liquidjax.errors import DataError
from liquidjax.market.io.options import Options
from liquidjax.market.io.tables.stamps import parse_times
from liquidjax.market.io.tables.strings import distinct, matches

_MIDNIGHT = r"[ T](?:0?0:00[0:.]*|12:00[0:]* ?AM)"
_ZONE = r"Z|(?:UTC|GMT)?[-+]\d\d(?::?\d\d)?|[A-Z]{3,4}|[A-Z]\w+/[\w/+-]+"
_ZONED_DATE = rf"^(.*?\d)(?:{_MIDNIGHT} ?({_ZONE})| ?(Z|UTC|GMT|[-+]\d\d:\d\d))$"
_SPACE = pa.scalar(" ", pa.large_string())


def with_clock(source: str, date: pa.Array, clock: pa.Array, options: Options) -> pa.Array:
    """Whole times, as text. The work is done on distinct values, of which there are few."""
    own_zone = getattr(date.type, "tz", None)
    (days, day_of), (clocks, clock_of) = distinct(date), distinct(clock)
    days, clocks = pc.utf8_trim_whitespace(days), _tidy(pc.utf8_trim_whitespace(clocks))
    if matches(clocks, r"\d+[-/]\d+[-/]\d|^\d{9}").any():
        return clocks.take(clock_of)  # It is a whole time by itself.
    if matches(days, r"^(\d{1,8})?$").all():  # Perhaps a sheet's count of days.
        midnights = parse_times(source, days, dataclasses.replace(options, timezone=None))
        days = pa.array(midnights.astype("datetime64[D]"), from_pandas=True)
        days = pc.fill_null(pc.cast(days, pa.large_string()), "")
    plain = pc.replace_substring_regex(days, _ZONED_DATE, r"\1")
    plain = pc.replace_substring_regex(plain, f"{_MIDNIGHT}$", "")
    is_whole = matches(plain, r"\d")[day_of] & matches(clocks, r"\d")[clock_of]
    if matches(plain, r"[ T]\d*[1-9]\d*:\d|^\d{9}").any() or not is_whole.any():
        return days.take(day_of)

    parts = [plain.take(day_of), clocks.take(clock_of)]
    is_zoned = matches(days, _ZONED_DATE)
    if is_zoned.any() and options.timezone is None and not matches(clocks, f"({_ZONE})$").any():
        if own_zone and "/" in own_zone:
            parts.append(pa.scalar(own_zone, pa.large_string()))
        else:
            _check_offsets(source, days, options)
            zones = pc.if_else(is_zoned, pc.replace_substring_regex(days, _ZONED_DATE, r"\2\3"), "")
            parts.append(zones.take(day_of))
    return pc.if_else(is_whole, pc.binary_join_element_wise(*parts, _SPACE), None)


def _tidy(clocks: pa.Array) -> pa.Array:
    if matches(clocks, r"^(1899|1900)-").any():  # A sheet's day 0.
        clocks = pc.replace_substring_regex(clocks, r"^(1899|1900)-\d\d-\d\d[ T]", "")
    if matches(clocks, r"^0\.\d").any():
        raise DataError("Times of day are given as fractions, such as 0.25. Format them as 06:00.")
    if (is_bare := matches(clocks, r"^\d+$")).any():  # 930 has lost a zero.
        longest = pc.max(pc.utf8_length(clocks.filter(is_bare))).as_py()
        clocks = pc.if_else(is_bare, pc.utf8_lpad(clocks, longest + longest % 2, "0"), clocks)
    return clocks


def _check_offsets(source: str, days: pa.Array, options: Options) -> None:
    """Midnight's offset does not hold all through a day of 23 or 25 hours."""
    midnights = pc.replace_substring_regex(days, _ZONED_DATE, r"\1 00:00 \2\3")
    hours = np.diff(np.unique(parse_times(source, midnights, options))) / np.timedelta64(1, "h")
    if ((hours < 26) & (hours != 24)).any():
        raise DataError(
            f"{source} has bars on a day when the clocks change, and gives only midnight's UTC"
            " offset. Name the zone with --timezone, as in America/New_York."
        )
