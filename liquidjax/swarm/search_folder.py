"""The folder of a `swarm.tune`, and what tells one search from another."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import PyTree

from liquidjax.cells import BUILT_IN, Cell
from liquidjax.errors import RunError
from liquidjax.store.folder import Record, RunFolder, Schema
from liquidjax.search.space import Choice, Dimension, MixedSpace
from liquidjax.store import checkpoint
from liquidjax.swarm import losses, optimizers, trial_folder
from liquidjax.swarm.forms import FORM, label
from liquidjax.swarm.metrics import Metric
from liquidjax.networks.cfc_unpadded import Wiring
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training import Plan
from liquidjax.swarm.trial import RECORDED

# The settings that decide a search's trials. A folder that lacks one meant None by it.
_DECISIVE = (
    *("particles", "method", "prune", "mode", "epochs", "patience", "seed", "layout"),
    *("windows_per_epoch", "precision", "optimizer", "activation", "mixed_memory", "schedule"),
    "halving",
)
_SINCE_FORMAT_2 = ("metric", "output_weights", "init", "halving")


class SearchFolder(RunFolder):
    manifest, format = "search.json", 2
    trial_schema: ClassVar[Schema] = dict.fromkeys(RECORDED, object)

    def save_leader(self, trial: int, record: Record, params: PyTree) -> None:
        arrays = params if self.format == 1 else trial_folder.numbered(params)
        checkpoint.save(self.leader(trial), arrays, {"format": self.format, "spec": record["spec"]})

    def load_leader(self, trial: int, shapes: PyTree) -> PyTree:
        params = trial_folder.shaped(checkpoint.load(self.leader(trial))[0], shapes)
        if params is None:
            raise RunError(f"{self.leader(trial)} is damaged: its weights do not fit its trial.")
        return params


@contextlib.contextmanager
def opened(
    workdir: str | os.PathLike, identity: Record, plan: Plan
) -> Iterator[tuple[SearchFolder, Plan]]:
    """Starts a search, or takes up the same one. Yields it with the plan that it first had."""
    folder = SearchFolder(workdir)
    folder.read_config()  # A folder of other things is refused before a lock is put in it.
    with folder.locked():
        saved, folder.format = folder.read_config(), _format(identity)
        if saved is None or not folder.read_trials():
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
    space: MixedSpace,
    examples: Sequence[Particle],
    train: Sequences,
    validation: Sequences,
    settings: Mapping[str, Any],
    metric: Metric | None,
) -> Record:
    """All that decides the trials, as JSON would give it back. `examples` have every cell."""
    found = {name: settings[name] for name in _DECISIVE}
    found["space"] = {name: _dimension(dimension) for name, dimension in space.items()}
    found["train"], found["validation"] = _digest(train.table), _digest(validation.table)
    loss, schedule, init = settings["loss"], settings["schedule"], settings["init"]
    found["loss"] = loss if isinstance(loss, str) else _rounded(losses.fingerprint(loss, train))
    if schedule is not None:
        found["schedule"] = _rounded(map(schedule, np.arange(0, settings["epochs"], 0.5)))
    found["optimizer"] = _option(settings["optimizer"])
    found["output_weights"] = settings["output_weights"]
    found["metric"] = metric and [metric.name, metric.maximize, _rounded([metric.fingerprint()])]
    found["init"] = init and [
        _digest(init.params),
        {n: _option(v) for n, v in init.particle.items()},
    ]
    by_cell = {particle.family.form["cell"]: particle for particle in examples}
    own = [
        p for cell, p in by_cell.items() if isinstance(cell, Cell) and cell not in BUILT_IN.values()
    ]
    found["cell"] = [_behaviour(particle, train) for particle in own] or None
    return json.loads(json.dumps(found, default=lambda number: number.item()))


def _format(identity: Record) -> int:
    """The oldest that can hold this search, so that an earlier release can still resume it."""
    space = identity["space"]
    has_choices = any(name in FORM or "options" in space[name] for name in space)
    is_new = any(identity[name] for name in _SINCE_FORMAT_2)
    return 2 if has_choices or is_new or not isinstance(identity["optimizer"], str) else 1


def _dimension(dimension: Dimension | Choice) -> Any:
    if isinstance(dimension, Choice):
        return {"options": list(map(_option, dimension.options))}
    return dataclasses.astuple(dimension)


def _option(value: Any) -> Any:
    if isinstance(value, Wiring):
        return _digest(value.synapses)
    return _rounded(optimizers.fingerprint(value)) if callable(value) else label(value)


def _behaviour(particle: Particle, train: Sequences) -> list[Any]:
    family, spec = particle.family, particle.spec(train.input_size, train.output_size)
    outputs = trial_folder.fingerprint(family, spec, None)
    return [family.name, family.form["cell"].hyperparameters, _rounded([np.abs(outputs).sum()])]


def _rounded(values: Iterable[float]) -> list[str]:
    """Coarsely enough for another machine to agree."""
    return [f"{float(value):.4g}" for value in values]


def _digest(arrays: PyTree) -> str:
    digest = hashlib.sha256()
    for path, array in jax.tree.leaves_with_path(arrays):
        digest.update(f"{jax.tree_util.keystr(path)}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
