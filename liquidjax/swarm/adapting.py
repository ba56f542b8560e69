"""The adapter trainer: a low-rank update of a trained model, on any sequences."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax import lora
from liquidjax.errors import COUNT, ConfigError, DataError, check_number
from liquidjax.hyperparameters import Hyperparameter
from liquidjax.lora.adapter import Adapter, Factors, check_fit, pad, trim
from liquidjax.lora.paths import Targets, by_path
from liquidjax.networks import Family, Spec, Steps
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.evaluation import set_up, with_defaults
from liquidjax.swarm.model import Model, by_network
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

    Each rank is tried at each learning rate, all in one batch, and validation picks the best.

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
    settings = with_defaults({"layout": "single"} | settings) | {"init": trial if is_one else None}
    parser, swarm, budget = set_up(train, validation, settings, frozen=model)
    particles = [parser.particle(own | rate) for rate in rates]
    if is_one:  # Its dropout or its time constants may have been changed.
        swarm.warn_of_slips(particles, budget)
        swarm.check_init(particles)
        network = dataclasses.replace(model.networks[0], spec=particles[0].spec(*swarm.sizes))
        model = dataclasses.replace(model, networks=(network,))
    model = dataclasses.replace(model, loss=swarm.loss, output_weights=swarm.output_weights)

    starts = [start] if start else _draw(model.params, rank, alpha, targets, particles[0]["seed"])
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


class Start(NamedTuple):
    """What sets one member apart: its first factors, padded, and each target's scale."""

    factors: Adapter
    scales: dict[str, float]


@dataclasses.dataclass(frozen=True)
class AdapterSpec:
    """One of a family's `starts`, by its place. Their envelope has none."""

    start: int | None
    rank: int
    input_size: int
    output_size: int
    hidden_size = state_size = 0


@dataclasses.dataclass(frozen=True)
class Adapted(Family[AdapterSpec]):
    """The adapters of an average of `networks`, whose own weights are frozen.

    Every array reaches a program as a traced value, so like models share one whatever they hold.
    """

    networks: tuple[tuple[Family, Spec], ...]
    starts: tuple[Adapter, ...] = dataclasses.field(default=(), compare=False)

    name = "adapter"
    hyperparameters = {"start": Hyperparameter(0, None, COUNT | {"at_least": 0})}  # noqa: RUF012

    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int) -> AdapterSpec:
        rank = max(factors.rank for factors in self.starts[values["start"]].values())
        return AdapterSpec(values["start"], rank, inputs, outputs)

    def kind(self, spec: AdapterSpec) -> Hashable:
        return None

    def envelope(self, specs: Sequence[AdapterSpec], round_up: Callable) -> AdapterSpec:
        return dataclasses.replace(specs[0], start=None, rank=max(spec.rank for spec in specs))

    def traced(self, envelope: AdapterSpec, specs: Sequence[AdapterSpec]) -> list[Start]:
        starts = (self.starts[spec.start or 0] for spec in specs)
        return [
            Start(pad(start, envelope.rank), {path: f.scale for path, f in start.items()})
            for start in starts
        ]

    def init(self, key: PRNGKeyArray, spec: AdapterSpec, start: Start) -> Adapter:
        return _widened(start.factors)

    def unroll(
        self,
        spec: AdapterSpec,
        adapter: Adapter,
        traced: PyTree,
        x: Array,
        dt: Any,
        mask: Any,
        keys: Any,
    ) -> Float[Array, "time tile outputs"]:
        """The networks' mean outputs, since their readouts are adapted too."""
        outputs = [
            family.outputs(own, weights, constants, Steps(x, dt, mask), keys, len(x))
            for family, own, weights, constants in self._merged(adapter, traced)
        ]
        return jnp.stack(outputs).mean(axis=0)

    def readout(self, spec: AdapterSpec, params: PyTree, states: Array) -> Array:
        return states

    def state_size(self, spec: AdapterSpec) -> int:
        return sum(family.state_size(own) for family, own in self.networks)

    def run(
        self, spec: AdapterSpec, params: Adapter, traced: PyTree, state: Array, steps: Steps
    ) -> tuple[Array, Array]:
        outputs, after = [], []
        for family, own, weights, constants in self._merged(params, traced):
            before, state = jnp.split(state, [family.state_size(own)])
            found, last = family.run(own, weights, constants, before, steps)
            outputs.append(found)
            after.append(last)
        return jnp.stack(outputs).mean(axis=0), jnp.concatenate(after)

    def _merged(
        self, adapter: Adapter, traced: PyTree
    ) -> list[tuple[Family, Spec, PyTree, PyTree]]:
        """Each network's family, spec, adapted weights and constants.

        `W + s A B` is formed once for a tile, which costs less than two more products at each step.
        """
        frozen, start = traced
        weights = _widened(frozen)
        for path, scale in start.scales.items():
            weights = lora.apply(weights, {path: adapter[path]}, scale)
        return [
            (family, own, params, family.traced(own, [own])[0])
            for (family, own), params in zip(self.networks, by_network(weights), strict=True)
        ]

    def trim(self, params: Adapter, spec: AdapterSpec) -> Adapter:
        """Each target at its own rank, and with its own settings."""
        return {
            path: dataclasses.replace(
                first,
                a=params[path].a[:, : first.rank].astype(first.a.dtype),
                b=params[path].b[: first.rank].astype(first.b.dtype),
            )
            for path, first in self.starts[spec.start or 0].items()
        }

    def widths(self, spec: AdapterSpec) -> tuple[int, ...]:
        return (max(max(family.widths(own)) for family, own in self.networks),)

    def size(self, spec: AdapterSpec) -> int:
        return sum(family.size(own) for family, own in self.networks)

    def step_floats(self, spec: AdapterSpec) -> int:
        return sum(family.step_floats(own) for family, own in self.networks)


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
    weights: PyTree, rank: int | Sequence[int], alpha: float | None, targets: Targets, seed: int
) -> list[Adapter]:
    """A new adapter of each rank."""
    for each in (ranks := _several(rank)) or [None]:
        check_number("rank", each, whole=True, at_least=1)
    if alpha is not None:
        check_number("alpha", alpha, above=0)
    leaves, tree = jax.tree.flatten(weights)
    shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    targets = tuple(targets) if isinstance(targets, list) else targets
    widest = jax.device_get(_first_factors(seed, tree, shapes, max(ranks), targets))
    return [trim(widest, each, alpha or each) for each in ranks]


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _first_factors(seed: int, tree: Any, shapes: tuple, rank: int, targets: Targets) -> Adapter:
    """One program, where `lora.init` alone would compile a dozen."""
    return lora.init(jax.random.key(seed), jax.tree.unflatten(tree, shapes), rank, targets=targets)


def _widened(tree: PyTree) -> PyTree:
    """The loop works in JAX's default float, which need not be the one that was stored."""
    return jax.tree.map(lambda leaf: leaf.astype(float), tree)
