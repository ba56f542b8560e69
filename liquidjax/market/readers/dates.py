"""Calendar dates as they are written. Day or month first is decided from all of them together."""

import calendar
import datetime
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Shaped

from liquidjax.errors import DataError

_WORD = r"[A-Za-z]{3,9}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
# For RE2. What follows a date is its time of day.
PATTERN = (
    r"\d{8}"
    rf"|\d{{1,4}}(?:st|nd|rd|th)?[-/. ]+(?:\d{{1,2}}|{_WORD})[-/., ]+\d{{1,4}}"
    rf"|\d{{1,2}}[A-Za-z]{{3}}\d{{2,4}}|{_WORD}[-/ ]+{_DAY}[-/, ]+\d{{2,4}}"
)
_ENGLISH = "january february march april may june july august september october november december"
_MONTHS = {name[:n]: i for i, name in enumerate(_ENGLISH.split(), 1) for n in (3, 4, len(name))}
_ORDERS = ("ymd", "dmy", "mdy")


def parse_dates(
    source: str, texts: Sequence[str], order: str | None
) -> Shaped[np.ndarray, " dates"]:
    """`texts` are the column's distinct dates, in the order in which they first appear."""
    fields = [_fields(text) for text in texts]
    readings, failures = {}, {}
    for each in _ORDERS if order is None else [order]:
        dates = [_read(parts, each) for parts in fields]
        if None in dates:
            failures[each] = dates.index(None)
        else:
            readings[each] = np.array(dates, "datetime64[D]")
    if not readings:
        bad = texts[max(failures.values())]
        how = "in the same order as the others" if order is None else f"in the order {order}"
        raise DataError(f"{source}: {bad!r} is not a date {how}.")
    # Any day of a month can pass for a two-digit year, but that scatters the dates over decades.
    spans = {each: np.ptp(dates).astype(int) for each, dates in readings.items()}
    if "ymd" in spans and 0 < 10 * min(spans.values()) < spans["ymd"]:
        del readings["ymd"]
    first, *others = readings.values()
    for other in others:
        if (first != other).any():
            at = int(np.argmax(first != other))
            raise DataError(
                f"{source} has dates that read both ways: {texts[at]!r} may be {first[at]} or"
                f" {other[at]}. Say whether the day or the month is first with --date-order"
                f" {' or --date-order '.join(readings)}."
            )
    return first


def _fields(text: str) -> list[str]:
    if text.isdigit():  # The year is at one end or the other.
        is_year_first = text[:2] in ("19", "20") and text[4:6] <= "12"
        return [text[:4], text[4:6], text[6:]] if is_year_first else [text[:2], text[2:4], text[4:]]
    return re.findall(r"\d+|[a-z]{3,}", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.lower()))


def _read(fields: list[str], order: str) -> datetime.date | None:
    """A four-digit year or a month's name settles its own place, but 24-Jan-02 has two readings."""
    if len(fields[0]) == 4 and fields[0].isdigit():
        order = "ymd"
    elif fields[0].isalpha():
        order = "mdy"
    elif fields[1].isalpha() and (order != "ymd" or len(fields[2]) == 4):
        order = "dmy"
    parts = dict(zip(order, fields, strict=True))
    month = int(parts["m"]) if parts["m"].isdigit() else _MONTHS.get(parts["m"], 0)
    year, day = int(parts["y"]), int(parts["d"])
    if len(parts["y"]) == 2:
        year += 1900 if year >= 69 else 2000
    is_valid = 1700 <= year <= 2200 and 1 <= month <= 12 and len(parts["d"]) <= 2
    if is_valid and 1 <= day <= calendar.monthrange(year, month)[1]:
        return datetime.date(year, month, day)
    return None
