"""Text: from bytes in any usual encoding to columns of cells."""

import io
import itertools
import re
import unicodedata
from collections.abc import Mapping

import bs4
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from liquidjax.errors import DataError
from liquidjax.market.io.files import File
from liquidjax.market.io.options import Allowance
from liquidjax.market.io.tables.layout import Layout, figures, find_layout, split
from liquidjax.market.io.tables.sheet import Sheet, from_json
from liquidjax.market.io.tables.strings import matches

# Latin-1 takes any bytes, so a name in some other code page does not stop the numbers being read.
_ENCODINGS = ("gb2312", "cp1252", "latin-1")
JSON = re.compile(rb'\s*(\[\s*[\[{]|\{\s*")')
_SAMPLE_LINES = 200
_LONGEST_LINE = 2**16
_SPACE = pa.scalar(" ", pa.large_string())


def from_text(
    file: File, allowance: Allowance, chosen: Mapping[str, str | int], encoding: str | None = None
) -> Sheet:
    content = _tidied(file.name, _decoded(file, encoding))
    if JSON.match(content):
        return from_json(file.name, content, allowance)
    content = _unwrapped(content)
    line_count = content.count(b"\n") + (not content.endswith(b"\n"))
    allowance.spend_rows(file.name, line_count - 1)
    try:
        return _as_sheet(file.name, content, line_count, chosen)
    except DataError:
        _check_line_lengths(file.name, content)  # A line past the limit looks like other faults.
        raise


def _check_line_lengths(name: str, content: bytes) -> None:
    for number, line in enumerate(io.BytesIO(content), 1):
        if len(line) > _LONGEST_LINE:
            raise DataError(
                f"{name}, line {number}: its {len(line):,} bytes are past the limit of"
                f" {_LONGEST_LINE:,} for a line. Save it without the columns that are not needed."
            )


def _as_sheet(name: str, content: bytes, line_count: int, chosen: Mapping[str, str | int]) -> Sheet:
    lines = list(itertools.islice(io.BytesIO(content), _SAMPLE_LINES))
    sample = [line[:_LONGEST_LINE].decode(errors="ignore") for line in lines]
    layout = find_layout(name, sample, chosen)
    body = memoryview(content)[sum(map(len, lines[: layout.first_line])) :]
    if layout.separator == " ":
        body = memoryview(_single_spaced(bytes(body)))
    try:
        cells = _parse(body, layout)
    except pa.ArrowInvalid:
        cells = _parse_ragged(name, body, layout)
    if len(cells[0]) < line_count - layout.first_line and b'"' in content:
        _check_quotes(name, cells, layout.separator)
    return Sheet(name, layout.names, _join_parts(cells, layout), layout.tickers, layout.doubtful)


def _decoded(file: File, encoding: str | None) -> str:
    """By a byte-order mark, or else as UTF-8 if it is valid, or else in the given encoding."""
    tried = ["utf-8", *([encoding] if encoding else _ENCODINGS)]
    if encoding and b"\0" in "text".encode(encoding):  # UTF-16 passes for UTF-8, by its zeros.
        tried.reverse()
    return bs4.UnicodeDammit(file.content, user_encodings=tried).unicode_markup or ""


def _tidied(name: str, text: str) -> bytes:
    """As UTF-8, with plain digits and spaces, and with line ends that Arrow knows."""
    # Normalizing is slow unless there is nothing to do, so the spaces in numbers go first.
    text = text.replace("\xa0", " ").replace("\u202f", " ")
    content = unicodedata.normalize("NFKC", text).encode()
    if re.search(rb"[\x01-\x08]", content[:4096]):
        raise DataError(
            f"{name} is not a DBN, Parquet, Feather, JSON or CSV file, plain or in gzip, zstd or"
            " zip. Unpack it; or if it is text, name its encoding, as in --encoding utf-16-le."
        )
    content = content.replace(b"\0", b"").rstrip(b"\x1a")
    if not content or content.isspace():
        raise DataError(f"{name} is empty.")
    return content if b"\n" in content[: 2**16] else content.replace(b"\r", b"\n")


def _unwrapped(content: bytes) -> bytes:
    """A spreadsheet that expects another separator takes each line for a cell, and quotes it."""
    lines = content[:4096].splitlines()[:-1]
    if not lines or not all(re.fullmatch(rb'("([^"]|"")*")?', line) for line in lines):
        return content
    return re.sub(rb'(?m)^"|"(?=\r?$)', b"", content).replace(b'""', b'"')


def _single_spaced(body: bytes) -> bytes:
    """Arrow takes every space for a separator, so padding has to go first."""
    while b"  " in body:
        body = body.replace(b"  ", b" ")
    return body.replace(b"\n ", b"\n").replace(b" \r", b"\r").replace(b" \n", b"\n").strip(b" ")


def _check_quotes(name: str, cells: list[pa.Array], separator: str) -> None:
    """A quote that is never closed makes one cell of all the rows after it."""
    for column in cells:
        swallows = pc.match_substring_regex(column, rf"\n([^\n]*[{separator}]){{4}}")
        if (row := pc.index(swallows, True).as_py()) >= 0:
            raise DataError(f"{name} has a quotation mark that is not closed, in row {row + 1}.")


def _parse(
    body: memoryview, layout: Layout, uneven: dict[int, str] | None = None
) -> list[pa.Array]:
    """Given `uneven`, rows that are not of the usual length go there, by their place from 0."""

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        assert uneven is not None
        uneven[row.number - 1] = row.text
        return "skip"

    is_careful = uneven is not None
    width = layout.usual_length if is_careful else sum(layout.parts)
    names = list(map(str, range(width)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # After a bad row, Arrow's threaded reader can deadlock a thread, and Python never exits.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=is_careful,
            ignore_empty_lines=not is_careful,
            invalid_row_handler=set_aside if is_careful else None,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    return [column.combine_chunks() for column in table.columns]


def _parse_ragged(name: str, body: memoryview, layout: Layout) -> list[pa.Array]:
    """For rows of uneven length, such as footers, and rows whose empty last cells were trimmed."""
    width, uneven = sum(layout.parts), dict[int, str]()
    if not body:
        return [pa.array([], pa.large_string())] * width
    try:
        even = _parse(body, layout, uneven)
    except pa.ArrowInvalid as error:  # A row runs on past one of Arrow's blocks.
        if bytes(body).count(b'"') % 2:
            raise DataError(f"{name} has a quotation mark that is not closed.") from error
        raise DataError(f"{name} has a quoted cell past the limit of 1 MB. Remove it.") from error
    places = np.delete(np.arange(len(even[0]) + len(uneven)), list(uneven))
    rows = {place: split(text, layout.separator) for place, text in uneven.items()}

    # Cells past the last column may be blank, as after a closing separator.
    overfull = [np.flatnonzero(matches(extra, r"\S")) for extra in even[width:]]
    suspects = (
        (places[i], [column[i].as_py() for column in even]) for found in overfull for i in found
    )
    for place, row in itertools.chain(rows.items(), suspects):
        if any(row[width:]) and figures(row) >= 2:
            raise DataError(
                f"{name}, line {layout.first_line + place + 1}: it has {len(row)} cells, where the"
                f" table has {width} columns."
            )
    last = rows.get(len(places) + len(rows) - 1, [])
    is_cut = len(last) < min(len(even), width) and figures(last) >= 2
    if is_cut and body[-1:] not in (b"\n", b"\r"):
        raise DataError(f"{name} is cut short, inside its last row. Download it again.")

    order = np.argsort(np.r_[places, list(rows)], kind="stable")
    even += [pa.repeat(pa.scalar("", pa.large_string()), len(places))] * (width - len(even))
    padded = [row + [""] * width for row in rows.values()]
    others = (pa.array([row[i] for row in padded], pa.large_string()) for i in range(width))
    return [pa.concat_arrays(pair).take(order) for pair in zip(even, others, strict=False)]


def _join_parts(cells: list[pa.Array], layout: Layout) -> list[pa.Array]:
    edges = itertools.pairwise(itertools.accumulate(layout.parts, initial=0))
    return [
        pc.binary_join_element_wise(*cells[start:end], _SPACE) if end > start + 1 else cells[start]
        for start, end in edges
    ]
