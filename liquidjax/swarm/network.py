"""The CfC as a model for the training loop: any network that fits inside an envelope."""

import dataclasses
from typing import NamedTuple

import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from liquidjax import cfc
from liquidjax.cfc.cell import Dials, unroll_dialled
from liquidjax.cfc.parameters import Params, init_padded
from liquidjax.swarm.sequences import Batch


class Settings(NamedTuple):
    """What sets one member apart from the envelope."""

    width: Int[Array, ""] | int
    dials: Dials

    @classmethod
    def of(cls, spec: cfc.Spec) -> "Settings":
        return cls(spec.hidden_size, Dials.of(spec))


@dataclasses.dataclass(frozen=True)
class PaddedNetwork:
    """A CfC under mean squared error, padded to `envelope`."""

    envelope: cfc.Spec
    keeps_outputs: bool = False

    def init(self, key: PRNGKeyArray, settings: Settings) -> Params:
        return init_padded(key, self.envelope, settings.width, settings.dials.backbone_depth)

    def loss(
        self, params: Params, frozen: None, settings: Settings, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile labels outputs"] | None]:
        def states(x: Array, dt: Array | None, mask: Array | None, key: Array | None) -> Array:
            return unroll_dialled(self.envelope, settings.dials, params, x, dt, mask, key=key)[0]

        hidden = jax.vmap(states, (1, 1, 1, 0), 1)(batch.x, batch.dt, batch.mask, keys)
        # Hidden steps hold the state, so the last state is the last visible one.
        outputs = cfc.readout(self.envelope, params, hidden[-len(batch.y) :])
        loss = (batch.weight * ((outputs - batch.y) ** 2).mean(axis=-1)).sum()
        return loss, outputs.swapaxes(0, 1) if self.keeps_outputs else None
