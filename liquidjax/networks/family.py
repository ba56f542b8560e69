"""All that the swarm needs to know of a model: a family of networks."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from liquidjax.hyperparameters import Table
from liquidjax.swarm.losses import Loss, mse, weighted_sum
from liquidjax.kernel.network import FusedNetwork
from liquidjax.swarm.sequences import Batch, Sequences

# One network's static description: a frozen dataclass with `input_size` and `hidden_size`.
Spec = Any
# One sequence's `x`, `dt` and `mask`.
Steps = tuple[
    Float[ArrayLike, "time features"], Float[ArrayLike, " time"], Bool[ArrayLike, " time"] | None
]


class Family(abc.ABC):
    """Networks of one form, which differ by their hyperparameters. A family must be hashable.

    A batch is compiled for one spec, its *envelope*. By default only equal specs share a batch. A
    family that can pad its networks with zeros overrides `kind`, `envelope`, `traced`, `sizes` and
    `trim`, so that unlike ones do. Every leaf of its weights is trained.
    """

    name: str
    hyperparameters: Table

    @property
    def form(self) -> dict[str, Any]:
        """What a particle sets to get this family."""
        return {"cell": self.name}

    @abc.abstractmethod
    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int) -> Spec:
        """The network that has these values of `hyperparameters`."""

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray, spec: Spec, traced: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def unroll(
        self,
        spec: Spec,
        params: PyTree,
        traced: PyTree,
        x: Float[Array, "time tile features"],
        dt: Float[Array, "time tile"] | None,
        mask: Bool[Array, "time tile"] | None,
        keys: Array | None,
    ) -> Float[Array, "time tile state"]:
        """The state after each step. A hidden step holds it. `keys` is None but in training."""

    @abc.abstractmethod
    def readout(
        self, spec: Spec, params: PyTree, states: Float[Array, "steps tile state"]
    ) -> Float[Array, "steps tile outputs"]: ...

    @abc.abstractmethod
    def from_json(self, record: Mapping[str, Any]) -> Spec: ...

    def to_json(self, spec: Spec) -> dict[str, Any]:
        return dataclasses.asdict(spec)

    def kind(self, spec: Spec) -> Hashable:
        """Networks of one kind fit in one envelope."""
        return spec

    def envelope(self, specs: Sequence[Spec], round_up: Callable[[int], int]) -> Spec:
        """The spec that holds them all, with each width rounded up to one that is compiled."""
        return specs[0]

    def traced(self, envelope: Spec, specs: Sequence[Spec]) -> list[PyTree]:
        """What sets each member of a batch apart from its envelope."""
        return [None] * len(specs)

    def sizes(self, envelope: Spec, traced: PyTree) -> PyTree | None:
        """How many elements of each tensor are not padding. None if all are."""
        return None

    def trim(self, params: PyTree, spec: Spec) -> PyTree:
        """Copies a network out of its envelope."""
        return params

    def is_fused(self, spec: Spec) -> bool:
        """Whether the CPU kernel can train this network."""
        return False

    def fused(self, spec: Spec, dtype: np.dtype) -> FusedNetwork:
        raise NotImplementedError

    def padded(self, params: PyTree, spec: Spec, envelope: Spec) -> PyTree:
        """The inverse of `trim`, in float64."""
        leaves, tree = jax.tree.flatten(self.shapes(envelope))
        ends = np.cumsum([leaf.size for leaf in leaves])

        def shaped(vector: np.ndarray) -> PyTree:
            parts = zip(np.split(vector, ends[:-1]), leaves, strict=True)
            return jax.tree.unflatten(tree, [part.reshape(leaf.shape) for part, leaf in parts])

        vector = np.zeros(ends[-1])
        jax.tree.map(vector.put, self.trim(shaped(np.arange(ends[-1])), spec), params)
        return shaped(vector)

    def widths(self, spec: Spec) -> tuple[int, ...]:
        return (spec.hidden_size,)

    def shapes(self, spec: Spec) -> PyTree:
        """Of the weights, without drawing them."""
        return _shapes(self, spec)

    def cost(self, spec: Spec) -> int:
        """The number of weights, which stands for the multiply-adds in one step."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes(spec)))

    def step_floats(self, spec: Spec) -> int:
        """The floats that training keeps for each step of each sequence."""
        return _residuals(self, spec)

    def unused(self, values: Mapping[str, Any]) -> Collection[str]:
        """The hyperparameters that have no effect, given any of these `values`."""
        return ()

    def check_data(self, values: Sequence[Mapping[str, Any]], train: Sequences) -> None:  # noqa: B027
        """Warns if networks with these values cannot suit the data."""

    def predict(
        self, spec: Spec, params: PyTree, x: Array, dt: Array | None, mask: Array | None
    ) -> Float[Array, "n time outputs"]:
        """For a network at its true size, with sequences first."""
        x, dt, mask = jax.tree.map(lambda array: array.swapaxes(0, 1), (x, dt, mask))
        states = self.unroll(spec, params, self.traced(spec, [spec])[0], x, dt, mask, None)
        return self.readout(spec, params, states).swapaxes(0, 1)

    def advance(
        self,
        spec: Spec,
        params: PyTree,
        traced: PyTree,
        state: Float[Array, " state"],
        steps: Steps,
    ) -> tuple[Float[Array, "time outputs"], Float[Array, " state"]]:
        """One sequence's outputs from `state` on, and its last state. A forecaster needs this."""
        raise NotImplementedError

    def time_constant(self, spec: Spec) -> float:
        """The longest that the network can have, or zero if its form sets no such bound."""
        return 0.0


@functools.lru_cache(maxsize=1024)
def _shapes(family: Family, spec: Spec) -> PyTree:
    [traced] = family.traced(spec, [spec])
    return jax.eval_shape(lambda: family.init(jax.random.key(0), spec, traced))


@functools.lru_cache(maxsize=1024)
def _residuals(family: Family, spec: Spec) -> int:
    """Twice what autodiff saves for one more step: each value, and its gradient."""
    [traced] = family.traced(spec, [spec])

    def saved(length: int) -> int:
        def pullback(params: PyTree) -> PyTree:
            x, keys = jnp.ones((length, 1, spec.input_size)), jax.random.key(0)[None]
            steps = x, x[..., 0], x[..., 0] > 0
            return jax.vjp(lambda p: family.unroll(spec, p, traced, *steps, keys), params)

        leaves = jax.tree.leaves(jax.eval_shape(pullback, family.shapes(spec)))
        return sum(math.prod(leaf.shape) for leaf in leaves)

    return 2 * (saved(3) - saved(2) + spec.input_size)


@dataclasses.dataclass(frozen=True)
class PaddedNetwork:
    """For the training loop: any network that fits `envelope`. Each target has the loss `cost`."""

    family: Family
    envelope: Spec
    keeps_outputs: bool = False
    cost: Loss = mse

    def init(self, key: PRNGKeyArray, traced: PyTree) -> PyTree:
        return self.family.init(key, self.envelope, traced)

    def sizes(self, traced: PyTree) -> PyTree | None:
        return self.family.sizes(self.envelope, traced)

    def loss(
        self, params: PyTree, frozen: None, traced: PyTree, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile labels outputs"] | None]:
        family, spec = self.family, self.envelope
        states = family.unroll(spec, params, traced, batch.x, batch.dt, batch.mask, keys)
        # Hidden steps hold the state, so the last state is the last visible one.
        outputs = family.readout(spec, params, states[-len(batch.y) :])
        total = weighted_sum(self.cost, outputs, batch.y, batch.weight)
        return total, outputs.swapaxes(0, 1) if self.keeps_outputs else None
