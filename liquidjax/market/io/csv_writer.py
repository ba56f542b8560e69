"""Writes a table of results, with a `time` column, as CSV."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from liquidjax.market.times import iso
from liquidjax.store.atomic import write_atomically

_ROWS_AT_ONCE = 2**16
FORMULA = r"[-+=@\t\r]"  # A spreadsheet runs a cell that begins so, as the symbol @ES does.


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Numbers keep every digit, and times are ISO 8601 in UTC. Text never becomes a formula."""
    texts = [name for name in table if pd.api.types.is_string_dtype(table[name])]
    table = table.replace(dict.fromkeys(texts, f"^({FORMULA})"), r"'\1", regex=True)
    table = table.rename(columns=lambda name: re.sub(f"^(?={FORMULA})", "'", name))

    def chunks() -> Iterator[bytes]:
        for start in range(0, len(table), _ROWS_AT_ONCE):
            part = table.iloc[start : start + _ROWS_AT_ONCE]
            numbers = {name: _spelled(own) for name, own in part.select_dtypes("floating").items()}
            part = part.assign(time=iso(part["time"].dt.tz_localize(None)), **numbers)
            yield part.to_csv(index=False, header=start == 0, lineterminator="\n").encode()

    write_atomically(path, chunks())


def _spelled(numbers: pd.Series) -> np.ndarray:
    """Arrow writes them several times as fast as pandas, but leaves a whole one without its .0."""
    text = pa.Array.from_pandas(numbers).cast(pa.string())
    return pc.replace_substring_regex(text, r"^(-?\d+)$", r"\1.0").to_numpy(zero_copy_only=False)
