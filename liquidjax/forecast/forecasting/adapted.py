"""A model as the base of saved adapters: restoring them, and merging them in."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

import numpy as np

from liquidjax import lora
from liquidjax.errors import warn
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.lora.merging import MergeReport
from liquidjax.lora.record import Record
from liquidjax.market.times import to_time


def restore(model: ForecastModel, path: str | os.PathLike) -> Record:
    """The adapter at `path`, which must have been trained beside this very model."""
    record = lora.restore(path, model.params)
    warn_if_undated(path, record)
    symbol = record.metadata.get("symbol")
    if symbol and model.symbol and symbol != model.symbol:
        warn(f"The model was trained on {model.symbol}, and the adapter {path} on {symbol}.")
    return record


def warn_if_undated(path: str | os.PathLike, record: Record) -> None:
    if last_seen([record]) is None:
        warn(
            f"The adapter {path} does not say which bars trained it, so scoring those gives no"
            " warning. Adapters from `liquidjax adapt` do."
        )


def lineage(record: Record) -> list[str]:
    """A hash of each adapter that this one continues, oldest first, and then its own."""
    own = lora.fingerprint(record.adapter, "adapter").sha256[:12]
    return [*record.metadata.get("continues", []), own]


def merge(
    model: ForecastModel,
    records: Sequence[Record],
    scales: Sequence[float] | None = None,
    scale: float = 1.0,
) -> tuple[ForecastModel, MergeReport]:
    """The model with the adapters merged in, and its times moved on to the last bar they saw.

    With one instrument's adapter, a pooled model becomes that instrument's.
    """
    merged, report = lora.merge(model.params, [r.adapter for r in records], scales, scale=scale)
    model = model.with_params(merged)
    if model.is_pooled and (symbol := symbol_of(records)):
        model = dataclasses.replace(model, symbol=symbol)
    if (seen := last_seen(records)) is not None:
        times = max(model.cut_off, seen), max(model.last_seen, seen)
        model = dataclasses.replace(model, cut_off=times[0], last_seen=times[1])
    return model, report


def symbol_of(records: Iterable[Record]) -> str | None:
    """The one instrument that these adapters were trained on, if they name just one."""
    symbols = {record.metadata.get("symbol") for record in records} - {None}
    return symbols.pop() if len(symbols) == 1 else None


def last_seen(records: Iterable[Record]) -> np.datetime64 | None:
    """The last bar that trained or selected any of these adapters, if any of them says."""
    times = (record.metadata.get("last_seen") for record in records)
    return max((to_time(time) for time in times if time is not None), default=None)
