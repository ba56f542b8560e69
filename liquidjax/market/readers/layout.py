"""How delimited text is laid out, from its first lines: the separator, the header and the data."""

import collections
import csv
import itertools
import re
from collections.abc import Mapping
from typing import NamedTuple

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES
from liquidjax.market.readers import columns
from liquidjax.market.readers.dates import MONTHS

_SEPARATORS = ("\t", ";", "|", ",", " ")
_TICKER_LABELS = ("ticker", "symbol")
_TICKER = re.compile(r"\^?[A-Z0-9][A-Z0-9.=/:&_!-]*")
_CURRENCIES = "USD USDT EUR GBP GBX JPY CHF CAD AUD CNY HKD INR KRW BRL SEK NOK DKK PLN"
_FIGURE = re.compile(r"\W*\d[\d\W]*([eE][-+]?\d+|[A-Za-z]{0,3})\W*")
_DATE = re.compile(r"\d{8}|\d{6}$|\d{1,4}([-/.])\w{1,3}\1\d{1,4}\b|.*\b[A-Za-z]{3,9}\b.* \d{4}\b")
_CLOCK = re.compile(r"(\S+T)?\d\d?:\d\d\S*")
_AFTER_CLOCK = re.compile(r"[AaPp][Mm]|Z|UTC|GMT\S*|[-+]\d\d:?\d\d|[A-Z]\w+/\w+_?[a-z]\w*")

Row = list[str]


class Layout(NamedTuple):
    """
    Attributes:
        names: The header, if there is one.
        tickers: Each column's symbol, if a second header gives them.
        first_line: Where the data begins.
        parts: For each column, how many cells it is written in: spaces may split a time.
        usual_length: How many cells most rows have.
    """

    separator: str
    names: Row | None
    tickers: Row | None
    first_line: int
    parts: list[int]
    usual_length: int


def find_layout(source: str, lines: list[str], chosen: Mapping[str, str | int]) -> Layout:
    tables = {s: [split(line, s) for line in lines] for s in _SEPARATORS}
    for separator, rows in tables.items():
        if (at := _find_header(rows, chosen)) is None:
            continue
        first = next((i for i in range(at + 1, len(rows)) if _is_data(rows[i])), len(rows))
        if first < len(rows) and all(len(row) < 3 for row in rows[first : first + 3]):
            continue
        names, usual = rows[at], _usual_row(rows[first:]) or rows[at]
        tickers = _find_tickers(names, rows[:at] + rows[at + 1 : first])
        parts = _count_parts(usual, names, chosen) if separator == " " else [1] * len(usual)
        if len(parts) == len(names) + 1 and _has_row_names(usual, names, chosen):
            names, tickers = ["", *names], tickers and ["", *tickers]
        parts = (parts + [1] * len(names))[: len(names)]
        return Layout(separator, names, tickers, first, parts, len(usual))

    for separator, rows in tables.items():
        if data := [i for i, row in enumerate(rows) if figures(row) >= 4]:
            usual = _usual_row([rows[i] for i in data])
            first = next(i for i in data if not _is_title(rows[i], usual))
            above = next((row for row in reversed(rows[:first]) if any(row)), [])
            parts = (
                _count_parts(usual, None, chosen) if separator == " " else [1] * len(rows[first])
            )
            is_header = len(above) == len(parts) and sum(map(bool, above)) >= 4 > figures(above)
            return Layout(separator, above if is_header else None, None, first, parts, len(usual))
    raise DataError(f"{source} holds no table of bars: no row has a time and four prices.")


def split(line: str, separator: str) -> Row:
    line = line.strip() if separator == " " else line.rstrip("\r\n")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def figures(row: Row) -> int:
    return sum(_FIGURE.fullmatch(cell) is not None for cell in row)


def _is_data(row: Row) -> bool:
    is_labelled = bool(row) and row[0].lower() in _TICKER_LABELS
    return any(map(str.isdigit, "".join(row))) and not is_labelled and not _lone_ticker(row)


def _dated(row: Row) -> list[int]:
    """The places of the cells that look like dates."""
    return [i for i, cell in enumerate(row) if _DATE.match(cell)]


def _usual_row(rows: list[Row]) -> Row:
    """The middle one of those of the commonest length, which is neither a title nor a footer."""
    rows = [row for row in rows if figures(row) >= 2]
    lengths = collections.Counter(map(len, rows)).most_common(1)
    alike = [row for row in rows if len(row) == lengths[0][0]]
    return alike[len(alike) // 2] if alike else []


def _find_header(rows: list[Row], chosen: Mapping[str, str | int]) -> int | None:
    """The best one above the first bar. A title may hold numbers too, but not as the bars do."""
    numeric = [i for i, row in enumerate(rows) if figures(row) >= 4 and _is_data(row)]
    usual = _usual_row([rows[i] for i in numeric])
    first = next((i for i in numeric if not _is_title(rows[i], usual)), len(rows))
    headers = [i for i in range(first) if len(rows[i]) > 1 and columns.is_header(rows[i], chosen)]
    above = [i for i in headers if not numeric or i < numeric[0]]
    return max(
        above or headers, key=lambda i: (len(columns.candidates(rows[i], {})), i), default=None
    )


def _is_title(row: Row, bar: Row) -> bool:
    """Whether it lacks a date where a bar has its time, or has a second one among the prices."""
    if not (dated := _dated(bar)):
        return bool(_FIGURE.fullmatch(bar[0])) and any(map(str.isalpha, row[0]))
    theirs = [i for i in _dated(row) if not row[i].isdigit() or i == dated[0]]
    return dated[0] not in theirs or not set(theirs) <= set(dated)


def _count_parts(row: Row, names: Row | None, chosen: Mapping[str, str | int]) -> list[int]:
    """Groups the cells of a time, such as 2 Jan 2024 9:30 AM, where spaces also end columns."""
    has_clock_column = names is None or "clock" in columns.candidates(names, chosen)
    month = next((i for i, cell in enumerate(row) if cell.lower().rstrip(".") in MONTHS), None)
    joined = set[int]()  # The cells that continue the one before.
    if month is not None and not _dated(row[:2]):
        year = next((i for i in range(month, len(row)) if re.fullmatch(r"\d{4},?", row[i])), 0)
        joined |= {year - 1, year} if year in (month + 1, month + 2) and year > 1 else set()
    clock = next((i for i, cell in enumerate(row) if _CLOCK.fullmatch(cell)), None)
    if clock is not None:
        if clock and not has_clock_column and "T" not in row[clock][:11]:
            joined.add(clock)
        while (clock := clock + 1) < len(row) and _AFTER_CLOCK.fullmatch(row[clock]):
            joined.add(clock)
    if names is not None:
        joined = set(sorted(joined)[: max(len(row) - len(names), 0)])
    starts = [i for i in range(len(row) + 1) if i not in joined]
    return [end - start for start, end in itertools.pairwise(starts)]


def _has_row_names(row: Row, names: Row, chosen: Mapping[str, str | int]) -> bool:
    """Whether the cell that the header lacks is the first, as R writes it, and not the last."""
    named = {role: column for role, column in chosen.items() if isinstance(column, str)}
    found = columns.candidates(names, named)
    if not row[-1]:
        return False
    if found.get("time"):
        return found["time"][0] + 1 in _dated(row) and (row[0].isdigit() or row[0] == row[1])
    return any(0 in places for places in found.values())


def _find_tickers(header: Row, others: list[Row]) -> Row | None:
    """A second header row that gives each column's symbol. Unlabelled, it might be units."""
    labels = (*_TICKER_LABELS, "") if len(set(header)) < len(header) - 3 else _TICKER_LABELS
    for row in (row for row in others if len(row) == len(header)):
        if row[0].lower() in labels and all(row[1:]):
            return ["", *row[1:]]
        if ticker := _lone_ticker(row):
            return [cell if cell == ticker else "" for cell in row]
    return None


def _lone_ticker(row: Row) -> str | None:
    """The one name that a row repeats for each price, unless that is a currency."""
    cells = [cell for cell in row[1:] if cell]
    if len(cells) < len(PRICES) or len(set(cells)) > 1 or any(map(str.isdigit, row[0])):
        return None
    is_name = _TICKER.fullmatch(name := cells[0]) and re.search("[A-Z]", name)
    return name if is_name and name not in _CURRENCIES.split() else None
