"""Several layers of one family's cell in series, each of which reads the one before."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.hyperparameters import Catalogue
from liquidjax.networks.family import Family, Spec, Steps


@dataclasses.dataclass(frozen=True)
class StackSpec:
    """`depth` layers like `single`. Their weights are "layer_0", "layer_1" and so on."""

    single: Any  # The spec of any family that is not a stack.
    depth: int

    @property
    def input_size(self) -> int:
        return self.single.input_size

    @property
    def hidden_size(self) -> int:
        return self.single.hidden_size

    @property
    def output_size(self) -> int:
        return self.single.output_size

    @property
    def state_size(self) -> int:
        """The layers' states lie end to end."""
        return sum(layer.state_size for layer in self.layers.values())

    @property
    def layers(self) -> dict[str, Spec]:
        """Each layer's own spec. Only the last has a readout."""
        return {
            f"layer_{i}": dataclasses.replace(
                self.single,
                input_size=self.hidden_size if i else self.input_size,
                output_size=self.output_size if i == self.depth - 1 else None,
            )
            for i in range(self.depth)
        }


@dataclasses.dataclass(frozen=True)
class Stack(Family[StackSpec]):
    """The networks that have `depth` layers of `base`."""

    base: Family
    depth: int

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.base.name

    @property
    def hyperparameters(self) -> Catalogue:  # type: ignore[override]
        return self.base.hyperparameters

    @property
    def cell_form(self) -> dict[str, Any]:
        return self.base.form | {"layers": self.depth}

    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int) -> StackSpec:
        return StackSpec(self.base.spec(values, inputs, outputs), self.depth)

    def init(self, key: PRNGKeyArray, spec: StackSpec, traced: PyTree) -> PyTree:
        return {
            name: self.base.init(jax.random.fold_in(key, i), layer, traced[name])
            for i, (name, layer) in enumerate(spec.layers.items())
        }

    def unroll(
        self,
        spec: StackSpec,
        params: PyTree,
        traced: PyTree,
        x: Float[Array, "time tile features"],
        dt: Array | None,
        mask: Array | None,
        keys: Array | None,
    ) -> Float[Array, "time tile state"]:
        for i, (name, layer) in enumerate(spec.layers.items()):
            own = None if keys is None else jax.vmap(jax.random.fold_in, (0, None))(keys, i)
            states = self.base.unroll(layer, params[name], traced[name], x, dt, mask, own)
            if layer.output_size is None:
                x = self.base.readout(layer, params[name], states)
        return states

    def readout(self, spec: StackSpec, params: PyTree, states: Array) -> Array:
        name, layer = spec.layers.popitem()
        return self.base.readout(layer, params[name], states)

    def scan(
        self, spec: StackSpec, params: PyTree, traced: PyTree, state: Array, steps: Steps
    ) -> tuple[Array, Array]:
        after = []
        for name, layer in spec.layers.items():
            own, state = jnp.split(state, [layer.state_size])
            outputs, own = self.base.scan(layer, params[name], traced[name], own, steps)
            steps = steps._replace(x=outputs)
            after.append(own)
        return outputs, jnp.concatenate(after)

    def to_json(self, spec: StackSpec) -> dict[str, Any]:
        return self.base.to_json(spec.single)

    def from_json(self, record: Mapping[str, Any]) -> StackSpec:
        return StackSpec(self.base.from_json(record), self.depth)

    def kind(self, spec: StackSpec) -> Hashable:
        return self.base.kind(spec.single)

    def envelope(self, specs: Sequence[StackSpec], round_up: Callable[[int], int]) -> StackSpec:
        return StackSpec(self.base.envelope([spec.single for spec in specs], round_up), self.depth)

    def traced(self, envelope: StackSpec, specs: Sequence[StackSpec]) -> list[PyTree]:
        by_layer = {
            name: self.base.traced(layer, [spec.layers[name] for spec in specs])
            for name, layer in envelope.layers.items()
        }
        return [{name: by_layer[name][i] for name in by_layer} for i in range(len(specs))]

    def sizes(self, envelope: StackSpec, traced: PyTree) -> PyTree | None:
        sizes = {name: self.base.sizes(own, traced[name]) for name, own in envelope.layers.items()}
        return None if sizes["layer_0"] is None else sizes

    def trim(self, params: PyTree, spec: StackSpec) -> PyTree:
        return {name: self.base.trim(params[name], layer) for name, layer in spec.layers.items()}

    def widths(self, spec: StackSpec) -> tuple[int, ...]:
        return self.base.widths(spec.single)

    def shapes(self, spec: StackSpec) -> PyTree:
        return {name: self.base.shapes(layer) for name, layer in spec.layers.items()}

    def input_weights(self, spec: StackSpec) -> PyTree:
        return super().input_weights(spec) | {
            "layer_0": self.base.input_weights(spec.layers["layer_0"])
        }

    def size(self, spec: StackSpec) -> int:
        return sum(map(self.base.size, spec.layers.values()))

    def step_floats(self, spec: StackSpec) -> int:
        return sum(map(self.base.step_floats, spec.layers.values()))

    def unused(self, values: Mapping[str, Any]) -> Collection[str]:
        return self.base.unused(values)

    def check_dt(self, values: Sequence[Mapping[str, Any]], typical: float) -> None:
        self.base.check_dt(values, typical)
