"""A network as the training loop takes it."""

import dataclasses

from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.networks import Family, Spec
from liquidjax.swarm.losses import Loss, mse, weighted_sum
from liquidjax.swarm.sequences import Batch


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

    def loss(
        self, params: PyTree, frozen: PyTree, traced: PyTree, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile labels outputs"] | None]:
        family, spec = self.family, self.envelope
        traced = traced if frozen is None else (frozen, traced)
        states = family.unroll(spec, params, traced, batch.x, batch.dt, batch.mask, keys)
        # Hidden steps hold the state, so the last state is the last visible one.
        outputs = family.readout(spec, params, states[-len(batch.y) :])
        total = weighted_sum(self.target_loss, outputs, batch.y, batch.weight)
        return total, outputs.swapaxes(0, 1) if self.keeps_outputs else None
