"""From a path to one instrument's bars."""

import os
from pathlib import Path
from typing import Any

from liquidjax.errors import DataError, warn
from liquidjax.market import cleaning, symbols
from liquidjax.market.bars import COLUMNS, Bars
from liquidjax.market.dbn import read_dbn
from liquidjax.market.files import data_files
from liquidjax.market.rows import concatenate
from liquidjax.market.times import to_time


def read_bars(
    source: str | os.PathLike, symbol: str | None = None, *, start: Any = None, end: Any = None
) -> Bars:
    """Reads one instrument's bars. Rows that are left out are counted in a warning.

    Args:
        source: A DBN file, plain or compressed, or a folder of them.
        symbol: Which instrument, where there are several. A futures product ("ES" or "ES.FUT")
            gives one series that follows the most traded contract.
        start: Keep bars from this time on. A time without a zone is UTC.
        end: Keep bars before this time.
    """
    start, end = (None if time is None else to_time(time) for time in (start, end))
    path = Path(source).expanduser()
    rows = concatenate([read_dbn(name, content) for name, content in data_files(path)])
    if rows.frame.empty:
        raise DataError(f"{path} holds no bars: it is empty after its header.")
    rows, symbol = symbols.choose(rows, symbol)
    rows = cleaning.clean(rows)
    counts = "; ".join(f"{count:,} for {reason}" for reason, count in rows.dropped.items())
    if rows.frame.empty:
        raise DataError(f"No usable bar is left in {path}. Rows left out: {counts}.")
    if counts:
        warn(f"Rows left out of {path}: {counts}.")

    assert rows.interval is not None
    bars = Bars(
        **{name: rows.frame[name].to_numpy(copy=True) for name in COLUMNS},
        interval=rows.interval,
        symbol=symbol or None,
        source=str(path.absolute()),
        dropped=dict(rows.dropped),
    )
    return between(bars, start, end)


def between(bars: Bars, start: Any, end: Any) -> Bars:
    """The bars from `start` and before `end`. Either may be None."""
    first, stop = (None if t is None else bars.time.searchsorted(to_time(t)) for t in (start, end))
    if not len(kept := bars[first:stop]):
        raise DataError(f"No bar lies between --start and --end. There are {bars}.")
    return kept
