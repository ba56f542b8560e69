"""What `config.json` says of a run: how it is decided, who may continue it, and its very bars."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
import pandas as pd

from liquidjax import config, machine, market
from liquidjax.errors import DataError, RunError, warn
from liquidjax.forecast.settings import Settings
from liquidjax.hyperparameters import Range
from liquidjax.market import Bars, Universe
from liquidjax.market.bars import in_time
from liquidjax.market.other_markets import Market
from liquidjax.market.times import iso, to_time
from liquidjax.market.universe.members import describe, fingerprint
from liquidjax.market.universe.reading import read_data
from liquidjax.store.records import DataRecord, Json, Manifest
from liquidjax.store.runs import RunFolder
from liquidjax.swarm import Sequences

_WIDEST_UNDER_MEGABYTES = {8_000: 256, 16_000: 512, 40_000: 1024}
Data: TypeAlias = Bars | Universe | str | os.PathLike | pd.DataFrame | None

_REMEDY = "Give the run's own data with --data (from Python, `data`)."
# A run's fingerprint vouches for its jumps in price, so none is refused as a suspected split.
_SETTLED = {"splits": "keep"}


def identity(command: str, given: Bars | Universe, settings: Settings) -> Manifest:
    bars, extra = Universe.of(given), config.own_columns(settings.values)
    data = {"path": bars.source, "fingerprint": fingerprint(bars, extra), **describe(bars)}
    data["options"] = dict(bars.options)
    if extra:
        data["extra"] = list(extra)
    if bars.also:
        data["also"] = [
            {"name": Market.of(other).name, "path": other.source, "options": dict(other.options)}
            for other in bars.also
        ]
    return {
        "command": command,
        "config": config.nest(settings.values),
        "stated": sorted(settings.stated),
        "data": cast(DataRecord, data),
    }


def keeps_market_wide(decided: Mapping[str, Any] | None) -> bool:
    """False only where a run's manifest says that validation did better without those inputs."""
    return decided is None or decided.get("market_wide", {"is_used": True})["is_used"]


def reading_options(data: DataRecord) -> Json:
    """The arguments of `read_bars` that give a run's bars again, even if their file has grown."""
    end = to_time(data["last_time"]) + np.timedelta64(round(data["interval_seconds"] * 1e9), "ns")
    return data["options"] | {"start": data["first_time"], "end": iso(end)}


def check_same(folder: RunFolder, stored: Manifest, wanted: Manifest) -> None:
    """Refuses to go on in a folder that holds another run than the `wanted` one."""

    def refuse(difference: str) -> RunError:
        return RunError(
            f"{folder.path} holds a run {difference}. Choose another folder with --workdir."
        )

    if stored["command"] != wanted["command"]:
        raise refuse(f"of `{stored['command']}`, not `{wanted['command']}`")
    if stored["data"]["fingerprint"] != wanted["data"]["fingerprint"]:
        data = stored["data"]
        whose = f"{len(data['symbols']):,} instruments" if "symbols" in data else data["symbol"]
        raise refuse(
            f"on other data ({data['bars']:,} bars of {whose or 'no symbol'},"
            f" {data['first_time']} to {data['last_time']}{_besides(data)})"
        )
    old, new = config.flatten(stored["config"]), config.flatten(wanted["config"])
    changes = [
        f"{k} was {old[k]}, not {new[k]}"
        for k in new
        if old[k] != new[k] and not config.KEYS[k].is_free
    ]
    if changes:
        raise refuse(f"with other settings ({'; '.join(changes)})")


def memory_budget(stored: Manifest | None, settings: Settings) -> float:
    """A run keeps its budget, and so its batches, unless `swarm.memory_mb` has changed."""
    asked = settings.swarm.memory_mb
    if stored is not None and stored["config"]["swarm"]["memory_mb"] == asked:
        return stored["memory_mb"]
    return asked or machine.usual_budget()


def narrowed_ranges(settings: Settings, train: Sequences, fixed: bool) -> dict[str, Range]:
    """The config's ranges, as the data and this machine narrow them."""
    ranges = settings.ranges(fixed)

    def narrow(name: str, most: int, why: str) -> None:
        low, high = ranges[name]
        if high > most:
            ranges[name] = (min(low, most), most)
            warn(f"{name} is limited to {most}, {why}.")

    narrow("batch_size", max(1, len(train) // 4), f"a quarter of the {len(train)} training windows")

    megabytes = settings.swarm.memory_mb or machine.total_megabytes()
    caps = [width for under, width in _WIDEST_UNDER_MEGABYTES.items() if megabytes < under]
    if caps:  # Memory narrows a search, but does not overrule the least width that was asked for.
        widest = max(min(caps), int(ranges["hidden_size"][0]))
        narrow("hidden_size", widest, f"for {megabytes:,} MB of device memory")
    return ranges


def recorded_bars(
    recorded: DataRecord, data: Data, also: Sequence[Bars] = (), **options: Any
) -> Universe:
    """The bars that `recorded` describes, from `data` or else from where the run found them.

    `data` may reach further either way. A file is read as it was then, but for `options`.
    So are the other markets, unless `also` or `data` has them.
    """
    extra = recorded.get("extra", ())
    options = {**_SETTLED, **reading_options(recorded), **options, "extra": extra}
    is_guess = data is None and recorded["path"] is None
    if is_guess:
        data = market.simulate().bars  # What a command takes when it has no --data.
    elif data is None and not Path(data := str(recorded["path"])).exists():
        raise DataError(f"The run's data, {data}, is no longer there. {_REMEDY}")
    start, end = to_time(options["start"]), to_time(options["end"])

    def cut(given: Bars | Universe) -> Universe:
        found = Universe.of(given).changed(lambda bars: in_time(bars, start, end))
        return dataclasses.replace(found, whole=None)

    is_read = isinstance(data, Bars | Universe)
    bars = cut(data) if isinstance(data, Bars | Universe) else _read(data, options, recorded)
    also = also or bars.also or [_read_other(other) for other in recorded.get("also", ())]
    bars = bars.changed(lambda own: dataclasses.replace(own, also=also))
    if fingerprint(bars, extra) == recorded["fingerprint"]:
        return bars
    if not is_read:
        # They may have been cut from longer bars, in which a later split had scaled their volume.
        with contextlib.suppress(DataError):
            whole = options | {"start": None, "end": None, "also": also}
            sliced = cut(_read(data, whole, recorded))
            if fingerprint(sliced, extra) == recorded["fingerprint"]:
                return sliced
    if is_guess:
        raise DataError(f"The run's bars came from no file. {_REMEDY}")
    count = sum(map(len, bars))
    found = f"{count:,} in that span" if count != recorded["bars"] else "other values"
    raise DataError(f"{_mismatch(recorded)} This data has {found}. {_REMEDY}")


def _read(source: Any, options: Mapping[str, Any], recorded: DataRecord) -> Universe:
    try:
        return Universe.of(read_data(source, **options))
    except DataError as error:
        raise DataError(f"Cannot read the run's bars ({_span(recorded)}): {error}") from error


def _read_other(recorded: Json) -> Bars:
    if recorded["path"] is None or not Path(recorded["path"]).exists():
        raise DataError(f"The run's other market {recorded['name']!r} is in no file. Give --also.")
    return market.read_bars(recorded["path"], extra=(), **(_SETTLED | recorded["options"]))


def _besides(recorded: DataRecord) -> str:
    names = [*recorded.get("extra", ()), *(other["name"] for other in recorded.get("also", ()))]
    return f", with {', '.join(map(repr, names))}" if names else ""


def _mismatch(recorded: DataRecord) -> str:
    return f"The data does not match the fingerprint of the run's bars ({_span(recorded)})."


def _span(recorded: DataRecord) -> str:
    symbol = f" of {recorded['symbol']}" if recorded["symbol"] else ""
    times = f"{recorded['first_time']} to {recorded['last_time']}"
    return f"{recorded['bars']:,}{symbol}, {times}{_besides(recorded)}"
