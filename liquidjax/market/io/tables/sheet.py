"""A table as named Arrow columns, whatever it came from."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet
from jaxtyping import Bool, Int32

from liquidjax.errors import DataError
from liquidjax.market.io.files import File
from liquidjax.market.io.options import Allowance
from liquidjax.market.io.tables.columns import TUPLE

PARQUET, FEATHER = b"PAR1", b"ARROW1"


class Sheet(NamedTuple):
    """A table's columns, before their meanings are known.

    Attributes:
        source: What to call it in an error.
        names: The header, or None if it has none.
        tickers: Each column's symbol, where several instruments stand side by side.
        skipped: How many lines that might have been bars are left out of it.
        files: Which file each row is from, where several were joined.
    """

    source: str
    names: list[str] | None
    columns: list[pa.Array]
    tickers: Sequence[str] | None = None
    skipped: int = 0
    files: Int32[np.ndarray, " rows"] | None = None

    def of_files(self, counts: Sequence[int]) -> "Sheet":
        """Marks its rows as those of several files, so many from each in turn."""
        return self._replace(files=np.repeat(np.arange(len(counts), dtype=np.int32), counts))

    def keep(self, rows: Bool[np.ndarray, " rows"]) -> "Sheet":
        columns = [column.filter(rows) for column in self.columns]
        return self._replace(
            columns=columns, files=None if self.files is None else self.files[rows]
        )


def with_tuples_split(sheet: Sheet) -> Sheet:
    """Names such as ('Close', 'SPY') become a name and a ticker again."""
    found = [TUPLE.fullmatch(name) for name in sheet.names or ()]
    if not sheet.names or sum(map(bool, found)) < 4:
        return sheet
    pairs = [match.groups() if match else None for match in found]
    fields, tickers = _fields_first(*([pair[i] if pair else "" for pair in pairs] for i in (0, 1)))
    own = ["".join(pair) if pair else name for pair, name in zip(pairs, sheet.names, strict=True)]
    # The time's column belongs to no ticker, on whichever level its name stands.
    tickers = [ticker if field else "" for field, ticker in zip(fields, tickers, strict=True)]
    names = [fields[i] if ticker else own[i] for i, ticker in enumerate(tickers)]
    return sheet._replace(names=names, tickers=tickers if any(tickers) else None)


def _fields_first(*levels: list[str]) -> list[list[str]]:
    """yfinance gives fields over tickers, or the reverse."""
    return sorted(levels, key=lambda row: "close" not in map(str.lower, row))


def from_parquet(files: Sequence[File], allowance: Allowance) -> Sheet:
    """One file, or several with the same columns."""
    name, tables, size = files[0].name, [], 0
    try:
        for file in files:
            parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(file.content))
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            allowance.spend_rows(name, parquet.metadata.num_rows)
            allowance.check_bytes(name, size := size + sum(g.total_byte_size for g in groups))
            tables.append(parquet.read(use_threads=len(files) == 1))
        sheet = from_dataframe(name, pa.concat_tables(tables).to_pandas())
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{name} is cut short or damaged ({error}).") from error
    return sheet.of_files(list(map(len, tables))) if files[1:] else sheet


def from_feather(file: File, allowance: Allowance) -> Sheet:
    batches, size = [], 0
    try:
        reader = pyarrow.ipc.open_file(file.content)
        for batch in map(reader.get_batch, range(reader.num_record_batches)):
            allowance.spend_rows(file.name, len(batch))
            allowance.check_bytes(file.name, size := size + batch.nbytes)
            batches.append(batch)
        return from_dataframe(file.name, pa.Table.from_batches(batches, reader.schema).to_pandas())
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file.name} is cut short or damaged ({error}).") from error


def from_json(source: str, content: bytes, allowance: Allowance) -> Sheet:
    """A list of rows, an object of columns, or an object on each line."""
    remedy = "Give a list of rows, such as [[time, open, high, low, close, volume], ...]."
    has_lines = bool(re.match(rb"\s*\{.*\}\s*\n\s*\{", content))
    try:
        lines = filter(bytes.strip, content.splitlines())
        frame = pd.DataFrame(list(map(json.loads, lines)) if has_lines else json.loads(content))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{source} is not a table in JSON ({error}). {remedy}") from error
    if any(isinstance(cell, list | dict) for cell in frame[:1].to_numpy().flat):
        raise DataError(f"{source} is not a table in JSON: its cells are nested. {remedy}")
    allowance.spend_rows(source, len(frame))
    return from_dataframe(source, frame)


def from_dataframe(source: str, frame: pd.DataFrame) -> Sheet:
    names, tickers = list(frame.columns), None
    if frame.columns.nlevels == 2:
        levels = (list(frame.columns.get_level_values(level).astype(str)) for level in (0, 1))
        names, tickers = _fields_first(*levels)
    columns = [frame.iloc[:, i] for i in range(frame.shape[1])]
    is_unnamed = all(isinstance(name, int) for name in names)
    for level in reversed(range(frame.index.nlevels)):
        index = frame.index.get_level_values(level)
        if index.name is not None or not pd.api.types.is_integer_dtype(index) or index.min() > 1e8:
            # An index of times outranks any column of dates beside it.
            is_time = isinstance(index, pd.DatetimeIndex) and not str(index.name).startswith("ts_")
            columns.insert(0, pd.Series(index))
            names.insert(0, _time_index(index.name) if is_time else index.name or "index")
            tickers = tickers and ["", *tickers]
    header = None if is_unnamed else list(map(str, names))
    return Sheet(source, header, list(map(_as_arrow, columns)), tickers)


def _time_index(name: object) -> str:
    """A name that ranks first, and that keeps any zone in the index's own."""
    return "open time" if name is None or str(name).isalpha() else f"open time [{name}]"


def _as_arrow(column: pd.Series) -> pa.Array:
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype.kind == "m":
        column = (pd.Timestamp(0) + column).dt.time
    if column.dtype.kind in "Oc" and not isinstance(column.dtype, pd.StringDtype):
        column = column.astype(str).where(column.notna(), "")
    array = pa.array(column, from_pandas=True)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
