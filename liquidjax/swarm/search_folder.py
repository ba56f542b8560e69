"""The trials of `swarm.tune` so far, and their copy in a folder."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import PyTree

from liquidjax.errors import RunError
from liquidjax.runs.folder import Record, RunFolder, Schema
from liquidjax.search.space import Space
from liquidjax.storage import checkpoint
from liquidjax.swarm.losses import fingerprint
from liquidjax.swarm.models import Family
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training import Plan
from liquidjax.swarm.trial import Trial

_PLAIN = ("hyperparameters", "status", "val_loss", "train_loss", "epochs", "best_epoch", "seconds")
_CURVES = ("train_losses", "val_losses")
# The settings that decide a search's trials. A folder that lacks one meant None by it.
_DECISIVE = (
    *("particles", "method", "prune", "mode", "epochs", "patience", "seed", "layout"),
    *("windows_per_epoch", "precision", "optimizer", "activation", "mixed_memory", "schedule"),
)


class SearchFolder(RunFolder):
    manifest, format = "search.json", 1
    trial_schema: ClassVar[Schema] = dict.fromkeys((*_PLAIN, *_CURVES, "health", "spec"), object)

    def save_leader(self, trial: int, record: Record, params: PyTree) -> None:
        checkpoint.save(self.leader(trial), params, {"format": self.format, "spec": record["spec"]})

    def restore(self, records: Sequence[Record], family: Family) -> list[Trial]:
        try:
            return [from_record(record, family) for record in records]
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(f"{self.path / 'trials.jsonl'} is damaged: {error!r}.") from error


@contextlib.contextmanager
def opened(
    workdir: str | os.PathLike, identity: Record, plan: Plan
) -> Iterator[tuple[SearchFolder, Plan]]:
    """Starts a search, or takes up the same one. Yields it with the plan that it first had."""
    folder = SearchFolder(workdir)
    folder.read_config()  # A folder of other things is refused before a lock is put in it.
    with folder.locked():
        if (saved := folder.read_config()) is None or not folder.read_trials():
            saved = {"search": identity, "memory_mb": plan.memory_mb, "backend": plan.backend}
            folder.write_config(saved)
        if changed := [key for key in identity if saved["search"].get(key) != identity[key]]:
            raise RunError(
                f"{folder.path} holds a search that differs in: {', '.join(changed)}."
                " Give the same arguments to resume it, or choose another workdir."
            )
        first = {"memory_mb": saved["memory_mb"], "backend": saved.get("backend", "jax")}
        yield folder, dataclasses.replace(plan, **first)


def identity(
    space: Space, train: Sequences, validation: Sequences, settings: Mapping[str, Any]
) -> Record:
    """All that decides the trials, as JSON would give it back."""
    found = {name: settings[name] for name in _DECISIVE}
    found["space"] = {name: dataclasses.astuple(d) for name, d in space.items()}
    found["train"], found["validation"] = _digest(train), _digest(validation)
    loss, schedule = settings["loss"] or train.loss, settings["schedule"]
    found["loss"] = loss if isinstance(loss, str) else _rounded(fingerprint(loss, train))
    if schedule is not None:
        found["schedule"] = _rounded(map(schedule, np.arange(0, settings["epochs"], 0.5)))
    return json.loads(json.dumps(found, default=lambda number: number.item()))


def _rounded(values: Iterable[float]) -> list[str]:
    """Coarsely enough for another machine to agree."""
    return [f"{float(value):.4g}" for value in values]


def _digest(sequences: Sequences) -> str:
    digest = hashlib.sha256()
    for path, array in jax.tree.leaves_with_path(sequences.table):
        digest.update(f"{jax.tree_util.keystr(path)}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def to_record(trial: Trial) -> Record:
    record = {name: getattr(trial, name) for name in _PLAIN}
    for name in _CURVES:
        record[name] = [loss if math.isfinite(loss) else None for loss in getattr(trial, name)]
    return record | {"health": trial.health, "spec": trial.family.to_json(trial.spec)}


def from_record(record: Record, family: Family) -> Trial:
    values = {name: record[name] for name in (*_PLAIN, "health")}
    for name in _CURVES:
        values[name] = tuple(math.nan if loss is None else loss for loss in record[name])
    spec = family.from_json(record["spec"])
    return Trial(**values, family=family, spec=spec, params=None, outputs=None)
