"""Delimited text: its encoding, its separator, and where the header and the data begin."""

import codecs
import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from liquidjax.errors import DataError
from liquidjax.market.readers import columns
from liquidjax.market.readers.files import File
from liquidjax.market.readers.options import Allowance
from liquidjax.market.readers.sheet import Sheet

_SEPARATORS = ("\t", ";", "|", ",", " ")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_TICKER_LABELS = ("ticker", "symbol")
_SAMPLE_LINES = 200
_FIGURE = re.compile(r"\W*\d[\d\W]*([eE][-+]?\d+|[A-Za-z]{0,3})\W*")


class _Shape(NamedTuple):
    separator: str
    names: list[str] | None
    tickers: list[str] | None
    first_line: int  # Of the data.
    width: int


def from_text(file: File, allowance: Allowance, chosen: Mapping[str, str | int]) -> Sheet:
    content = _as_utf8(file)
    allowance.spend_rows(file.name, content.count(b"\n") - 1)
    lines = list(itertools.islice(io.BytesIO(content), _SAMPLE_LINES))
    shape = _find_shape(
        file.name, [line[: 2**16].decode(errors="ignore") for line in lines], chosen
    )
    body = memoryview(content)[sum(map(len, lines[: shape.first_line])) :]
    try:
        cells = _parse_quickly(body, shape)
    except pa.ArrowInvalid:
        cells = _parse_ragged(file.name, bytes(body).decode(), shape)
    if b'"' in content:
        _check_quotes(file.name, cells, shape.separator)
    return Sheet(file.name, shape.names, cells, shape.tickers)


def _as_utf8(file: File) -> bytes:
    content, start = file.content.removeprefix(codecs.BOM_UTF8), file.content[:4096]
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if encoding is None and start.count(0) > len(start) // 3:
        encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    if encoding is not None or not content.isascii():
        try:
            text = content.decode(encoding or "utf-8")
        except UnicodeDecodeError:
            text = content.decode(encoding or "cp1252", "replace")
        # Full-width digits and the like become the plain ones.
        content = unicodedata.normalize("NFKC", text).encode()
    if re.search(rb'[\x01-\x08]|^\s*\[?\s*\{\s*"', content[:4096]):
        raise DataError(f"{file.name} is not a DBN, Parquet or CSV file.")
    if not (content := content.replace(b"\0", b"").rstrip(b"\x1a")).strip():
        raise DataError(f"{file.name} is empty.")
    return content if b"\n" in content[: 2**16] else content.replace(b"\r", b"\n")


def _split(line: str, separator: str) -> list[str]:
    line = line.strip() if separator == " " else line.rstrip("\r\n")
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _figures(cells: list[str]) -> int:
    return sum(_FIGURE.fullmatch(cell) is not None for cell in cells)


def _find_shape(name: str, lines: list[str], chosen: Mapping[str, str | int]) -> _Shape:
    tables = {s: [_split(line, s) for line in lines] for s in _SEPARATORS}
    for separator, rows in tables.items():
        first = next(
            (i for i, row in enumerate(rows) if _figures(row) >= 4 and _is_data(row)), len(rows)
        )
        headers = [i for i in range(first) if columns.is_header(rows[i], chosen)]
        if not headers:
            continue
        at = max(headers, key=lambda i: (len(columns.candidates(rows[i], {})), i))
        first = next((i for i in range(at + 1, len(rows)) if _is_data(rows[i])), len(rows))
        if first < len(rows) and len(rows[first]) < 3:
            continue
        tickers = _find_tickers(rows[at], rows[:at] + rows[at + 1 : first])
        return _Shape(separator, rows[at], tickers, first, len(rows[at]))

    for separator, rows in tables.items():
        data = [i for i, row in enumerate(rows) if _figures(row) >= 4]
        if data:
            width = len(rows[data[0]])
            above = next((row for row in reversed(rows[: data[0]]) if any(row)), [])
            names = above if len(above) == width and sum(map(bool, above)) >= 4 else None
            return _Shape(separator, names, None, data[0], width)
    raise DataError(f"{name} holds no table of bars: no row has a time and four prices.")


def _is_data(row: list[str]) -> bool:
    return any(map(str.isdigit, "".join(row))) and row[0].lower() not in _TICKER_LABELS


def _find_tickers(header: list[str], others: list[list[str]]) -> list[str] | None:
    """A second header row that gives each column's symbol. Unlabelled, it might be units."""
    labels = (*_TICKER_LABELS, "") if len(set(header)) < len(header) - 3 else _TICKER_LABELS
    for row in others:
        if len(row) == len(header) and row[0].lower() in labels and all(row[1:]):
            return ["", *row[1:]]
    return None


def _check_quotes(name: str, cells: list[pa.Array], separator: str) -> None:
    """A quote that is never closed makes one cell of all the rows after it."""
    for column in cells:
        swallows = pc.match_substring_regex(column, rf"\n([^\n]*[{separator}]){{4}}")
        if (row := pc.index(swallows, True).as_py()) >= 0:
            raise DataError(f"{name} has a quotation mark that is not closed, in row {row + 1}.")


def _parse_quickly(body: memoryview, shape: _Shape) -> list[pa.Array]:
    if shape.separator == " ":
        raise pa.ArrowInvalid("Arrow cannot join runs of spaces.")
    names = list(map(str, range(shape.width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        pyarrow.csv.ReadOptions(column_names=names),
        pyarrow.csv.ParseOptions(delimiter=shape.separator),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    return [column.combine_chunks() for column in table.columns]


def _parse_ragged(name: str, text: str, shape: _Shape) -> list[pa.Array]:
    """For rows of uneven length, such as footers, and rows whose empty last cells were trimmed."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(
        map(str.strip, lines) if shape.separator == " " else lines,
        delimiter=shape.separator,
        skipinitialspace=True,
    )
    rows, lengths = [], [0, 0]
    try:
        for row in reader:
            if any(map(str.strip, row[shape.width :])) and _figures(row) >= 2:
                raise csv.Error(
                    f"it has {len(row)} cells, where the table has {shape.width} columns"
                )
            rows.append(row[: shape.width] + [""] * (shape.width - len(row)))
            lengths = [lengths[1], len(row)]
    except csv.Error as error:
        raise DataError(f"{name}, line {shape.first_line + reader.line_num}: {error}.") from error
    if lengths[1] < lengths[0] and _figures(rows[-1]) >= 2 and not text.endswith("\n"):
        raise DataError(f"{name} is cut short, inside its last row. Download it again.")
    return [pa.array([row[i] for row in rows], pa.large_string()) for i in range(shape.width)]
