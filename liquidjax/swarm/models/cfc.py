"""The CfC as a model for the training loop: any network that fits inside an envelope."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax import cfc
from liquidjax.cfc import cell
from liquidjax.cfc.cell import TracedSpec
from liquidjax.cfc.layers import Size, shapes
from liquidjax.cfc.parameters import Params, init_padded
from liquidjax.swarm.losses import Loss, mse
from liquidjax.swarm.models.cfc_gradient import Conditions, states
from liquidjax.swarm.sequences import Batch


class MemberShape(NamedTuple):
    """What sets one member apart from the envelope."""

    hidden_size: Size
    backbone_size: Size
    traced: TracedSpec

    @classmethod
    def of(cls, spec: cfc.Spec, skips_layers: bool) -> "MemberShape":
        """`skips_layers` says whether any member of the group is shallower than the envelope."""
        traced = TracedSpec.of(spec)._replace(
            backbone_depth=spec.backbone_depth if skips_layers else None
        )
        return cls(spec.hidden_size, spec.backbone_size, traced)


@dataclasses.dataclass(frozen=True)
class PaddedNetwork:
    """A CfC padded to `envelope`, in which each target has the loss `cost`."""

    envelope: cfc.Spec
    keeps_outputs: bool = False
    cost: Loss = mse

    def init(self, key: PRNGKeyArray, settings: MemberShape) -> Params:
        hidden, width, traced = settings
        return init_padded(key, self.envelope, hidden, traced.backbone_depth, width)

    def sizes(self, settings: MemberShape) -> dict[str, dict[str, Size]]:
        """How many elements of each tensor are not padding."""
        true = shapes(self.envelope, settings.hidden_size, settings.backbone_size)
        return jax.tree.map(math.prod, true, is_leaf=lambda node: isinstance(node, tuple))

    def loss(
        self, params: Params, frozen: None, settings: MemberShape, batch: Batch, keys: Array | None
    ) -> tuple[Float[Array, ""], Float[Array, "tile labels outputs"] | None]:
        envelope, traced = self.envelope, settings.traced
        x, timings = cell.hide(batch.x, jnp.ones(()) if batch.dt is None else batch.dt, batch.mask)
        draw = functools.partial(cell.dropout_gains, envelope, traced.dropout)
        gains = draw(None)[:, None] if keys is None else jax.vmap(draw, out_axes=1)(keys)
        layers = {name: params[name] for name in params if name != "readout"}
        after = states(envelope, layers, x, Conditions(traced, gains, timings))
        # Hidden steps hold the state, so the last state is the last visible one.
        outputs = cfc.readout(envelope, params, cell.output(envelope, after[-len(batch.y) :]))
        costs = self._costs(outputs, batch)
        return (batch.weight * costs).sum(), outputs.swapaxes(0, 1) if self.keeps_outputs else None

    def _costs(self, outputs: Array, batch: Batch) -> Float[Array, "labels tile"]:
        if self.cost is mse:
            return mse(outputs, batch.y)
        # Another loss may be NaN at a target that does not count, and zero times NaN is NaN.
        counts = batch.weight > 0
        costs = self.cost(jnp.where(counts[..., None], outputs, 0), batch.y)
        return jnp.where(counts, costs, 0)
