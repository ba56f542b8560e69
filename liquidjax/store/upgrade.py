"""The one module that knows the formats of earlier releases.

Each function takes what was read, in any format, and gives it in today's. Nothing is written here,
so a folder that is read-only still opens. Release 0.1 added keys without raising its formats'
numbers, so some steps go by which keys are there.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from liquidjax.errors import RunError
from liquidjax.store.arrays import Stored
from liquidjax.store.records import Json, check_format

CHECKPOINT_ENTRIES = (
    *("_CHECKPOINT_METADATA", "checksums.json", "commit_success.txt"),
    *("orbax.checkpoint", "state", "pytree"),
)

# What a config meant by a key that it lacks.
_UNWRITTEN: dict[str, Json] = {
    "search": {"halving": False, "ensemble": 1, "drop_trailing": False, "tune_decay": False},
    "model": {"activation": "lecun_tanh"},
    "train": {"schedule": "constant", "weight_decay": 1e-4},
    "target": {"clip": 0.0},
}
# The defaults that have changed. A run that has one of these values need not have asked for it.
_EARLIER_DEFAULTS: Json = {
    "search.method": "pso",
    **{"search.halving": False, "search.ensemble": 1, "model.activation": "lecun_tanh"},
    **{"train.epochs": 20, "train.schedule": "constant", "train.weight_decay": 1e-4},
    **{"target.clip": 0.0, "space.learning_rate": [3e-4, 1e-2], "space.hidden_size": [16, 64]},
}
_DEFAULT_ENSEMBLE = 8  # With `drop_trailing`, what an unset `search.ensemble` now means.
_ADAPTERS_CLIP = 6.0  # What an adapter learnt under, whatever its run had.
_BUILT_IN_INPUTS = {"builtin": True, "columns": [], "origins": [], "markets": []}
_SUMMARY: Json = {
    **{"target": {"kind": "return"}, "intervals": {}, "baselines": {}, "reasons": {}, "rules": {}},
    **{"ensemble": [], "warnings": [], "sha256": {}},
    **dict.fromkeys(("costs", "importance", "thresholds_bps")),
}
_LOG_PROFITS = (
    "This P&L was stored as log returns, which pay a short for volatility. For the true one, run"
    " `liquidjax score RUN/holdout.csv --data BARS` with its horizon and costs."
)
_UNTESTED_EDGE = "Warning: This edge was not tested against holding the market."
_LEARNING = ("val_loss", "train_loss", "val_metric")


def manifest(record: Json) -> Json:
    """A run's `config.json` of formats 1 and 2, or a `walk.json` of format 1.

    Run format 3 and walk format 2 lack only what a universe adds, which may be absent.
    """
    if "stated" in record:
        return record
    config = record["config"] | {
        section: keys | record["config"].get(section, {}) for section, keys in _UNWRITTEN.items()
    }
    search, train = config["search"], config["train"]
    search.pop("own_seeds", None)
    if config["model"].get("cell", "cfc") != "cfc":
        del config["model"]["activation"]
    if search.pop("tune_decay"):
        train["weight_decay"] = None
    if search.pop("drop_trailing") and search["ensemble"] == _DEFAULT_ENSEMBLE:
        search["ensemble"] = None
    # Which keys were asked for was not stored. Those left at today's default do no harm here.
    stated = [key for key, value in _dotted(config) if value != _EARLIER_DEFAULTS.get(key, ...)]
    data = record["data"]
    options = {"symbol": data["symbol"]} if data.get("symbol") else {}
    budget = {"memory_mb": record["plan"]["memory_mb"]} if "plan" in record else {}
    kept = {key: value for key, value in record.items() if key != "plan"}
    return kept | budget | {"config": config, "stated": stated, "data": {"options": options} | data}


def array_search(record: Json) -> Json:
    """A `search.json` of formats 1 to 3, which scaled nothing."""
    if "scale" in record["search"]:
        return record
    search = record["search"] | {"scale": False}
    if (metric := search.get("metric")) and metric[0] in ("accuracy", "auroc"):
        search["metric"] = metric[:2]  # A name says which it is, with no sample of its values.
    record = record | {"search": search}
    if "ensemble" in record:  # Formats 1 and 2 kept the weights of one trial.
        return record
    unwritten = {
        "neighbourhood": "star",
        "start": {},
        "halving": bool(record["search"].get("halving")),
    }
    kept = {key: value for key, value in record.items() if key != "backend"}
    return kept | {"search": record["search"] | unwritten, "ensemble": 1}


def trial(record: Json, number: int) -> Json:
    """A line of `trials.jsonl`, or the record in a saved trial."""
    absent: Json = {"trial": number, "generation": 0, "folds": []}
    record = absent | dict.fromkeys(("convergence", "sensitivity")) | record
    with contextlib.suppress(TypeError):  # That is damage, which its reader names.
        record["folds"] = [{"health": []} | fold for fold in record["folds"]]
    if "val_losses" in record:  # On arrays. The search works its objective out again.
        plurals = dict(zip(_LEARNING, ("val_losses", "train_losses", "val_metrics"), strict=True))
        record["curves"] = {name: record.pop(key) for name, key in plurals.items() if key in record}
        record["objective"] = None
    return record


def summary(record: Json) -> Json:
    """A `summary.json`. Its figures stay as they were written, and `remarks` say what they lack."""
    record = _SUMMARY | record
    if "best" in record:
        record["best"] = trial(record["best"], record["best"].get("trial"))
    if _has_log_profits(record):
        is_untested = record["verdict"]["edge"] and "alpha_t" not in record["holdout"]
        record["remarks"] = [_LOG_PROFITS, *[_UNTESTED_EDGE] * is_untested]
    return record


def profits(table: pd.DataFrame, summary: Mapping[str, Any]) -> pd.DataFrame:
    """A holdout's or its baselines' table, with each P&L as the simple returns that compound."""
    if not _has_log_profits(summary):
        return table
    logs = table.filter(regex="pnl_bps$")
    return table.assign(**{name: 1e4 * np.expm1(logs[name] / 1e4) for name in logs})


def _has_log_profits(summary: Mapping[str, Any]) -> bool:
    figures = summary["holdout"]
    return figures.get("trades") is not None and "total_return" not in figures


def is_numbered(line: Json) -> bool:
    """Whether a line of `trials.jsonl` says which trial it is. Searches on arrays once did not."""
    return "trial" in line


def stream(description: Json, arrays: Mapping[str, np.ndarray]) -> tuple[Json, Json]:
    """Up to format 3, a saved stream counted the move over an absence."""
    if description["format"] < 3:
        description, arrays = _lone_stream(description, arrays)
    instruments = [{"skips_absences": False} | own for own in description["instruments"]]
    return description | {"instruments": instruments}, dict(arrays)


def _lone_stream(description: Json, arrays: Mapping[str, np.ndarray]) -> tuple[Json, Json]:
    """One of format 2 had one instrument, as the first of its markets.

    One of format 1 also knew nothing of its history but for its last bars.
    """
    if description["format"] == 1:
        records = description["records"] | {"spike": [], "stray": None}
        description = description | {"options": {}, "is_uneven": None, "pauses": None}
        description["records"] = records
    ours, *others = description["markets"]
    ours = ours | {name: description[name] for name in ("options", "is_uneven")}

    def renamed(name: str) -> str:
        column, _, number = name.rpartition("_")
        if not number.isdigit() or number == "0":
            return f"instrument_0/{column or name}"
        return f"market_{int(number) - 1}/{column}"

    arrays = {renamed(name): array for name, array in arrays.items()}
    return description | {"instruments": [ours], "markets": others}, arrays


def market(notes: Json) -> Json:
    """What an earlier model says of its market. Up to format 4, that was one instrument.

    Up to format 5, a volatility had no factor, its HAR had only the first three windows, and the
    move over an absence was counted.
    """
    target = dict(notes["target"])
    if "weights" in target:
        har = {name: target.pop(name, None) for name in ("mean", "means", "weights")}
        target["har"] = har | {name: target[name] for name in ("horizon", "floor_bps")}
    inputs = {"market_wide": False} | notes["inputs"]
    return (
        {"instruments": 1, "skips_absences": False} | notes | {"inputs": inputs, "target": target}
    )


def holds_checkpoint(path: Path) -> bool:
    """Whether this is an orbax checkpoint, or one was being replaced here."""
    folders = path, path.with_name(f".{path.name}.previous") if path.name else path
    return any((folder / name).exists() for folder in folders for name in CHECKPOINT_ENTRIES)


def model(path: Path) -> Stored:
    """A market's model of formats 1 to 3, a saved trial, or the leader of an array search."""
    from liquidjax.store import checkpoint  # It imports JAX.

    arrays, old = checkpoint.load(path.resolve())
    check_format(path, old.get("format"), 3)
    if "targets" in old:
        raise RunError(f"{path} is an adapter, not a model. Give its run, and it as --adapter.")
    try:
        if "scaler" in arrays:
            return _market_model(path, arrays, old)
        if old.get("kind") == "liquidjax trial":
            return _saved_trial(arrays, old)
        return Stored(_network(0, arrays), {"networks": [{"spec": old["spec"]}], "notes": {}})
    except (KeyError, TypeError) as error:
        raise RunError(f"The model {path} is damaged: {error!r}.") from error


def _market_model(path: Path, arrays: Json, old: Json) -> Stored:
    if old["format"] == 1:
        best = _beside(path, "summary.json").get("best", {}).get("trial")
        old = {"kind": "return", "har": None, "trial": best, "companions": []} | old
    cell = old.get("cell", "cfc")

    def network(own: Json) -> Json:
        names = ("mode", "activation", "mixed_memory")
        form = {"cell": cell} | {name: own["spec"][name] for name in names if name in own["spec"]}
        training = {name: own[name] for name in ("spec", "hyperparameters", "epochs", "trial")}
        return {"form": form, "synapses": None, "own_cell_outputs": None, **training}

    weights = _network(0, arrays["params"])
    for number in range(len(old["companions"])):
        weights |= _network(number + 1, arrays[f"companion_{number}"])
    config = _beside(path, "config.json")
    target = {
        **{"kind": old["kind"], "horizon": old["horizon"], "floor_bps": old["volatility_floor"]},
        "clip": manifest(config)["config"]["target"]["clip"] if config else _ADAPTERS_CLIP,
        **(old.get("column") or old["har"] or {}),
    }
    plain = ("thresholds_bps", "sequence_length", "symbol", "interval_ns", "cut_off", "last_seen")
    market = {name: old[name] for name in plain} | {
        "target": target,
        "inputs": old.get("inputs") or _BUILT_IN_INPUTS,
        "rules": {"cost_bps": old["cost_bps"], **(old.get("rules") or {})},
    }
    description = {
        "networks": [network(each) for each in (old, *old["companions"])],
        "scaling": {"clip": 6.0},
        "has_memory": old["sequence_length"] > 1,
        "loss": "mse",
        "output_weights": None,
        "notes": {"market": market},
    }
    scaling = {f"scaling/{name}": array for name, array in arrays["scaler"].items()}
    return Stored(weights | scaling, description)


def _saved_trial(arrays: Json, old: Json) -> Stored:
    network = {name: old[name] for name in ("form", "synapses", "own_cell_outputs", "spec")}
    network |= {"hyperparameters": old["hyperparameters"], "epochs": old["best_epoch"]}
    description = {
        "networks": [network | {"trial": None}],
        "scaling": None,
        "has_memory": True,
        "loss": old["loss"],
        "output_weights": old["output_weights"],
        "notes": {},
        "trial": trial(old, 0),
    }
    factors = {
        f"adapter_{number}/{name}": arrays[f"adapter_{number}"][name]
        for number in range(len(old["adapter"]))
        for name in "ab"
    }
    return Stored(_network(0, arrays["params"]) | factors, description)


def _network(number: int, params: Json) -> dict[str, np.ndarray]:
    leaves = enumerate(_dotted(params))
    return {f"network_{number}/{place:06}/{name}": leaf for place, (name, leaf) in leaves}


def _dotted(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """In the order in which JAX takes a pytree's leaves."""
    for name, value in sorted(tree.items()):
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _beside(model: Path, name: str) -> Json:
    """A file of the model's run, if it is still in one."""
    with contextlib.suppress(OSError, ValueError):
        record = json.loads((model.absolute().parent / name).read_bytes())
        if isinstance(record, dict) and record.keys() & {"plan", "stated", "best"}:
            return record
    return {}
