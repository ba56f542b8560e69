"""A few lengths to cut tiles to, so that compiled training skips the padding after sequences."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from liquidjax.swarm.data.arrays import Arrays

_FRACTIONS = 32  # A bucket has a whole number of these parts of the steps.
_USUAL_BATCHES, _USUAL_TILE = (32, 48, 64), 16
# Each bucket is one more copy of the network to compile. So it must save this share of an epoch's
# steps, and this many of them.
_LEAST_SHARE, _LEAST_STEPS = 0.05, 2048


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Buckets:
    """The lengths that tiles of some sequences are cut to. A pytree.

    Attributes:
        extents: Each sequence's steps up to its last visible one, or zero if it runs alone.
        lengths: In ascending order. The last holds every extent.
    """

    extents: Int[Any, " n"]
    lengths: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, arrays: Arrays, most: int) -> Self | None:
        """At `most` so many. None if every tile may as well have all the steps."""
        steps, extents = len(arrays.steps), _extents(arrays)
        if len(extents) * steps - extents.sum() < _LEAST_STEPS:
            return None
        candidates = np.unique(-(-steps * np.arange(1, _FRACTIONS + 1) // _FRACTIONS)).tolist()
        longest = np.concatenate([_longest_of_tiles(extents, size) for size in _USUAL_BATCHES])

        def cost(lengths: list[int]) -> float:
            """The steps that an epoch computes."""
            ordered = np.sort(lengths)
            return len(extents) * ordered[ordered.searchsorted(longest)].mean()

        lengths = [min(length for length in candidates if length >= extents.max())]
        while len(lengths) < most:
            more = min(([*lengths, length] for length in candidates), key=cost)
            if cost(lengths) - cost(more) < max(_LEAST_SHARE * cost(lengths), _LEAST_STEPS):
                break
            lengths = more
        return None if lengths == [steps] else cls(extents, tuple(sorted(lengths)))

    def holding(self, index: Int[Array, " tile"], live: Bool[Array, " tile"]) -> Int[Array, ""]:
        """The place of the shortest bucket that holds these sequences, and under `vmap` all."""
        longest = _most_of_all(jnp.where(live, jnp.asarray(self.extents)[index], 0).max())
        return (longest > jnp.array(self.lengths)).sum()

    def in_order(self, order: Int[np.ndarray, " n"], batch_size: int) -> Int[np.ndarray, " n"]:
        """The same batches, each with its longest first, so that a tile's sequences are alike."""
        batches = np.arange(len(order)) // batch_size
        return order[np.lexsort((-np.asarray(self.extents)[order], batches))]


def _extents(arrays: Arrays) -> Int[np.ndarray, " n"]:
    lengths = extents = arrays.each_length
    if arrays.mask is not None:
        after_visible = np.where(arrays.mask, np.arange(1, len(arrays.mask) + 1), 0)
        ends = np.maximum.accumulate(after_visible)[arrays.starts + lengths - 1]
        extents = np.clip(ends - arrays.starts, 0, lengths)
    return np.where(lengths > len(arrays.steps), 0, extents).astype(np.int32)


def _longest_of_tiles(extents: Int[np.ndarray, " n"], batch_size: int) -> Int[np.ndarray, " tiles"]:
    """Of each tile in an epoch."""
    shuffled = np.random.default_rng(0).permutation(extents)
    batches = np.pad(shuffled, (0, -len(shuffled) % batch_size)).reshape(-1, batch_size)
    return np.sort(batches).reshape(-1, _USUAL_TILE).max(axis=1)


@jax.custom_batching.custom_vmap
def _most_of_all(value: Int[Array, ""]) -> Int[Array, ""]:
    """Under `vmap`, the greatest of all. A switch on each member's own would run every branch."""
    return value


@_most_of_all.def_vmap
def _most_of_batch(size: int, batched: Any, values: Int[Array, " members"]) -> tuple[Array, bool]:
    return values.max(), False
