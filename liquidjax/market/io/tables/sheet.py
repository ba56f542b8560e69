"""A table as named Arrow columns, whatever it came from."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from liquidjax.errors import DataError
from liquidjax.market.io.files import File
from liquidjax.market.io.options import Allowance

PARQUET = b"PAR1"


class Sheet(NamedTuple):
    """
    Attributes:
        source: What to call it in an error.
        names: The header, or None if it has none.
        tickers: Each column's symbol, where several instruments stand side by side.
        skipped: How many lines that might have been bars are left out of it.
    """

    source: str
    names: list[str] | None
    columns: list[pa.Array]
    tickers: Sequence[str] | None = None
    skipped: int = 0


def from_parquet(file: File, allowance: Allowance) -> Sheet:
    try:
        parquet = pyarrow.parquet.ParquetFile(pa.BufferReader(file.content))
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        allowance.spend_rows(file.name, parquet.metadata.num_rows)
        allowance.check_bytes(file.name, sum(group.total_byte_size for group in groups))
        return from_dataframe(file.name, parquet.read().to_pandas())
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{file.name} is cut short or damaged ({error}).") from error


def from_dataframe(source: str, frame: pd.DataFrame) -> Sheet:
    names, tickers = list(frame.columns), None
    if frame.columns.nlevels == 2:  # As yfinance gives: fields over tickers, or the reverse.
        levels = [frame.columns.get_level_values(level).astype(str) for level in (0, 1)]
        names, tickers = map(list, sorted(levels, key=lambda row: "close" not in row.str.lower()))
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
