"""Finds the very bars that a run was given."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from liquidjax import market
from liquidjax.errors import DataError
from liquidjax.market import Bars
from liquidjax.market.bars import fingerprint
from liquidjax.market.times import to_time
from liquidjax.runs.folder import Record
from liquidjax.workflows.tuning.manifest import reading_options

Data: TypeAlias = Bars | str | os.PathLike | pd.DataFrame | None

_REMEDY = "Give the run's own data with --data (from Python, `data`)."


def recorded_bars(recorded: Record, data: Data, **options: Any) -> Bars:
    """The bars that `recorded` describes, from `data` or else from where the run found them.

    `data` may reach further either way. A file is read as it was then, but for `options`.
    """
    options = {**reading_options(recorded), **options}
    is_guess = data is None and recorded["path"] is None
    if is_guess:
        data = market.simulate().bars  # What a command takes when it has no --data.
    elif data is None and not Path(data := recorded["path"]).exists():
        raise DataError(f"The run's data, {data}, is no longer there. {_REMEDY}")
    if isinstance(data, Bars):
        start, end = to_time(options["start"]), to_time(options["end"])
        bars = data[(data.time >= start) & (data.time < end)]
    else:
        bars = _read(data, options, recorded)
    if fingerprint(bars) == recorded["fingerprint"]:
        return bars
    if is_guess:
        raise DataError(f"The run's bars came from no file. {_REMEDY}")
    found = f"{len(bars):,} in that span" if len(bars) != recorded["bars"] else "other values"
    raise DataError(f"{_mismatch(recorded)} This data has {found}. {_REMEDY}")


def _read(source: Any, options: Mapping[str, Any], recorded: Record) -> Bars:
    try:
        return market.read_bars(source, **options)
    except DataError as error:
        raise DataError(f"Cannot read the run's bars ({_span(recorded)}): {error}") from error


def _mismatch(recorded: Record) -> str:
    return f"The data does not match the fingerprint of the run's bars ({_span(recorded)})."


def _span(recorded: Record) -> str:
    symbol = f" of {recorded['symbol']}" if recorded["symbol"] else ""
    return f"{recorded['bars']:,}{symbol}, {recorded['first_time']} to {recorded['last_time']}"
