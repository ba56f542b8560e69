"""Reads anyone's table of forecasts."""

from pathlib import Path

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import find_name, plain_name
from liquidjax.market.io import files
from liquidjax.market.io.options import MAX_BARS, MAX_MB, Allowance, Options
from liquidjax.market.io.tables import columns, workbook
from liquidjax.market.io.tables.columns import FORECAST
from liquidjax.market.io.tables.layout import NoTableError
from liquidjax.market.io.tables.own_columns import as_numbers
from liquidjax.market.io.tables.parsing import read_times
from liquidjax.market.io.tables.sheet import PARQUET, Sheet, from_parquet
from liquidjax.market.io.tables.strings import is_text, matches
from liquidjax.market.io.tables.text import from_text
from liquidjax.market.times import iso

_REMEDY = "Give it a header of time,forecast, and a row for each bar."


def read_forecasts(path: Path, options: Options) -> pd.DataFrame:
    """`time`, `forecast` and any `position`, in time order, for the rows with a forecast."""
    allowance = Allowance(MAX_BARS, MAX_MB)
    found = (
        f for entry in files.entries_at(path, allowance) for f in files.unpack(entry, allowance)
    )
    table = pd.concat([_read(_as_sheet(file, allowance), options) for file in found])
    table = table[np.isfinite(table[FORECAST])].dropna(axis=1, how="all")
    if table.empty or "time" not in table:
        raise DataError(f"No row of {path} has both a time and a forecast. {_REMEDY}")
    if untimed := table["time"].isna().sum():
        warn(f"Rows left out of {path}: {untimed:,} for no time.")
    table = table.dropna(subset="time").drop_duplicates().sort_values("time", ignore_index=True)
    if (repeats := table["time"].duplicated()).any():
        raise DataError(
            f"{path} has different forecasts for one time, first"
            f" {iso(table['time'].to_numpy()[repeats][0])}. Give one instrument's and one model's."
        )
    return table


def _as_sheet(file: files.File, allowance: Allowance) -> Sheet:
    if file.content.startswith(PARQUET):
        return from_parquet([file], allowance)
    for each in workbook.sheets_of(file) if file.content.startswith(files.ZIP) else [file]:
        try:
            return from_text(each, allowance, {FORECAST: FORECAST})
        except NoTableError:
            continue
    raise DataError(f"{file.name} has no column {FORECAST!r}. {_REMEDY}")


def _read(sheet: Sheet, options: Options) -> pd.DataFrame:
    names = sheet.names or []
    places = {FORECAST: find_name(names, FORECAST, sheet.source)}
    if "position" in map(plain_name, names):
        places["position"] = find_name(names, "position", sheet.source)
    found = columns.candidates(names, {})
    found.setdefault("time", columns.likely_time(names, found))
    if not found["time"] or found["time"][0] in places.values():
        raise DataError(f"{sheet.source} has no column of times. {_REMEDY}")
    if is_text(times := sheet.columns[found["time"][0]]):
        is_dated = matches(times, r"^\W*\d|\d{4}")
        sheet = sheet.keep(is_dated) if is_dated.any() else sheet  # The others are totals or notes.
    numbers = {
        name: as_numbers(sheet.source, name, sheet.columns[place], options.decimal)
        for name, place in places.items()
    }
    return pd.DataFrame({"time": read_times(sheet, names, found, options), **numbers})
