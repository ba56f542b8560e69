"""Networks of unlike forms in one batch, each of which takes its own by a traced switch.

Every member then does the pointwise arithmetic of every form. That suits an accelerator, where a
second batch would be a second program, and as long a chain of tiny steps again.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from liquidjax.networks import CfC, Family, Stack
from liquidjax.networks.family import running_mean
from liquidjax.swarm.data.arrays import Batch
from liquidjax.swarm.training.network import PaddedNetwork


def common_form(family: Family) -> Family:
    """The family that stands for all that can share a batch with this one."""
    if isinstance(family, Stack):
        return Stack(common_form(family.base), family.depth)
    if isinstance(family, CfC) and family.mode != "pure":  # That mode has layers of its own.
        return CfC(mixed_memory=family.mixed_memory)
    return dataclasses.replace(family, pooling="last")


class Pooled(NamedTuple):
    """What sets a member of `EitherPooling` apart."""

    is_mean: Bool[Array, ""] | bool
    network: PyTree


@dataclasses.dataclass(frozen=True)
class EitherPooling(PaddedNetwork):
    """Networks of a `family` that does not pool, of which some read out their mean state."""

    def init(self, key: PRNGKeyArray, traced: Pooled) -> PyTree:
        return super().init(key, traced.network)

    def sizes(self, traced: Pooled) -> PyTree | None:
        return super().sizes(traced.network)

    def outputs(
        self, params: PyTree, traced: Pooled, batch: Batch, keys: Array | None, last: int
    ) -> Float[Array, "last tile outputs"]:
        each = super().outputs(params, traced.network, batch, keys, len(batch.x))
        visible = jnp.ones(each.shape[:2]) if batch.mask is None else batch.mask
        nothing = jnp.zeros((each.shape[1], 1 + each.shape[2]), each.dtype)
        means, _ = running_mean(each.swapaxes(0, 1), visible.T, nothing)
        return jnp.where(traced.is_mean, means.swapaxes(0, 1), each)[-last:]
