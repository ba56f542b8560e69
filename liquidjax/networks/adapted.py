"""The low-rank adapters of an average of networks, as a family."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax import lora
from liquidjax.errors import COUNT
from liquidjax.hyperparameters import Hyperparameter
from liquidjax.lora.adapter import Adapter, pad
from liquidjax.networks.family import Family, Spec, Steps

_COMPANION = "companion_"


def together(each: Sequence[PyTree]) -> PyTree:
    """An average's weights: the first network's layers, and the others' as "companion_0" on."""
    first, *others = each
    return first | {f"{_COMPANION}{i}": params for i, params in enumerate(others)}


def by_network(params: PyTree) -> list[PyTree]:
    """Undoes `together`."""
    first = {name: layer for name, layer in params.items() if not name.startswith(_COMPANION)}
    return [first, *(params[f"{_COMPANION}{i}"] for i in range(len(params) - len(first)))]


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
        starts = (pad(self.starts[spec.start or 0], envelope.rank) for spec in specs)
        return list(map(Start, starts, map(self.scales, specs)))

    def scales(self, spec: AdapterSpec) -> dict[str, float]:
        """Each target's `s`."""
        return {path: factors.scale for path, factors in self.starts[spec.start or 0].items()}

    def shapes(self, spec: AdapterSpec) -> Adapter:
        [start], dtype = self.traced(spec, [spec]), jax.dtypes.canonicalize_dtype(float)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), start.factors)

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


def _widened(tree: PyTree) -> PyTree:
    """The loop works in JAX's default float, which need not be the one that was stored."""
    return jax.tree.map(lambda leaf: leaf.astype(float), tree)
