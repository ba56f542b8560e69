"""All that the swarm needs to know of a model: a family of networks."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from liquidjax.hyperparameters import Catalogue


class Spec(Protocol):
    """One network's sizes and constants, as a frozen dataclass. For a CfC it is a `cfc.Spec`.

    Attributes:
        input_size, hidden_size, output_size: The numbers of its features, units and outputs.
        state_size: The length of its state, which for an LSTM is twice its units.
    """

    def __hash__(self) -> int: ...

    @property
    def input_size(self) -> int: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def output_size(self) -> int | None: ...

    @property
    def state_size(self) -> int: ...


POOLINGS = ("last", "mean")
OwnSpec = TypeVar("OwnSpec", bound=Spec)


class Steps(NamedTuple):
    """The inputs of one sequence, or of several."""

    x: Float[ArrayLike, "*n time features"]
    dt: Float[ArrayLike, "*n time"] | None = None
    mask: Bool[ArrayLike, "*n time"] | None = None


@dataclasses.dataclass(frozen=True)
class Family(abc.ABC, Generic[OwnSpec]):
    """Networks of one form, which differ by their hyperparameters. A family must be hashable.

    A batch is compiled for one spec, its *envelope*. By default only equal specs share a batch. A
    family that can pad its networks with zeros overrides `kind`, `envelope`, `traced`, `sizes` and
    `trim`, so that unlike ones do. Every leaf of its weights is trained.

    Attributes:
        pooling: What is read out: the "last" state, or the "mean" of the visible ones so far.
    """

    name: ClassVar[str]
    hyperparameters: ClassVar[Catalogue]
    pooling: str = dataclasses.field(default="last", kw_only=True)

    @property
    def form(self) -> dict[str, Any]:
        """What a particle sets to get this family."""
        return self.cell_form | ({"pooling": self.pooling} if self.is_pooled else {})

    @property
    def cell_form(self) -> dict[str, Any]:
        return {"cell": self.name}

    @property
    def is_pooled(self) -> bool:
        return self.pooling == "mean"

    @abc.abstractmethod
    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int) -> OwnSpec:
        """The network that has these values of `hyperparameters`."""

    @abc.abstractmethod
    def init(self, key: PRNGKeyArray, spec: OwnSpec, traced: PyTree) -> PyTree: ...

    @abc.abstractmethod
    def unroll(
        self,
        spec: OwnSpec,
        params: PyTree,
        traced: PyTree,
        x: Float[Array, "time tile features"],
        dt: Float[Array, "time tile"] | None,
        mask: Bool[Array, "time tile"] | None,
        keys: Array | None,
    ) -> Float[Array, "time tile state"]:
        """For training: each step's state, from zero. Validation has no `keys` for dropout."""

    @abc.abstractmethod
    def readout(
        self, spec: OwnSpec, params: PyTree, states: Float[Array, "steps tile state"]
    ) -> Float[Array, "steps tile outputs"]: ...

    def scan(
        self, spec: OwnSpec, params: PyTree, traced: PyTree, state: Array, steps: Steps
    ) -> tuple[Float[Array, "time outputs"], Float[Array, " state"]]:
        """One sequence's outputs from `state` on, and its last state, without any pooling."""
        raise NotImplementedError(f"A network of {self.name!r} is only ever trained.")

    def outputs(
        self, spec: OwnSpec, params: PyTree, traced: PyTree, steps: Steps, keys: Any, last: int
    ) -> Float[Array, "last tile outputs"]:
        """For training: the outputs at the `last` steps, which are given time first."""
        x, dt, mask = cast(Any, steps)
        states = self.unroll(spec, params, traced, x, dt, mask, keys)
        if not self.is_pooled:  # Hidden steps hold the state, so the last is the last visible one.
            return self.readout(spec, params, states[-last:])
        visible = jnp.ones(states.shape[:2]) if steps.mask is None else jnp.asarray(steps.mask)
        visible = visible.astype(states.dtype)[..., None]
        add_up = functools.partial(jnp.sum, keepdims=True) if last == 1 else jnp.cumsum
        means = add_up(visible * states, axis=0) / jnp.maximum(add_up(visible, axis=0), 1)
        return self.readout(spec, params, means)

    def state_size(self, spec: OwnSpec) -> int:
        """With pooling, the state ends with the count of the steps and their outputs' mean."""
        return spec.state_size + (1 + (spec.output_size or 0)) * self.is_pooled

    def run(
        self, spec: OwnSpec, params: PyTree, traced: PyTree, state: Array, steps: Steps
    ) -> tuple[Float[Array, "time outputs"], Float[Array, " state"]]:
        """`scan`, and then any pooling. Every forecast is this."""
        if not self.is_pooled:
            return self.scan(spec, params, traced, state, steps)
        own, pooled = jnp.split(state, [spec.state_size])
        outputs, own = self.scan(spec, params, traced, own, steps)
        visible = jnp.ones(len(outputs)) if steps.mask is None else jnp.asarray(steps.mask)
        means, pooled = running_mean(outputs, visible, pooled)
        return means, jnp.concatenate([own, pooled])

    def input_weights(self, spec: OwnSpec) -> PyTree:
        """For each tensor, whether it is a matrix that reads the inputs."""
        return jax.tree.map(lambda _: False, self.shapes(spec))

    def from_json(self, record: Mapping[str, Any]) -> OwnSpec:
        raise NotImplementedError(f"A network of {self.name!r} is only ever trained.")

    def to_json(self, spec: OwnSpec) -> dict[str, Any]:
        return dataclasses.asdict(spec)  # type: ignore[call-overload]

    def kind(self, spec: OwnSpec) -> Hashable:
        """Networks of one kind fit in one envelope."""
        return spec

    def envelope(self, specs: Sequence[OwnSpec], round_up: Callable[[int], int]) -> OwnSpec:
        """The spec that holds them all, with each width rounded up to one that is compiled."""
        return specs[0]

    def traced(self, envelope: OwnSpec, specs: Sequence[OwnSpec]) -> list[PyTree]:
        """What sets each member of a batch apart from its envelope."""
        return [None] * len(specs)

    def sizes(self, envelope: OwnSpec, traced: PyTree) -> PyTree | None:
        """How many elements of each tensor are not padding. None if all are."""
        return None

    def trim(self, params: PyTree, spec: OwnSpec) -> PyTree:
        """Copies a network out of its envelope."""
        return params

    def padded(self, params: PyTree, spec: OwnSpec, envelope: OwnSpec) -> PyTree:
        """The inverse of `trim`, in float64."""
        leaves, tree = jax.tree.flatten(self.shapes(envelope))
        ends = np.cumsum([leaf.size for leaf in leaves])

        def shaped(vector: np.ndarray) -> PyTree:
            parts = zip(np.split(vector, ends[:-1]), leaves, strict=True)
            return jax.tree.unflatten(tree, [part.reshape(leaf.shape) for part, leaf in parts])

        vector = np.zeros(ends[-1])
        jax.tree.map(vector.put, self.trim(shaped(np.arange(ends[-1])), spec), params)
        return shaped(vector)

    def widths(self, spec: OwnSpec) -> tuple[int, ...]:
        return (spec.hidden_size,)

    def shapes(self, spec: OwnSpec) -> PyTree:
        """Of the weights, without drawing them."""
        return _shapes(self, spec)

    def size(self, spec: OwnSpec) -> int:
        """The number of weights, which stands for the multiply-adds in one step."""
        return _size(self, spec)

    def step_floats(self, spec: OwnSpec) -> int:
        """The floats that training keeps for each step of each sequence."""
        return _residuals(self, spec)

    def unused(self, values: Mapping[str, Any]) -> Collection[str]:
        """The hyperparameters that have no effect, given any of these `values`."""
        return ()

    def check_dt(self, values: Sequence[Mapping[str, Any]], typical: float) -> None:
        """Warns if any of these values cannot suit steps that are `typical` apart."""

    def time_constant(self, spec: OwnSpec) -> float:
        """The longest that the network can have, or zero if its form sets no such bound."""
        return 0.0


def running_mean(
    outputs: Float[Any, "*n time outputs"],
    visible: Bool[Any, "*n time"],
    pooled: Float[Any, "*n 1+outputs"],
) -> tuple[Float[Any, "*n time outputs"], Float[Any, "*n 1+outputs"]]:
    """The mean of the visible outputs so far, in JAX or NumPy, and what is `pooled` after them.

    That is the count of the steps, and then their mean. The readout is linear, so the mean of the
    outputs is the output of the mean.
    """
    xp = np if isinstance(outputs, np.ndarray) else jnp
    count, mean = xp.split(pooled[..., None, :], [1], axis=-1)
    visible = visible.astype(outputs.dtype)[..., None]
    counts = count + visible.cumsum(axis=-2)
    means = mean + (visible * (outputs - mean)).cumsum(axis=-2) / counts.clip(min=1)
    return means, xp.concatenate([counts[..., -1, :], means[..., -1, :]], axis=-1)


@functools.lru_cache(maxsize=1024)
def _shapes(family: Family, spec: Spec) -> PyTree:
    [traced] = family.traced(spec, [spec])
    return jax.eval_shape(lambda: family.init(jax.random.key(0), spec, traced))


@functools.lru_cache(maxsize=1024)
def _size(family: Family, spec: Spec) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(family.shapes(spec)))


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
