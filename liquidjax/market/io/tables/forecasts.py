"""Reads anyone's table of forecasts."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import find_name, plain_name
from liquidjax.market.forecast_columns import FORECAST, columns_in, levels_in, quantile_name
from liquidjax.market.io import files
from liquidjax.market.io.options import MAX_BARS, MAX_MB, Allowance, Options
from liquidjax.market.io.tables import columns, workbook
from liquidjax.market.io.tables.layout import NoTableError
from liquidjax.market.io.tables.own_columns import as_numbers
from liquidjax.market.io.tables.parsing import read_times
from liquidjax.market.io.tables.sheet import (
    FEATHER,
    PARQUET,
    Sheet,
    from_dataframe,
    from_feather,
    from_parquet,
)
from liquidjax.market.io.tables.strings import distinct, is_text, matches
from liquidjax.market.io.tables.text import from_text
from liquidjax.market.times import iso

_REMEDY = (
    "Give it a header of time,forecast, and a row for each bar. For risk, give volatility_bps or"
    " quantiles such as q0.01 in place of forecast."
)
_NUMBERS = ("position", "in_sample", "leak", "close")
_LEVEL = re.compile(r"q-?[\d.]+")


def read_forecasts(source: Path | pd.DataFrame, options: Options) -> pd.DataFrame:
    """The rows that have a forecast or a position, in time order.

    Beside `time` and the forecasts are any of `_NUMBERS`, a `symbol`, and a holdout's `actual`.
    """
    path = source if isinstance(source, Path) else "the table"
    table = pd.concat([_read(sheet, options) for sheet in _sheets(source, options.encoding)])
    names = columns_in(table)
    table[names] = table[names].where(np.isfinite(table[names]))
    table = table[table.filter([*names, "position"]).notna().any(axis=1)]
    table = table.dropna(axis=1, how="all")
    if not columns_in(table) or "time" not in table:
        raise DataError(f"No row of {path} has both a time and a forecast. {_REMEDY}")
    if untimed := table["time"].isna().sum():
        warn(f"Rows left out of {path}: {untimed:,} for no time.")
    table = table.dropna(subset="time").drop_duplicates().sort_values("time", ignore_index=True)
    if (repeats := table.filter(["time", "symbol"]).duplicated()).any():
        raise DataError(
            f"{path} has different forecasts for one time, first"
            f" {iso(table['time'].to_numpy()[repeats][0])}. Give one instrument's and one model's."
        )
    return table


def _sheets(source: Path | pd.DataFrame, encoding: str | None) -> Iterator[Sheet]:
    if isinstance(source, pd.DataFrame):
        yield from_dataframe("The table", source)
        return
    allowance = Allowance(MAX_BARS, MAX_MB)
    for entry in files.entries_at(source, allowance):
        yield from (_as_sheet(file, allowance, encoding) for file in files.unpack(entry, allowance))


def _as_sheet(file: files.File, allowance: Allowance, encoding: str | None) -> Sheet:
    if file.content.startswith(PARQUET):
        return from_parquet([file], allowance)
    if file.content.startswith(FEATHER):
        return from_feather(file, allowance)
    for each in workbook.sheets_of(file) if file.content.startswith(files.ZIP) else [file]:
        try:
            return from_text(each, allowance, {FORECAST: FORECAST}, encoding)
        except NoTableError:
            continue
    raise DataError(f"{file.name} has no column {FORECAST!r}. {_REMEDY}")


def _read(sheet: Sheet, options: Options) -> pd.DataFrame:
    names = sheet.names or []
    present = set(map(plain_name, names))
    strays = [name for name in present - {*levels_in(present)} if _LEVEL.fullmatch(name)]
    if strays and FORECAST not in present:
        raise DataError(
            f"{sheet.source} has a column {min(strays)!r}, but a quantile's level is between 0 and"
            " 1, as in q0.01."
        )
    if len({*levels_in(present).values()}) < len(levels_in(present)):
        raise DataError(f"{sheet.source} has two columns for one quantile. Remove one.")
    if not columns_in(present):
        raise DataError(f"{sheet.source} has no column {FORECAST!r}. {_REMEDY}")
    wanted = [*columns_in(present), *(name for name in _NUMBERS if name in present)]
    wanted += ["actual"] if {"actual", "pnl_bps"} <= present else []
    places = {name: find_name(names, name, sheet.source) for name in wanted}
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
    table = pd.DataFrame({"time": read_times(sheet, names, found, options), **numbers})
    table = table.rename(columns={n: quantile_name(level) for n, level in levels_in(table).items()})
    if found.get("symbol"):
        texts, which = distinct(sheet.columns[found["symbol"][0]])
        symbols = pd.Series(texts.to_pylist()).str.strip().str.removeprefix("'")
        table = table.assign(symbol=symbols.to_numpy()[which]) if any(symbols) else table
    return table
