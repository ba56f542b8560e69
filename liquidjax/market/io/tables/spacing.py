"""Where spaces end columns, they may also lie within a time, as in Tue 2 Jan 2024 9:30 AM."""

import itertools
import re
from collections.abc import Mapping

from liquidjax.market.io.tables import columns
from liquidjax.market.io.tables.dates import MONTHS, WEEKDAY

_CLOCK = re.compile(r"(\S+T)?\d\d?:\d\d\S*")
_AFTER_CLOCK = r"[AaPp][Mm]|Z|UTC|GMT\S*|[-+]\d\d:?\d\d|[A-Z]\w+/[\w/]*[a-z]"
_ABBREVIATION = r"[A-Z]{1,3}T"  # Of a zone, or else a ticker: only a header's length can tell.


def count_parts(
    row: list[str], names: list[str] | None, chosen: Mapping[str, str | int]
) -> list[int]:
    """For each column of a bar's `row`, how many cells it is written in."""
    joined = _in_date(row) | _in_clock(row, names, chosen)  # Those that continue the one before.
    if names is not None:
        joined = set(sorted(joined)[: max(len(row) - len(names), 0)])
    starts = [i for i in range(len(row) + 1) if i not in joined]
    return [end - start for start, end in itertools.pairwise(starts)]


def _in_date(row: list[str]) -> set[int]:
    for start in range(len(row) - 2):
        first, second, year = (cell.lower().rstrip(".,") for cell in row[start : start + 3])
        month, day = (first, second) if first in MONTHS else (second, first)
        if month in MONTHS and re.fullmatch(r"\d\d?(st|nd|rd|th)? \d{4}", f"{day} {year}"):
            has_weekday = start > 0 and re.fullmatch(WEEKDAY, row[start - 1].lower())
            return set(range(start if has_weekday else start + 1, start + 3))
    return set()


def _in_clock(row: list[str], names: list[str] | None, chosen: Mapping[str, str | int]) -> set[int]:
    found = {} if names is None else columns.candidates(names, chosen)
    is_apart = names is None or "clock" in found
    clock = next((i for i, cell in enumerate(row) if _CLOCK.fullmatch(cell)), None)
    if clock is None:
        at = next(iter(found.get("time", ())), len(row))
        is_compact = re.fullmatch(r"\d{8} (\d\d){2,3}", " ".join(row[at : at + 2]))
        return {at + 1} if is_compact and not is_apart else set()
    joined = {clock} if clock and not is_apart and "T" not in row[clock][:11] else set()
    ending = _AFTER_CLOCK if names is None else f"{_AFTER_CLOCK}|{_ABBREVIATION}"
    after = range(clock + 1, len(row))
    return joined | set(itertools.takewhile(lambda i: re.fullmatch(ending, row[i]), after))
