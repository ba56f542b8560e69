"""How delimited text is laid out, from its first lines: the separator, the header and the data."""

import collections
import csv
import itertools
import re
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES
from liquidjax.market.forecast_columns import FORECAST
from liquidjax.market.io.tables import columns
from liquidjax.market.io.tables.dates import MONTHS
from liquidjax.market.io.tables.spacing import count_parts

_SEPARATORS = ("\t", ";", "|", ",", " ")
_TICKER_LABELS = ("ticker", "symbol")
_TICKER = re.compile(r"\^?[A-Z0-9][A-Z0-9.=/:&_!-]*")
_CURRENCIES = "USD USDT EUR GBP GBX JPY CHF CAD AUD CNY HKD INR KRW BRL SEK NOK DKK PLN"
_FIGURE = re.compile(r"\W*\d[\d\W]*([eE][-+]?\d+|[A-Za-z]{0,3})\W*")
_DATE = re.compile(
    r"\d{8}|\d{6}$|\d{1,4}([-/.])(\d\d?|[a-z]{3,9})\1\d{1,4}(?!\d)"
    rf"|.*\b({'|'.join(MONTHS)})\b.* \d{{4}}\b",
    re.IGNORECASE,
)
_DAYS = re.compile(r"\d{5}")  # A spreadsheet counts them.
_NUMBER = re.compile(r"\d+([.,]\d+)?")


Row = list[str]


class NoTableError(DataError):
    """Text holds nothing like rows of prices."""


class Layout(NamedTuple):
    """How a text table is laid out.

    Attributes:
        names: The header, if there is one.
        tickers: Each column's symbol, if a second header gives them.
        first_line: Where the data begins.
        parts: For each column, how many cells it is written in: spaces may split a time.
        usual_length: How many cells most rows have.
        doubtful: How many lines of figures were taken for titles, with no header to show it.
    """

    separator: str
    names: Row | None
    tickers: Row | None
    first_line: int
    parts: list[int]
    usual_length: int
    doubtful: int = 0


def find_layout(source: str, lines: list[str], chosen: Mapping[str, str | int]) -> Layout:
    text = "".join(lines)
    fewest_cells = 2 if FORECAST in chosen else 3
    tables: dict[str, list[Row]] = {}
    for separator in filter(text.__contains__, _SEPARATORS):
        rows = tables[separator] = [split(line, separator) for line in lines]
        if (at := _find_header(rows, chosen)) is None:
            continue
        first = next((i for i in range(at + 1, len(rows)) if _is_data(rows[i])), len(rows))
        lengths = [len(row) for row in rows[first:] if any(row)]
        if lengths and max(lengths[0], statistics.median(lengths)) < fewest_cells:
            continue
        names, usual = rows[at], _usual_row(rows[first:]) or rows[at]
        tickers = _find_tickers(names, rows[:at] + rows[at + 1 : first])
        parts = count_parts(usual, names, chosen) if separator == " " else [1] * len(usual)
        if len(parts) == len(usual) > len(names) and (clock := _unnamed_clock(usual, names)):
            names = [*names[:clock], "time of day", *names[clock:]]
            tickers = tickers and [*tickers[:clock], "", *tickers[clock:]]
        elif len(parts) == len(names) + 1 and _has_row_names(usual, names, chosen):
            names, tickers = ["", *names], tickers and ["", *tickers]
        parts = (parts + [1] * len(names))[: len(names)]
        return Layout(separator, names, tickers, first, parts, len(usual))

    # Commas and spaces also stand within numbers, which then look like more columns.
    sure = {s: rows for s, rows in tables.items() if s not in ", "}
    if any(2 * sum(map(_is_tick, rows)) > len(rows) for rows in sure.values()):
        tables = sure
    for is_row, (separator, rows) in itertools.product((_is_bar, _is_tick), tables.items()):
        if data := [i for i, row in enumerate(rows) if is_row(row)]:
            usual = _usual_row([rows[i] for i in data])
            first = next(i for i in data if not _is_title(rows[i], usual))
            above = next((row for row in reversed(rows[:first]) if any(row)), [])
            parts = count_parts(usual, None, chosen) if separator == " " else [1] * len(rows[first])
            least = min(4, len(parts))
            is_header = len(above) == len(parts) and sum(map(bool, above)) >= least
            is_faulty = len(above) == len(parts) and _are_shaped_alike(above[0], rows[first][0])
            is_header = is_header and not is_row(above) and not is_faulty
            return Layout(
                separator,
                above if is_header else None,
                None,
                first,
                parts,
                len(usual),
                max(data.index(first), is_faulty),
            )
    raise NoTableError(f"{source} holds no table of bars: no row has a time and prices.")


def split(line: str, separator: str) -> Row:
    line = line.strip() if separator == " " else line.rstrip("\r\n")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def figures(row: Row) -> int:
    return len(list(filter(_FIGURE.fullmatch, row)))


def _is_bar(row: Row) -> bool:
    return figures(row) >= 4


def _is_tick(row: Row) -> bool:
    """A time and two numbers. A time with a T in it is no figure."""
    return sum(bool(_FIGURE.fullmatch(cell) or _DATE.match(cell)) for cell in row) >= 3


def _are_shaped_alike(one: str, other: str) -> bool:
    """Whether two cells differ in their digits alone, as two rows' times do."""
    return any(map(str.isdigit, one)) and re.sub(r"\d", "0", one) == re.sub(r"\d", "0", other)


def _unnamed_clock(row: Row, names: Row) -> int | None:
    """The place of a time of day that stands under the same name as the date before it."""
    if "clock" in columns.candidates(names, {}):
        return None
    dates = (i for i, cell in enumerate(row[:-1]) if _DATE.match(cell) or _DAYS.fullmatch(cell))
    after_dates = (i + 1 for i in dates if ":" not in row[i])
    return next((i for i in after_dates if re.match(r"\d\d?:\d\d", row[i])), None)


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
    numeric = [i for i, row in enumerate(rows) if _is_bar(row) and _is_data(row)]
    usual = _usual_row([rows[i] for i in numeric])
    bars = (i for i in numeric if len(rows[i]) == len(usual) and not _is_title(rows[i], usual))
    first = next(bars, len(rows))
    headers = [i for i in range(first) if len(rows[i]) > 1 and columns.is_header(rows[i], chosen)]
    above = [i for i in headers if not numeric or i < numeric[0]]
    return max(
        above or headers, key=lambda i: (len(columns.candidates(rows[i], {})), i), default=None
    )


def _is_title(row: Row, bar: Row) -> bool:
    """Whether it lacks a date where a bar has its time, or has a second one among the prices."""
    at = 0 if any(map(str.isdigit, bar[0])) or len(bar) < 2 else 1  # A symbol may come first.
    if not row[at] or re.match(r"\d{5}", row[at]):  # A time is missing, or is a number.
        return False
    if at not in _dated(bar):
        return bool(_NUMBER.fullmatch(bar[at])) and any(map(str.isalpha, row[at]))
    is_extra = (i not in _dated(bar) and not _NUMBER.fullmatch(row[i]) for i in _dated(row))
    return at not in _dated(row) or any(is_extra)


def _has_row_names(row: Row, names: Row, chosen: Mapping[str, str | int]) -> bool:
    """Whether the cell that the header lacks is the first, as R writes it, and not the last."""
    found = columns.candidates(names, columns.by_name(chosen))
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
    # A word in lower case may be the prices' unit, unless it stands over the volume too.
    name = cells[0].upper() if len(cells) > len(PRICES) else cells[0]
    is_name = _TICKER.fullmatch(name) and re.search(r"[A-Z]|^\d{4,6}$", name)
    if name.isdigit() and len(cells) == len(PRICES):  # It may be a flat bar without its time.
        return None
    return cells[0] if is_name and name not in _CURRENCIES.split() else None
