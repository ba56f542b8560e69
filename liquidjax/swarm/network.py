"""The CfC as a model for the training loop: any network that fits inside an envelope."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from liquidjax import cfc
from liquidjax.cfc import cell
from liquidjax.cfc.cell import Dials
from liquidjax.cfc.parameters import Params, init_padded, shapes
from liquidjax.swarm.recurrence import Conditions, states
from liquidjax.swarm.sequences import Batch


class Settings(NamedTuple):
    """What sets one member apart from the envelope."""

    width: Int[Array, ""] | int
    dials: Dials

    @classmethod
    def of(cls, spec: cfc.Spec, skips_layers: bool) -> "Settings":
        """`skips_layers` says whether any member of the group is shallower than the envelope."""
        depth = spec.backbone_depth if skips_layers else None
        return cls(spec.hidden_size, Dials.of(spec)._replace(backbone_depth=depth))


@dataclasses.dataclass(frozen=True)
class PaddedNetwork:
    """A CfC under mean squared error, padded to `envelope`."""

    envelope: cfc.Spec
    keeps_outputs: bool = False

    def init(self, key: PRNGKeyArray, settings: Settings) -> Params:
        depth = settings.dials.backbone_depth
        depth = self.envelope.backbone_depth if depth is None else depth
        return init_padded(key, self.envelope, settings.width, depth)

    def sizes(self, settings: Settings) -> dict[str, dict[str, Int[Array, ""] | int]]:
        """How many elements of each tensor are not padding."""
        # An axis that differs between a network of one unit and one of two grows with the width.
        one, two = (shapes(dataclasses.replace(self.envelope, hidden_size=n)) for n in (1, 2))

        def size(narrow: tuple[int, ...], wide: tuple[int, ...]) -> Int[Array, ""] | int:
            axes = zip(narrow, wide, strict=True)
            return math.prod(n if n == other else n * settings.width for n, other in axes)

        return jax.tree.map(size, one, two, is_leaf=lambda node: isinstance(node, tuple))

    def loss(
        self, params: Params, frozen: None, settings: Settings, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile labels outputs"] | None]:
        envelope, dials = self.envelope, settings.dials
        x, moments = cell.hide(batch.x, jnp.ones(()) if batch.dt is None else batch.dt, batch.mask)
        draw = functools.partial(cell.dropout_gains, envelope, dials.dropout)
        gains = draw(None)[:, None] if keys is None else jax.vmap(draw, out_axes=1)(keys)
        layers = {name: params[name] for name in params if name != "readout"}
        hidden = states(envelope, layers, x, Conditions(dials, gains, moments))
        # Hidden steps hold the state, so the last state is the last visible one.
        outputs = cfc.readout(envelope, params, hidden[-len(batch.y) :])
        loss = (batch.weight * ((outputs - batch.y) ** 2).mean(axis=-1)).sum()
        return loss, outputs.swapaxes(0, 1) if self.keeps_outputs else None
