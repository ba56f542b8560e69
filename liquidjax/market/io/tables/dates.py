"""Calendar dates as they are written. Day or month first is decided from all of them together."""

import calendar
import contextlib
import datetime
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from liquidjax.errors import DataError, check_choice

_WORD = r"[A-Za-z]{3,9}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
# What follows a date is its time of day.
PATTERN = (
    r"\d{8}|\d{6}(?!\d)"
    rf"|\d{{1,4}}(?:st|nd|rd|th)?[-/. ]+(?:\d{{1,2}}|{_WORD})[-/., ]+\d{{1,4}}"
    rf"|\d{{1,2}}[A-Za-z]{{3}}\d{{2,4}}|{_WORD}[-/ ]+{_DAY}[-/, ]+\d{{2,4}}"
)
WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?"
_ENGLISH = "january february march april may june july august september october november december"
MONTHS = {name[:n]: i for i, name in enumerate(_ENGLISH.split(), 1) for n in (3, 4, len(name))}
_ORDERS = ("ymd", "dmy", "mdy")

Days = Shaped[np.ndarray, " dates"]


class UnclearOrderError(DataError):
    """Dates read more than one way. Those of other files may yet settle it."""


class Calendar:
    """Reads the dates of all the files of one reading, and remembers how they were written."""

    def __init__(self, order: str | None) -> None:
        if order is not None:
            check_choice("The date order", order, sorted(_ORDERS))
        self._order = order
        self._seen: dict[str, None] = {}

    def parse(self, source: str, texts: Sequence[str]) -> Days:
        """`texts` are a column's distinct dates, in the order in which they first appear."""
        self._seen |= dict.fromkeys(texts)
        return _only_reading(source, texts, self._order)[1]

    def settle(self) -> None:
        """Keeps to one order from now on, if all the dates seen so far allow only one."""
        with contextlib.suppress(DataError):
            self._order = _only_reading("", list(self._seen), self._order)[0]


def check_unswapped(source: str, days: Days) -> None:
    """A program that guesses each date's order alone swaps day and month up to the 12th.

    The dates stay valid, but are out of order until they are swapped back.
    """
    if _is_in_order(days := days[~np.isnat(days)]):
        return
    seen = pd.DatetimeIndex(days).unique()
    if len(seen) <= 12 or seen.day.max() <= 12 or _is_in_order(seen.to_numpy()):
        return
    back = np.array([d.replace(month=d.day, day=d.month) if d.day <= 12 else d for d in seen.date])
    if _is_in_order(back):
        at = np.argmax(back != seen.date)
        raise DataError(
            f"{source} has day and month swapped in some rows, as a spreadsheet of another country"
            f" leaves them: {seen.date[at]} stands where {back[at]} belongs. Use the file as it was"
            " first exported."
        )


def _only_reading(source: str, texts: Sequence[str], order: str | None) -> tuple[str, Days]:
    if order is None and all(re.fullmatch(r"(19|20)\d\d(0[1-9]|1[0-2])", text) for text in texts):
        raise UnclearOrderError(
            f"{source} has dates such as {texts[0]!r}, which may be a year and a month. If so,"
            " write them as 2024-01-01. If they are days, give their order with --date-order."
        )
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
        if not any(_read(_fields(bad), each) for each in _ORDERS):
            raise DataError(f"{source}: there is no such date as {bad!r}. Correct that row.")
        how = "in the same order as the others" if order is None else f"in the order {order}"
        raise DataError(f"{source}: {bad!r} is not a date {how}.")
    orders = _plausible(readings)
    first = readings[orders[0]]
    for other in (readings[each] for each in orders[1:]):
        if (first != other).any():
            at = int(np.argmax(first != other))
            raise UnclearOrderError(
                f"{source} has dates that read both ways: {texts[at]!r} may be {first[at]} or"
                f" {other[at]}. Say whether the day or the month is first with --date-order"
                f" {' or --date-order '.join(orders)}."
            )
    return orders[0], first


def _plausible(readings: Mapping[str, Days]) -> list[str]:
    """Any day of a month can pass for a two-digit year, but that scatters dates over decades."""
    others = [each for each in readings if each != "ymd"]
    if "ymd" not in readings or not others:
        return list(readings)
    ymd = readings["ymd"]
    span, least = _span(ymd), min(_span(readings[each]) for each in others)
    alone_in_order = _is_in_order(ymd) and not any(_is_in_order(readings[e]) for e in others)
    if alone_in_order and 10 * span < least:
        return ["ymd"]
    # Monthly bars do span decades, and read backwards they all fall in 2001.
    is_monthly = alone_in_order and (ymd == ymd.astype("datetime64[M]")).all()
    return others if 0 < 10 * least < span and not is_monthly else list(readings)


def _span(days: Days) -> int:
    return int(np.ptp(days).astype(int))


def _is_in_order(days: Days) -> bool:
    return bool((days[1:] >= days[:-1]).all() or (days[1:] <= days[:-1]).all())


def _fields(text: str) -> list[str]:
    if text.isdigit() and len(text) == 6:
        return [text[:2], text[2:4], text[4:]]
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
    month = int(parts["m"]) if parts["m"].isdigit() else MONTHS.get(parts["m"], 0)
    year, day = int(parts["y"]), int(parts["d"])
    if len(parts["y"]) == 2:
        year += 1900 if year >= 69 else 2000
    is_valid = 1700 <= year <= 2200 and 1 <= month <= 12 and len(parts["d"]) <= 2
    if is_valid and 1 <= day <= calendar.monthrange(year, month)[1]:
        return datetime.date(year, month, day)
    return None
