"""Writes a table of results, with a `time` column, as CSV."""

import re
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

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
            part = part.assign(time=iso(part["time"].dt.tz_localize(None)))
            yield part.to_csv(index=False, header=start == 0, lineterminator="\n").encode()

    write_atomically(path, chunks())
