"""A column of times, in any usual form, as nanoseconds in UTC."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from liquidjax.errors import DataError
from liquidjax.market.io.options import Options
from liquidjax.market.io.tables import dates, zones
from liquidjax.market.io.tables.strings import Forms, distinct, is_text, matches
from liquidjax.market.io.tables.zones import Times, localize
from liquidjax.market.times import DAY, SECOND

_NAT = np.datetime64("NaT", "ns")
_DATE = rf"(?:{dates.WEEKDAY} +)?(?P<date>(?>{dates.PATTERN}))"
_STAMP = re.compile(
    rf"{_DATE}[.,;T_\s-]*(?:(?P<hours>\d\d?)(?:(?P<mark>[:.h-]?)(?P<minutes>\d\d)"
    r"(?:(?P=mark)(?P<seconds>\d\d)"
    # After 093000, HistData writes milliseconds with no mark, and NinjaTrader leaves a space.
    r"(?:(?:[.,:]|(?<=\s\d{6})(?:(?=\d{3}$)| (?=\d{7}$)))(?P<fraction>\d{1,9})\d*)?)?)?"
    r"(?:[-\s]?(?P<half>[AP])\.?M(?![a-z]{2})\.?)?)?"  # Not the start of America/Chicago.
    rf"\s*(?P<zone>{zones.PATTERN})(?:\s*\(.*\)|(?<=[-+]\d\d:\d\d)\[.*\])?",
    re.IGNORECASE | re.ASCII,
)


def parse_times(source: str, column: pa.Array, options: Options) -> Times:
    """A cell without a digit is NaT."""
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _from_arrow(source, column, options)
    if not is_text(column):
        return _from_numbers(source, column, options)
    if matches(column[:100], r"^0\d{5}$").any():  # As a number, 050103 would be a count of days.
        return _from_text(source, column, options)
    for kind in (pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with contextlib.suppress(pa.ArrowInvalid):
            pc.cast(column[:100], kind)  # Failing on a whole column is slow.
            typed = pc.cast(column, kind)
            break
    else:
        return _from_text(source, column, options)
    return parse_times(source, typed, options)


def _from_arrow(source: str, column: pa.Array, options: Options) -> Times:
    zone = getattr(column.type, "tz", None)
    try:
        times = pc.cast(column, pa.timestamp("ns", zone)).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid as error:
        raise DataError(f"{source} has a time that is out of range: {error}.") from error
    dates.check_unswapped(source, times.astype("datetime64[D]"))
    return times if zone else localize(source, times, options.timezone)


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
    is_short_date = _are_short_dates(size)
    if is_short_date or any(map(np.all, is_date)):
        digits = pc.cast(pc.cast(column, pa.int64(), safe=False), pa.string())
        digits = pc.utf8_lpad(digits, 6 if is_short_date else 8, "0")
        return _from_text(source, digits, options, numeric=False)
    if _are_short_stamps(size):
        digits = pc.cast(pc.cast(column, pa.int64(), safe=False), pa.string())
        spaced = pc.utf8_replace_slice(pc.utf8_lpad(digits, 10, "0"), 6, 6, " ")
        return _from_text(source, spaced, options, numeric=False)
    if np.all((size > 10_000) & (size < 80_000)):
        times[known] = _from_day_counts(source, size)
        return localize(source, times, options.timezone)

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


def _from_day_counts(source: str, counts: np.ndarray) -> Times:
    if counts.max() < 30_000:  # In a spreadsheet, they would all be before 1982.
        raise DataError(
            f"{source} has dates such as {counts[0]:g}, which may count days from 1900, as"
            " spreadsheets do, or from 1970, as R does. Write them as 2024-01-31."
        )
    seconds = np.rint(counts * (DAY / SECOND)).astype(np.int64)
    return np.datetime64("1899-12-30", "ns") + seconds * SECOND


def _are_short_dates(numbers: np.ndarray) -> bool:
    """Whether they are like 240131, or like 50131, which has lost a zero and could count days."""
    if numbers.max() >= 1e6 or (numbers % 1).any():
        return False
    if numbers.max() >= 80_000:
        return True
    # A count of days would soon reach a 32nd of the month.
    months, days = np.divmod(np.unique(numbers) % 10_000, 100)
    return len(days) > 31 and months.max() <= 12 and days.max() <= 31


def _are_short_stamps(numbers: np.ndarray) -> bool:
    """Whether they are like 2401311430. Seconds since 1970 would soon reach a 60th minute."""
    if numbers.min() < 1e6 or numbers.max() >= 1e10 or (numbers % 100 >= 60).any():
        return False
    months, hours = numbers // 10**6 % 100, numbers // 100 % 100
    is_valid = ((months >= 1) & (months <= 31) & (hours < 24) & (numbers % 1 == 0)).all()
    return bool(is_valid and len(np.unique(numbers // 100)) > 3 and (numbers % 60).any())


def _from_text(source: str, column: pa.Array, options: Options, numeric: bool = True) -> Times:
    if not pc.all(pc.string_is_ascii(column)).as_py():
        column = pc.replace_substring_regex(column, r"\p{Z}", " ")
        column = pc.replace_substring_regex(column, r"年(\d+)月(\d+)日", r"-\1-\2")
    column = pc.utf8_trim(column, " \t'\"=")
    known = matches(column, r"\d")
    times, column = np.full(len(column), _NAT), column.filter(known)
    if not len(column):
        return times
    forms = Forms(column)
    if forms.all_match(r"0{1,3}([,. ']000){3,}"):  # A spreadsheet has grouped an epoch's digits.
        forms = Forms(column := pc.replace_substring_regex(column, r"\D", ""))
    if forms.all_match(r"0([.,]0{1,5})?E\+00"):
        raise DataError(
            f"{source} has times such as {column[0]}, which a spreadsheet has rounded. Use the file"
            " as it was first exported."
        )
    if numeric and forms.all_match(r"0+([.,]0+)?([eE]\+00)?") and not forms.all_match("0{6}"):
        is_whole = matches(column, r"^\d{1,18}$|^[1-8]\d{18}$").all()
        numbers = pc.cast(
            pc.replace_substring(column, ",", "."), "int64" if is_whole else "float64"
        )
        times[known] = _from_numbers(source, numbers, options)
    else:
        times[known] = _from_stamps(source, column, forms, options)
    return times


def _from_stamps(source: str, column: pa.Array, forms: Forms, options: Options) -> Times:
    """Dates and zones have few distinct values, so each of those is read once, in Python."""
    found = []
    for index, text in enumerate(forms.texts):
        if (match := _STAMP.fullmatch(text)) is None:
            raise _unreadable(source, column, forms.which == index)
        found.append(match)
    written, which = distinct(forms.cut(found, "date"))
    days = options.calendar.parse(source, written.to_pylist())
    dates.check_unswapped(source, days)
    times = days[which] + _times_of_day(source, column, forms, found)

    written, which = distinct(forms.cut(found, "zone"))
    stated = [zones.read_zone(source, text, options) for text in written.to_pylist()]
    offsets, names = zip(*stated, strict=True)
    if None in names and any(offsets):
        raise DataError(f"{source} gives a UTC offset for only some times. Add --timezone.")
    times -= np.array(offsets, "timedelta64[m]")[which]
    for name in set(names):
        rows = np.array([theirs == name for theirs in names])[which]
        times[rows] = localize(source, times[rows], name)
    return times


def _times_of_day(source: str, column: pa.Array, forms: Forms, found: list[re.Match[str]]) -> Times:
    def number(group: str, width: int = 1) -> np.ndarray:
        if not any(match[group] for match in found):
            return np.zeros(len(column), np.int64)
        return pc.cast(pc.ascii_rpad(forms.cut(found, group), width, "0"), pa.int64()).to_numpy()

    hours, minutes, seconds = map(number, ("hours", "minutes", "seconds"))
    half = np.array([(match["half"] or "").upper() for match in found])[forms.which]
    is_odd = (hours > np.where(half == "", 24, 12)) | (minutes > 59) | (seconds > 59)
    if is_odd.any():
        raise _unreadable(source, column, is_odd)
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "P"))
    nanoseconds = (3600 * hours + 60 * minutes + seconds) * 10**9 + number("fraction", 9)
    return nanoseconds.view("timedelta64[ns]")


def _unreadable(source: str, column: pa.Array, rows: np.ndarray) -> DataError:
    """Names the first of `rows`, less its date if that part is readable."""
    text = re.sub(f"(?i)^{_DATE}", "", column[rows.argmax()].as_py()).strip()
    return DataError(f"{source}: {text!r} is not a time. Write times as 2024-01-31 14:30:00.")
