"""Writes bars as DBN, Parquet or CSV, in a form that `read_bars` gives back."""

import datetime
import os
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import databento_dbn
import numpy as np
import pandas as pd
import zstandard

from liquidjax.errors import ConfigError, DataError, warn
from liquidjax.market.bars import COLUMNS, PRICES, Bars, replace_unchecked
from liquidjax.market.io.adjusting import find_suspects
from liquidjax.market.io.csv_writer import write_csv
from liquidjax.market.io.dbn import (
    BAR,
    DATASET,
    DATASET_OF_REAL_JUMPS,
    PRICE_SCALE,
    SCHEMAS,
    record_type,
)
from liquidjax.market.io.symbols import is_continuous
from liquidjax.market.io.tables import columns
from liquidjax.market.times import SECOND, describe_interval
from liquidjax.market.universe.members import Universe
from liquidjax.store.atomic import write_atomically
from liquidjax.store.paths import local_path

_LONGEST_SYMBOL = 70


def writer_for(path: Path) -> Callable[[Universe, Path], None]:
    """Chosen by the name alone, so that a wrong one is refused before a long read."""
    writers = {".parquet": _to_parquet, ".csv": _to_csv, ".dbn": _to_dbn, ".dbn.zst": _to_dbn}
    for suffix, writer in writers.items():
        if path.name.lower().endswith(suffix):
            return writer
    raise ConfigError(f"The name {path} shows no format. End it in one of {', '.join(writers)}.")


def _as_table(bars: Bars) -> pd.DataFrame:
    table = pd.DataFrame({name: getattr(bars, name) for name in COLUMNS})
    table["time"] = table["time"].dt.tz_localize("UTC")
    table["interval_seconds"] = bars.interval / SECOND  # A thin market's steps do not show it.
    if bars.symbol:
        table["symbol"] = bars.symbol
    if bars.roll_gaps:
        table["roll_gap_bps"] = pd.Series(bars.time.astype(np.int64)).map(bars.roll_gaps)
    if (is_jump := find_suspects(vars(bars))).any():  # Reading has settled that it is no split.
        table["real_jump"] = is_jump
    own = {name: column for name, column in bars.extra.items() if _is_free(name, list(table))}
    if lost := [repr(name) for name in bars.extra if name not in own]:
        warn(
            f"Columns left out, since they would be read back as the bars' own: {', '.join(lost)}."
        )
    return pd.concat([table, pd.DataFrame(own)], axis=1) if own else table


def _is_free(name: str, taken: list[str]) -> bool:
    """Whether a further column of this name leaves the others their roles."""
    roles = columns.candidates([*taken, name], {}).values()
    return name not in taken and all(places[0] < len(taken) for places in roles)


def _as_long_table(universe: Universe) -> pd.DataFrame:
    table = pd.concat(universe.each(_as_table), ignore_index=True)
    return table.assign(real_jump=table["real_jump"].eq(True)) if "real_jump" in table else table


def _to_parquet(universe: Universe, path: Path) -> None:
    write_atomically(path, [_as_long_table(universe).to_parquet(index=False)])


def _to_csv(universe: Universe, path: Path) -> None:
    write_csv(_as_long_table(universe), path)


def _to_dbn(universe: Universe, path: Path) -> None:
    if len(universe) > 1:
        raise ConfigError("A universe is saved as a table. End the name in .parquet or .csv.")
    [bars] = universe
    write_dbn(replace_unchecked(bars, options={"splits": "keep"}), path)
    prices = np.array([getattr(bars, name) for name in PRICES])
    losses = {
        "fractions of volume": (bars.volume % 1).any(),
        "prices past nine decimals": (np.rint(prices * PRICE_SCALE) / PRICE_SCALE != prices).any(),
        "the overnight move at a roll": bool(bars.roll_gaps),
        "further columns": bool(bars.extra),
    }
    if lost := [what for what, is_lost in losses.items() if is_lost]:
        warn(f"DBN does not keep {' or '.join(lost)}. Parquet and CSV keep everything.")


def write_dbn(bars: Bars, path: str | os.PathLike) -> None:
    """Writes a DBN file. Prices keep nine decimals.

    Args:
        bars: They must be of a second, a minute, an hour or a day. DBN shows rolls only under a
            continuous symbol, so a series that rolls is written as `SYMBOL.v.0`.
        path: The file, which is compressed if its name ends in `.zst`.
    """
    schema = next((name for name, length in SCHEMAS.items() if length == bars.interval), None)
    if schema is None:
        raise DataError(f"DBN has no schema for {describe_interval(bars.interval)} bars.")
    if not len(bars):
        raise DataError("There are no bars to write.")
    if bars.time[0] < np.datetime64("1970"):
        raise DataError("DBN cannot hold times before 1970. Write Parquet or CSV instead.")
    if bars.high.max() * PRICE_SCALE >= databento_dbn.UNDEF_PRICE:
        raise DataError(f"The price {bars.high.max():g} is too large for DBN.")
    records = np.zeros(len(bars), BAR)
    records["length"], records["rtype"] = BAR.itemsize // 4, record_type(schema)
    records["instrument_id"], records["ts_event"] = bars.contract, bars.time.astype(np.int64)
    records["volume"] = np.rint(bars.volume)
    for column in PRICES:
        records[column] = np.rint(getattr(bars, column) * PRICE_SCALE)

    content = _metadata(bars, schema).encode() + records.tobytes()
    if Path(path).suffix == ".zst":
        content = zstandard.ZstdCompressor(write_checksum=True).compress(content)
    write_atomically(local_path(path), [content])


def _metadata(bars: Bars, schema: str) -> databento_dbn.Metadata:
    symbol = bars.symbol or "UNKNOWN"
    if bars.is_roll.any() and not is_continuous(symbol):
        symbol += ".v.0"
    if not symbol.isascii() or len(symbol) > _LONGEST_SYMBOL:
        raise DataError(
            f"DBN cannot hold the symbol {symbol!r}, only one of up to {_LONGEST_SYMBOL} ASCII"
            " characters. Write Parquet or CSV instead."
        )
    spans = pd.Series(bars.time).groupby(bars.contract).agg(["min", "max"])
    intervals = [
        types.SimpleNamespace(
            start_date=first.date(), end_date=last.date() + datetime.timedelta(1), symbol=str(id_)
        )
        for id_, first, last in spans.itertuples()
    ]
    mappings: Any = [types.SimpleNamespace(raw_symbol=symbol, intervals=intervals)]
    has_real_jumps = bars.options.get("splits") == "keep" and find_suspects(vars(bars)).any()
    return databento_dbn.Metadata(
        dataset=DATASET_OF_REAL_JUMPS if has_real_jumps else DATASET,
        start=int(bars.time[0].astype(np.int64)),
        end=int((bars.time[-1] + bars.interval).astype(np.int64)),
        stype_in=databento_dbn.SType("continuous" if is_continuous(symbol) else "raw_symbol"),
        stype_out=databento_dbn.SType("instrument_id"),
        schema=databento_dbn.Schema(schema),
        symbols=[symbol],
        mappings=mappings,
    )
