"""From a path or a DataFrame to one instrument's bars."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import COLUMNS, Bars
from liquidjax.market.io import adjusting, cleaning, dbn, intervals, symbols
from liquidjax.market.io.files import SYMBOLOGY, files_at
from liquidjax.market.io.naming import Span, read_symbology
from liquidjax.market.io.options import MAX_BARS, MAX_MB, Allowance, Options
from liquidjax.market.io.rows import Rows, concatenate
from liquidjax.market.io.tables import sheet
from liquidjax.market.io.tables.columns import parse_choices
from liquidjax.market.io.tables.dates import Calendar, UnclearOrderError
from liquidjax.market.io.tables.parsing import read_table
from liquidjax.market.io.tables.text import from_text
from liquidjax.market.times import abbreviate, to_interval, to_time


def read_bars(
    source: str | os.PathLike | pd.DataFrame,
    symbol: str | None = None,
    *,
    start: Any = None,
    end: Any = None,
    interval: Any = None,
    timezone: str | None = None,
    date_order: str | None = None,
    decimal: str | None = None,
    columns: str | Mapping[str, str | int] | None = None,
    max_bars: int = MAX_BARS,
    max_mb: float = MAX_MB,
) -> Bars:
    """Reads one instrument's bars. Rows that are left out are counted in a warning.

    Args:
        source: A DBN, CSV or Parquet file, perhaps compressed; a folder or zip; or a DataFrame.
        symbol: Which instrument, where there are several. A futures product ("ES" or "ES.FUT")
            gives one series that follows the most traded contract.
        start: Keep bars from this time on. Without a zone it is UTC.
        end: Keep bars before this time.
        interval: Make bars of this length, such as "5m", "1h" or "1d". For trades, "1m" by default.
        timezone: The zone of the file's times that have none, such as "America/New_York".
        date_order: "dmy", "mdy" or "ymd", where the dates read more than one way.
        decimal: "point" or "comma", where the numbers read both ways.
        columns: Names, or positions from 1, by role: `{"time": "Datum", "close": 5}`. The roles are
            time, clock (a separate time of day), open, high, low, close, volume, adjusted, symbol
            and contract.
        max_bars: Refuse more rows than this, of all symbols together.
        max_mb: Refuse more megabytes than this, decompressed.
    """
    start, end = (None if time is None else to_time(time) for time in (start, end))
    interval = None if interval is None else to_interval(interval)
    options = Options(Calendar(date_order), timezone, decimal, columns)
    allowance = Allowance(max_bars, max_mb)
    given = {
        "symbol": None if symbol is None else str(symbol),
        "interval": None if interval is None else abbreviate(interval),
        "timezone": timezone,
        "date_order": date_order,
        "decimal": decimal,
        "columns": ",".join(f"{role}={name}" for role, name in parse_choices(columns).items()),
        "max_bars": int(max_bars) if max_bars > MAX_BARS else None,
        "max_mb": float(max_mb) if max_mb > MAX_MB else None,
    }
    if isinstance(source, pd.DataFrame):
        name, path = "the DataFrame", None
        allowance.spend_rows("The DataFrame", len(source))
        rows = read_table(sheet.from_dataframe("The DataFrame", source), options, ())
    elif isinstance(source, str | os.PathLike):
        name = str(path := Path(source).expanduser())
        parts = _read_files(path, options, allowance, interval)
        rows = concatenate(list(parts.values()))
        if len(parts) > 1:
            intervals.check_alike(parts)
    else:
        raise DataError(f"Give a file, a folder or a DataFrame; got {type(source).__name__}.")
    if rows.frame.empty:
        raise DataError(f"There are no bars in {name}: it is empty after its header.")

    rows = rows.drop(rows.frame["time"].isna().to_numpy(), "no time")
    if not rows.frame.empty:
        rows = cleaning.drop_replayed_trades(rows)
        rows, symbol = symbols.choose(rows, None if symbol is None else str(symbol))
        rows = cleaning.clean(rows)
    if rows.frame.empty:
        hint = f" If {rows.columns[0]} is wrong, use --columns." if rows.columns else ""
        raise DataError(f"No usable bar is left in {name}. Rows left out: {_counts(rows)}.{hint}")
    adjusted = adjusting.apply_adjusted_close(rows.frame)
    rows = intervals.at_interval(rows.replace(adjusted), interval)
    if rows.dropped:
        warn(f"Rows left out of {name}: {_counts(rows)}.")
    assert rows.interval is not None
    whole = Bars(
        **{column: rows.frame[column].to_numpy(copy=True) for column in COLUMNS},
        interval=rows.interval,
        symbol=symbol or None,
        source=None if path is None else str(path.absolute()),
        dropped=dict(rows.dropped),
        columns="; ".join(rows.columns) or None,
        options={name: value for name, value in given.items() if value},
    )
    bars = between(whole, start, end)
    adjusting.warn_of_splits(adjusted, start, end)
    intervals.warn_of_sunday_stubs(bars)
    return bars


def between(bars: Bars, start: Any, end: Any) -> Bars:
    """The bars from `start` and before `end`. Either may be None."""
    if start is None and end is None:
        return bars
    first, stop = (None if t is None else bars.time.searchsorted(to_time(t)) for t in (start, end))
    if not len(kept := bars[first:stop]):
        raise DataError(f"No bar lies between --start and --end. There are {bars}.")
    return kept


def _read_files(
    path: Path, options: Options, allowance: Allowance, interval: np.timedelta64 | None
) -> dict[str, Rows]:
    symbology: list[Span] = []
    chosen = parse_choices(options.columns)
    parts: dict[str, Rows | sheet.Sheet] = {}
    for file in files_at(path, allowance):
        if Path(file.name).name in SYMBOLOGY and file.name != str(path):
            symbology += read_symbology(file)
        elif dbn.MAGIC.startswith(file.content[:3]) and file.content[3:4] < b"\t":
            parts[file.name] = dbn.read_dbn(file, allowance, symbology, interval)
        else:
            is_parquet = file.content.startswith(sheet.PARQUET)
            table = (
                sheet.from_parquet(file, allowance)
                if is_parquet
                else from_text(file, allowance, chosen)
            )
            try:
                parts[file.name] = read_table(table, options, symbology)
            except UnclearOrderError:  # It waits until all the files' dates have been seen.
                parts[file.name] = table
    if any(isinstance(part, sheet.Sheet) for part in parts.values()):
        options.calendar.settle()
    return {
        name: part if isinstance(part, Rows) else read_table(part, options, symbology)
        for name, part in parts.items()
    }


def _counts(rows: Rows) -> str:
    return "; ".join(f"{count:,} for {reason}" for reason, count in rows.dropped.items())
