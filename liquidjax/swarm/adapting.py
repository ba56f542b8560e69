"""The adapter trainer: a low-rank update of a trained model, on any sequences."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from liquidjax import lora, machine
from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.kernel import library
from liquidjax.kernel.first_weights import Key
from liquidjax.kernel.network import is_implemented
from liquidjax.lora.adapter import Adapter, Factors, check_fit, trim
from liquidjax.lora.paths import Targets, by_path
from liquidjax.networks.adapted import Adapted
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.evaluation import set_up, with_defaults
from liquidjax.swarm.model import Model
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import Observer
from liquidjax.swarm.trial import Trial


def adapt(
    trial: Trial | Model,
    train: Sequences,
    validation: Sequences | None,
    *,
    rank: int | Sequence[int] = 4,
    alpha: float | None = None,
    targets: Targets = None,
    start: Adapter | None = None,
    observe: Observer | None = None,
    **settings: Any,
) -> Trial:
    """Trains a low-rank update of a model's weights, which themselves stay as they are.

    Each rank is tried at each learning rate, side by side, and validation picks the best.

    Args:
        trial: A trial with weights, or a model of any cells. An average is adapted as a whole.
        train: The sequences to adapt to.
        validation: The sequences that pick the best epoch, rank and rate. Without any, the last
            epoch is kept.
        rank: As for `lora.init`, or several to choose from.
        alpha, targets: As for `lora.init`. By default every matrix is adapted.
        start: An adapter to train further, which keeps its own rank, alpha and targets.
        observe: As for `evaluate`.
        **settings: Keywords of `evaluate`, and hyperparameters such as `batch_size`. The latter
            default to a trial's own. There may be several of `learning_rate`.

    Returns:
        A trial whose `adapter` is the update, and whose `model` has it merged in.

    Examples:
        >>> x = np.random.default_rng(1).normal(size=(100, 10, 2))
        >>> train, validation = swarm.Sequences(x, 2 * x.cumsum(axis=1)).split(0.2)
        >>> model = swarm.load("models/sums")
        >>> adapted = swarm.adapt(model, train, validation, rank=2, epochs=5).model
        >>> adapted.score(validation) < model.score(validation)
        True
    """
    if not isinstance(trial, Trial | Model) or "init" in settings:
        raise ConfigError("adapt takes a trial or a model as its first argument.")
    model = trial.require_model() if isinstance(trial, Trial) else trial
    train, validation = (
        model.matched(train),
        None if validation is None else model.matched(validation),
    )
    if start is not None:
        _check_start(start, model)
    if not model.has_memory and train.length > 1:
        raise DataError("This model has no memory, so adapt it on sequences of one step.")
    if model.scaling is not None:
        train, validation = model.prescaled(train), validation and model.prescaled(validation)

    is_one = isinstance(trial, Trial) and len(model.networks) == 1
    catalogue = Particle.catalogue(model.networks[0].family if is_one else Adapted(()))
    own = {name: settings.pop(name) for name in catalogue if name in settings and name != "seed"}
    rates = [{"learning_rate": rate} for rate in _several(own.pop("learning_rate", ()))] or [{}]
    if settings.get("loss") is None:
        settings = {"output_weights": model.output_weights} | settings | {"loss": model.loss}
    settings = {"layout": _usual_layout(model, settings.get("backend", "auto"))} | settings
    settings = with_defaults(settings) | {"init": trial if is_one else None}
    parser, swarm, budget = set_up(train, validation, settings, frozen=model)
    particles = [parser.particle(own | rate) for rate in rates]
    if is_one:  # Its dropout or its time constants may have been changed.
        swarm.warn_of_slips(particles, budget)
        swarm.check_init(particles)
        network = dataclasses.replace(model.networks[0], spec=particles[0].spec(*swarm.sizes))
        model = dataclasses.replace(model, networks=(network,))
    model = dataclasses.replace(model, loss=swarm.loss, output_weights=swarm.output_weights)

    seed, backend = particles[0]["seed"], swarm.plan.backend
    starts = [start] if start else _draw(model.params, rank, alpha, targets, seed, backend)
    family = Adapted(tuple((n.family, n.spec) for n in model.networks), tuple(starts))
    members = [(number, particle) for number in range(len(starts)) for particle in particles]
    if len(members) > 1 and validation is None and settings["folds"] is None:
        raise ConfigError("Choosing among ranks or rates needs validation. Give some, or folds=.")
    adapting = [_adapting(particle, family, number) for number, particle in members]

    def merged(found: Trial, particle: Particle) -> Trial:
        first, adapter = model.networks[0], found.params
        return dataclasses.replace(
            found,
            hyperparameters=particle.hyperparameters
            if is_one
            else _cell(model) | _training(particle),
            family=first.family,
            spec=first.spec,
            adapter=adapter,
            model=adapter
            and model.with_params(jax.device_get(lora.merge(model.params, adapter)[0])),
            folds=(),
        )

    found = swarm.evaluate(adapting, budget, observe).values()
    candidates = tuple(map(merged, found, (particle for _, particle in members)))
    return dataclasses.replace(min(candidates, key=budget.rank), candidates=candidates)


def _usual_layout(model: Model, backend: str) -> str:
    """In JAX, all the candidates are one batch. That layout would pass the CPU kernel over."""
    suits_kernel = all(is_implemented(network.family) for network in model.networks)
    if suits_kernel and backend == "auto" and not machine.has_accelerator():
        with contextlib.suppress(ConfigError):
            library.load(jax.dtypes.canonicalize_dtype(float))
            return "auto"
    return "single"


def _check_start(start: Adapter, model: Model) -> None:
    is_adapter = isinstance(start, Mapping) and all(isinstance(f, Factors) for f in start.values())
    if not (is_adapter and start):
        raise ConfigError("start is an adapter, such as the .adapter of what adapt returned.")
    weights = by_path(model.params)
    for path, factors in start.items():
        check_fit(path, factors, weights.get(path))


def _adapting(particle: Particle, family: Adapted, start: int) -> Particle:
    return Particle(family, _training(particle) | {"start": start}, particle.optimizer)


def _training(particle: Particle) -> dict[str, Any]:
    own = particle.family.hyperparameters
    return {name: value for name, value in particle.values.items() if name not in own}


def _cell(model: Model) -> dict[str, Any]:
    """The hyperparameters that shape its network, if it has only one."""
    first, *others = model.networks
    names = () if others else first.family.hyperparameters
    return {name: value for name, value in first.hyperparameters.items() if name in names}


def _several(given: Any) -> list:
    return list(given) if isinstance(given, list | tuple) or np.ndim(given) else [given]


def _draw(
    weights: PyTree,
    rank: int | Sequence[int],
    alpha: float | None,
    targets: Targets,
    seed: int,
    backend: str,
) -> list[Adapter]:
    """A new adapter of each rank."""
    for each in (ranks := _several(rank)) or [None]:
        check_number("rank", each, whole=True, at_least=1)
    if alpha is not None:
        check_number("alpha", alpha, above=0)
    if backend == "native":
        key: Any = Key.of(seed, jax.dtypes.canonicalize_dtype(float))
        widest = lora.init(key, weights, max(ranks), targets=targets)
    else:
        leaves, tree = jax.tree.flatten(weights)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        targets = tuple(targets) if isinstance(targets, list) else targets
        widest = jax.device_get(_first_factors(seed, tree, shapes, max(ranks), targets))
    return [trim(widest, each, alpha or each) for each in ranks]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _first_factors(seed: int, tree: Any, shapes: tuple, rank: int, targets: Targets) -> Adapter:
    """One program, where `lora.init` alone would compile a dozen."""
    return lora.init(jax.random.key(seed), jax.tree.unflatten(tree, shapes), rank, targets=targets)
