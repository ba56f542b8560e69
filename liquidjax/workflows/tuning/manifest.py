"""What `config.json` says of a run: how it is first decided, and who may continue it."""

import dataclasses

import numpy as np

from liquidjax import config
from liquidjax.errors import RunError, warn
from liquidjax.market import Bars
from liquidjax.market.bars import describe, fingerprint
from liquidjax.market.times import iso, to_time
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.swarm import Sequences
from liquidjax.swarm.evaluation import warn_if_forgetful
from liquidjax.swarm.training import machine
from liquidjax.workflows.dataset import burn_in
from liquidjax.workflows.settings import Settings

# How the keys start that may differ when a run is continued.
_FREE = (
    "search.generations",
    "swarm.memory_mb",
    "train.sensitivity",
    "monitor.",
    "sensitivity.",
    "adapter.",
)
_WIDEST_UNDER_MEGABYTES = {8_000: 256, 16_000: 512, 40_000: 1024}


def identity(command: str, bars: Bars, settings: Settings) -> Record:
    data = {"path": bars.source, "fingerprint": fingerprint(bars), **describe(bars)}
    data["options"] = dict(bars.options)
    return {"command": command, "config": config.nest(settings.values), "data": data}


def reading_options(data: Record) -> Record:
    """The arguments of `read_bars` that give a run's bars again, even if their file has grown."""
    end = to_time(data["last_time"]) + np.timedelta64(round(data["interval_seconds"] * 1e9), "ns")
    options = data.get("options", {"symbol": data["symbol"]} if data["symbol"] else {})
    return options | {"start": data["first_time"], "end": iso(end)}


def stored_run(folder: RunFolder, wanted: Record) -> Record | None:
    """The folder's `config.json`, if it has one. It must describe the `wanted` run."""
    if (stored := folder.read_config()) is None:
        return None

    def refuse(difference: str) -> RunError:
        return RunError(
            f"{folder.path} holds a run {difference}. Choose another folder with --workdir."
        )

    if stored["command"] != wanted["command"]:
        raise refuse(f"of `{stored['command']}`, not `{wanted['command']}`")
    if stored["data"]["fingerprint"] != wanted["data"]["fingerprint"]:
        data = stored["data"]
        raise refuse(
            f"on other data ({data['bars']:,} bars of {data['symbol'] or 'no symbol'},"
            f" {data['first_time']} to {data['last_time']})"
        )
    old, new = config.flatten(stored["config"]), config.flatten(wanted["config"])
    changes = [
        f"{k} was {old[k]}, not {new[k]}"
        for k in new
        if old[k] != new[k] and not k.startswith(_FREE)
    ]
    if changes:
        raise refuse(f"with other settings ({'; '.join(changes)})")
    return stored


def with_budget(record: Record, settings: Settings) -> Record:
    """The plan keeps its memory budget unless `swarm.memory_mb` has changed since it was made."""
    if config.flatten(record["config"])["swarm.memory_mb"] == settings["swarm.memory_mb"]:
        return record
    return record | {"plan": record["plan"] | {"memory_mb": settings.plan().memory_mb}}


def decide(settings: Settings, train: Sequences, fixed: bool) -> Record:
    """The plan, and the ranges as the data and this machine narrow them."""
    ranges = settings.ranges(fixed)

    def narrow(name: str, most: int, why: str) -> None:
        low, high = ranges[name]
        if high > most:
            ranges[name] = (min(low, most), most)
            warn(f"{name} is limited to {most}, {why}.")

    starts = np.asarray(train.table.starts)
    if starts[1] < train.length - burn_in(train.length):
        warn(f"The data is short, so its {len(train)} training windows overlap.")
    narrow("batch_size", max(1, len(train) // 4), f"a quarter of the {len(train)} training windows")

    megabytes = settings["swarm.memory_mb"] or machine.total_megabytes()
    caps = [width for under, width in _WIDEST_UNDER_MEGABYTES.items() if megabytes < under]
    if caps:  # Memory narrows a search, but does not overrule the least width that was asked for.
        widest = max(min(caps), int(ranges["hidden_size"][0]))
        narrow("hidden_size", widest, f"for {megabytes:,} MB of device memory")
    if "tau_max" in ranges:
        warn_if_forgetful(train, ranges["tau_max"][1])
    return {"plan": dataclasses.asdict(settings.plan()), "ranges": ranges}
