"""The shapes of the JSON that a search stores, and their reading and writing.

docs/reference/run-folder.md says what each key means.
"""

import json
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from liquidjax.errors import RunError

Json = dict[str, Any]
Figure = float | int | None


class EpochCurves(TypedDict):
    """A figure for each epoch, or None where it was not finite."""

    train_loss: list
    val_loss: list
    val_metric: NotRequired[list]


class Learning(TypedDict):
    """How one network, or one fold of it, trained."""

    val_loss: Figure
    train_loss: Figure
    val_metric: NotRequired[Figure]
    epochs: int
    best_epoch: int | None
    health: list
    curves: EpochCurves


class TrialRecord(Learning):
    """A line of `trials.jsonl`. A market's objective adds the last four keys."""

    trial: int
    generation: int
    hyperparameters: dict
    options: NotRequired[dict]
    status: str
    objective: Figure
    seconds: Figure
    convergence: dict | None
    sensitivity: dict | None
    folds: list
    sharpe: NotRequired[Figure]
    trades: NotRequired[int | None]
    variants: NotRequired[int]
    blocks: NotRequired[dict | None]


class DataRecord(TypedDict):
    """Which bars a run was given, and how to read them again."""

    path: str | None
    fingerprint: str
    symbol: str | None
    bars: int
    first_time: str
    last_time: str
    interval_seconds: float | int
    options: dict
    extra: NotRequired[list]
    also: NotRequired[list]
    symbols: NotRequired[list]


class MarketWide(TypedDict):
    """What validation said of a universe's market-wide inputs."""

    is_used: bool
    val_loss_with: Figure
    val_loss_without: Figure
    leak: NotRequired[str]


class Manifest(TypedDict):
    """A run's `config.json`, or a walk's `walk.json`."""

    command: str
    config: dict
    stated: list
    data: DataRecord
    memory_mb: NotRequired[float | int]
    ranges: NotRequired[dict]
    market_wide: NotRequired[MarketWide]
    walk: NotRequired[dict]
    adapters: NotRequired[list]


class Verdict(TypedDict):
    """Whether some forecasts showed skill and an edge, and a sentence that says so."""

    skill: bool
    edge: bool
    text: str


def check_format(path: Path, found: Any, newest: int) -> None:
    if not isinstance(found, int):
        raise RunError(f"{path} was not written by liquidjax: it has no format version.")
    if found > newest:
        raise RunError(
            f"{path} has format {found}, and this liquidjax reads up to {newest}. Upgrade it."
        )


def check_shape(where: object, record: Json, shape: type | Mapping, prefix: str = "") -> None:
    """Refuses a record that lacks a key of `shape`, a TypedDict or a mapping of keys to types."""
    kinds = shape if isinstance(shape, Mapping) else typing.get_type_hints(shape)
    for key, kind in kinds.items():
        name, is_nested = prefix + key, typing.is_typeddict(kind) or isinstance(kind, Mapping)
        if key not in record:
            if key in getattr(shape, "__optional_keys__", ()):
                continue
            raise RunError(f"{where} is damaged: it has no {name!r}.")
        if not isinstance(record[key], dict if is_nested else kind):
            raise RunError(f"{where} is damaged: its {name!r} is {record[key]!r}.")
        if is_nested:
            check_shape(where, record[key], kind, f"{name}.")


def parse(path: Path, text: bytes, line: int = 1) -> Json:
    """The JSON object `text`, which starts on that `line` of its file."""
    try:
        record = json.loads(text.decode())
    except json.JSONDecodeError as error:
        where = f"line {line + error.lineno - 1}, column {error.colno}"
        raise RunError(f"Cannot read {path}: {error.msg} ({where}).") from error
    except UnicodeDecodeError as error:
        line += text.count(b"\n", 0, error.start)
        raise RunError(f"Cannot read {path}: line {line} is not UTF-8.") from error
    if not isinstance(record, dict):
        raise RunError(f"Cannot read {path}: line {line} should hold a JSON object.")
    return record


def encode(record: Mapping[str, Any], indent: int | None = None) -> bytes:
    return (json.dumps(record, allow_nan=False, indent=indent) + "\n").encode()
