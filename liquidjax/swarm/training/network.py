"""A network as the training loop takes it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.networks import Family, Spec, Steps
from liquidjax.swarm.data.arrays import Batch
from liquidjax.swarm.losses import Loss, mse, weighted_sum

STRETCH = 256  # Validation takes a long sequence so many steps at a time, to bound its memory.


@dataclasses.dataclass(frozen=True)
class PaddedNetwork:
    """Any network that fits `envelope`. Each target has the loss `target_loss`."""

    family: Family
    envelope: Spec
    keeps_outputs: bool = False
    target_loss: Loss = mse

    def init(self, key: PRNGKeyArray, traced: PyTree) -> PyTree:
        return self.family.init(key, self.envelope, traced)

    def sizes(self, traced: PyTree) -> PyTree | None:
        return self.family.sizes(self.envelope, traced)

    def input_weights(self) -> PyTree:
        return self.family.input_weights(self.envelope)

    def loss(
        self, params: PyTree, frozen: PyTree, traced: PyTree, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile labels outputs"] | None]:
        traced = traced if frozen is None else (frozen, traced)
        outputs = self.outputs(params, traced, batch, keys, len(batch.y))
        total = weighted_sum(self.target_loss, outputs, batch.y, batch.weight)
        return total, outputs.swapaxes(0, 1) if self.keeps_outputs else None

    def outputs(
        self, params: PyTree, traced: PyTree, batch: Batch, keys: Array | None, last: int
    ) -> Float[Array, "last tile outputs"]:
        """At the `last` steps."""
        if keys is None and len(batch.x) > STRETCH:
            return self._by_stretches(params, traced, batch)[-last:]
        steps = Steps(batch.x, batch.dt, batch.mask)
        return self.family.outputs(self.envelope, params, traced, steps, keys, last)

    def _by_stretches(
        self, params: PyTree, traced: PyTree, batch: Batch
    ) -> Float[Array, "time tile outputs"]:
        length, tile = batch.x.shape[:2]

        def cut(array: Array) -> Array:
            widths = [(0, -length % STRETCH)] + [(0, 0)] * (array.ndim - 1)
            return jnp.pad(array, widths).reshape(-1, STRETCH, *array.shape[1:])

        run = functools.partial(self.family.run, self.envelope, params, traced)
        run_tile = jax.vmap(run, in_axes=(0, 1), out_axes=(1, 0))
        state = jnp.zeros((tile, self.family.state_size(self.envelope)))
        stretches = jax.tree.map(cut, Steps(batch.x, batch.dt, batch.mask))
        _, outputs = jax.lax.scan(lambda *given: run_tile(*given)[::-1], state, stretches)
        return jax.lax.collapse(outputs, 0, 2)[:length]
