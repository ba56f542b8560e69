"""What tells one search from another, so that only the same one resumes from a folder."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from liquidjax.errors import RunError
from liquidjax.networks.cfc_unpadded import Wiring
from liquidjax.search.space import Choice, Dimension
from liquidjax.store.records import Json
from liquidjax.swarm import losses, metrics, optimizers, probes
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.evaluation import USUAL_FORM
from liquidjax.swarm.forms import has_own_cell, label
from liquidjax.swarm.model import saved_name
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.quantiles import Quantiles
from liquidjax.swarm.training import Budget
from liquidjax.swarm.tuning.spaces import SearchSpace

Data = tuple[Sequences, Sequences | None]  # To train on, and to validate on.

_PLAIN = (
    *("mode", "epochs", "patience", "seed", "layout", "windows_per_epoch", "precision"),
    *("activation", "mixed_memory", "objective", "method", "scale", "outputs"),
)


class SearchDesign(NamedTuple):
    """Those arguments of a `Search` that decide which points it tries, and for how long."""

    particles: int
    neighbourhood: str
    prune: bool
    halving: bool
    start: Mapping[str, Any]


def of(
    design: SearchDesign,
    space: SearchSpace,
    swarm: Swarm,
    budget: Budget,
    data: Data,
    settings: Mapping[str, Any],
) -> Json:
    """All that decides the trials, as JSON would give it back."""
    train, loss, metric, init = data[0], swarm.loss, budget.metric, swarm.init
    settings = {**settings, **{n: v for n, v in USUAL_FORM.items() if settings[n] is None}}
    done, schedule, folds = (
        np.arange(0, budget.epochs, 0.5),
        settings["schedule"],
        settings["folds"],
    )
    found = design._asdict() | {name: settings[name] for name in _PLAIN}
    found |= {
        "start": {name: _option(value) for name, value in design.start.items()},
        "space": {name: _dimension(dimension) for name, dimension in space.dimensions.items()},
        "train": _digest(train.arrays),
        "validation": data[1] and _digest(data[1].arrays),
        "folds": list(map(str, folds)) if isinstance(folds, list | tuple) else folds,
        "loss": saved_name(loss)
        if isinstance(loss, str | Quantiles)
        else _rounded(losses.sample(loss, train, swarm.sizes[1])),
        "schedule": schedule and _rounded(map(schedule, done)),
        "optimizer": _option(settings["optimizer"]),
        "output_weights": swarm.output_weights,
        "metric": metric and [metric.name, metric.maximize],
        "init": init and [_digest(init.params), {n: _option(v) for n, v in init.particle.items()}],
        "cell": [_behaviour(particle, swarm) for particle in _of_own_cells(space)] or None,
    }
    if metric and metric.name not in metrics.OF_CLASSES:
        found["metric"].append(_rounded([metric.sample(swarm.sizes[1])]))
    return json.loads(json.dumps(found, default=lambda number: number.item()))


def as_it_began(data: Data, stored: Mapping[str, Any]) -> Data:
    """A search that began without a long table's blank rows goes on without them."""
    if not stored:
        return data
    train, validation = data
    without = train.without_blanks(), validation and validation.without_blanks()
    if without == data:
        return data
    digests = [part and _digest(part.arrays) for part in without]
    return without if digests == [stored.get("train"), stored.get("validation")] else data


def _dimension(dimension: Dimension | Choice) -> Any:
    if isinstance(dimension, Choice):
        return {"options": list(map(_option, dimension.options))}
    return dataclasses.astuple(dimension)


def _option(value: Any) -> Any:
    if isinstance(value, Wiring):
        return _digest(value.synapses)
    return _rounded(optimizers.sample(value)) if callable(value) else label(value)


def own_cells(space: SearchSpace, swarm: Swarm) -> dict[str, probes.Answers]:
    """What each of the user's cells computes. It is compared within rounding, by `check_cells`."""
    return {
        particle.family.name: probes.steps(particle.family, particle.spec(*swarm.sizes), None)
        for particle in _of_own_cells(space)
    }


def check_cells(
    stored: Mapping[str, probes.Answers], found: Mapping[str, probes.Answers], folder: object
) -> None:
    for name, answers in found.items():
        if probes.differ(stored.get(name), answers):
            raise RunError(
                f"{folder} holds a search that differs in: cell. The cell {name!r} has changed"
                " since it began. Give it as it was, or choose another workdir."
            )


def _of_own_cells(space: SearchSpace) -> list[Particle]:
    by_cell = {particle.family.form["cell"]: particle for particle in space.greatest}
    return [particle for particle in by_cell.values() if has_own_cell(particle.family)]


def _behaviour(particle: Particle, swarm: Swarm) -> list[Any]:
    family = particle.family
    outputs = probes.outputs(family, particle.spec(*swarm.sizes), None)
    return [family.name, family.form["cell"].hyperparameters, _rounded([np.abs(outputs).sum()])]


def _rounded(values: Iterable[Any]) -> list[str]:
    """Coarsely enough for another machine to agree."""
    return [f"{float(value):.4g}" for value in values]


def _digest(arrays: PyTree) -> str:
    digest = hashlib.sha256()
    for path, array in jax.tree.leaves_with_path(arrays):
        digest.update(f"{jax.tree_util.keystr(path)}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
