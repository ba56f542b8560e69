"""The trials of `swarm.tune` so far, and their copy in a folder."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from liquidjax import cfc
from liquidjax.errors import RunError
from liquidjax.runs.folder import Record, RunFolder
from liquidjax.search.space import Space
from liquidjax.storage import checkpoint
from liquidjax.swarm.losses import fingerprint
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training.plan import Plan
from liquidjax.swarm.trial import Trial

_PLAIN = ("hyperparameters", "status", "val_loss", "train_loss", "epochs", "best_epoch", "seconds")
_CURVES = ("train_losses", "val_losses")
_FREE_TO_CHANGE = ("memory_mb", "monitor")


class _Folder(RunFolder):
    manifest, format = "search.json", 1


class Ledger:
    """`trials` are the same whether they were just trained or read back."""

    def __init__(self, folder: RunFolder | None, memory_mb: float) -> None:
        self._folder, self.memory_mb = folder, memory_mb
        self.trials: list[Trial] = []
        if folder is not None:
            try:
                self.trials = [_trial(record) for record in folder.read_trials()]
            except (KeyError, TypeError, ValueError) as error:
                raise RunError(f"{folder.path / 'trials.jsonl'} is damaged: {error!r}.") from error
            if (leader := _leader(self.trials)) is not None:
                params, _ = checkpoint.load(folder.leader(leader))
                self.trials[leader] = dataclasses.replace(self.trials[leader], params=params)

    @property
    def best(self) -> Trial | None:
        return None if (leader := _leader(self.trials)) is None else self.trials[leader]

    def add(self, generation: Sequence[Trial]) -> None:
        trials = [*self.trials, *generation]
        leader, records = _leader(trials), [_record(trial) for trial in trials]
        if self._folder is not None:
            # The weights go first, so that the record never names any that are missing.
            if leader is not None and leader >= len(self.trials):
                description = {"format": _Folder.format, "spec": records[leader]["spec"]}
                checkpoint.save(self._folder.leader(leader), trials[leader].params, description)
            self._folder.write_trials(records)
            self._folder.drop_leaders(keep=[] if leader is None else [leader])
        self.trials = [_trial(record) for record in records]
        if leader is not None:
            params = trials[leader].params
            self.trials[leader] = dataclasses.replace(self.trials[leader], params=params)


@contextlib.contextmanager
def opened(
    workdir: str | os.PathLike | None,
    space: Space,
    train: Sequences,
    validation: Sequences,
    plan: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Iterator[Ledger]:
    """Starts a search, or takes up the one in `workdir` if it is the same."""
    memory_mb = Plan.for_this_machine(memory_mb=settings["memory_mb"]).memory_mb
    if workdir is None:
        yield Ledger(None, memory_mb)
        return
    identity = _identity(space, train, validation, plan, settings)
    folder = _Folder(workdir)
    folder.read_config()  # A folder of other things is refused before a lock is put in it.
    with folder.locked():
        if (saved := folder.read_config()) is None or not folder.read_trials():
            folder.write_config(saved := {"search": identity, "memory_mb": memory_mb})
        if changed := [key for key in identity if saved["search"].get(key) != identity[key]]:
            raise RunError(
                f"{folder.path} holds a search that differs in: {', '.join(changed)}."
                " Give the same arguments to resume it, or choose another workdir."
            )
        yield Ledger(folder, settings["memory_mb"] or saved["memory_mb"])


def _identity(
    space: Space,
    train: Sequences,
    validation: Sequences,
    plan: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> Record:
    """All that decides the trials, as JSON would give it back."""
    identity = {**plan, **{k: v for k, v in settings.items() if k not in _FREE_TO_CHANGE}}
    identity["space"] = {name: dataclasses.astuple(d) for name, d in space.items()}
    identity["train"], identity["validation"] = _digest(train), _digest(validation)
    loss, schedule = settings["loss"] or train.loss, settings["schedule"]
    identity["loss"] = loss if isinstance(loss, str) else _rounded(fingerprint(loss, train))
    if schedule is not None:
        epochs = np.arange(0, settings["epochs"], 0.5)
        identity["schedule"] = _rounded(map(schedule, epochs))
    return json.loads(json.dumps(identity, default=lambda number: number.item()))


def _rounded(values: Iterable[float]) -> list[str]:
    """Coarsely enough for another machine to agree."""
    return [f"{float(value):.4g}" for value in values]


def _digest(sequences: Sequences) -> str:
    digest = hashlib.sha256()
    for path, array in jax.tree.leaves_with_path(sequences.table):
        digest.update(f"{jax.tree_util.keystr(path)}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _leader(trials: Sequence[Trial]) -> int | None:
    losses = {i: t.val_loss for i, t in enumerate(trials) if t.status == "ok"}
    return min(losses, key=lambda i: losses[i] or 0.0, default=None)


def _record(trial: Trial) -> Record:
    record = {name: getattr(trial, name) for name in _PLAIN}
    for name in _CURVES:
        record[name] = [loss if math.isfinite(loss) else None for loss in getattr(trial, name)]
    return record | {"health": trial.health, "spec": dataclasses.asdict(trial.spec)}


def _trial(record: Record) -> Trial:
    values = {name: record[name] for name in (*_PLAIN, "health")}
    for name in _CURVES:
        values[name] = tuple(math.nan if loss is None else loss for loss in record[name])
    return Trial(**values, spec=cfc.Spec(**record["spec"]), params=None, outputs=None)
