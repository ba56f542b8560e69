"""Sequences as the training loop takes them: one table of rows, and where each sequence lies."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from liquidjax.networks import Steps

_COST_ALONE = 4  # A step of a lone sequence costs about so many of a tile's.


class Batch(NamedTuple):
    """Some sequences, time first. With one target a sequence, `y` and `weight` have one step."""

    x: Float[Array, "time tile features"]
    dt: Float[Array, "time tile"] | None
    mask: Bool[Array, "time tile"] | None
    y: Float[Array, "labels tile columns"]
    weight: Float[Array, "labels tile"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrays:
    """The arrays behind `Sequences`, of NumPy or of JAX. A pytree.

    Attributes:
        x, dt, mask: A row for each step. Windows of one series share theirs.
        y, weight: A row for each of those, or for each sequence.
        starts: Each sequence's first row.
        unscored: How many of its first steps have no target.
        steps: 0, 1, 2, …, up to the length that a tile is padded to. Longer sequences run alone.
        lengths: Each sequence's steps. None if all have as many as `steps`.
    """

    x: Float[Any, "rows features"]
    dt: Float[Any, " rows"] | None = None
    mask: Bool[Any, " rows"] | None = None
    y: Float[Any, "targets columns"]
    weight: Float[Any, " targets"] | None = None
    starts: Int[Any, " n"]
    unscored: Int[Any, " n"]
    steps: Int[Any, " time"]
    lengths: Int[Any, " n"] | None = None
    longest: int = dataclasses.field(metadata={"static": True})
    has_step_targets: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def dense(cls, count: int, length: int, **rows: Any) -> Self:
        """So many sequences of one length, end to end."""
        starts, steps = np.arange(count, dtype=np.int32) * length, np.arange(length, dtype=np.int32)
        return cls(**rows, starts=starts, unscored=0 * starts, steps=steps, longest=length)

    @classmethod
    def ragged(cls, lengths: Int[np.ndarray, " n"], **rows: Any) -> Self:
        """Sequences of these lengths, end to end."""
        starts = (lengths.cumsum() - lengths).astype(np.int32)
        return cls(
            **rows,
            starts=starts,
            unscored=0 * starts,
            steps=np.arange(_padded_length(lengths), dtype=np.int32),
            lengths=lengths.astype(np.int32),
            longest=int(lengths.max()),
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def each_length(self) -> Int[np.ndarray, " n"]:
        is_dense = self.lengths is None
        return np.full(len(self.starts), self.longest) if is_dense else np.asarray(self.lengths)

    @property
    def places(self) -> Int[np.ndarray, " n+1"]:
        """Where each sequence's targets start among all of them, and where the last one's end."""
        counts = self.each_length if self.has_step_targets else np.ones(len(self.starts), int)
        return np.append(0, counts.cumsum())

    def scored_targets(
        self,
    ) -> tuple[Float[np.ndarray, "targets columns"], Float[np.ndarray, " targets"]]:
        """Each sequence's targets in turn, and their weights. One that does not count is zero."""
        lengths = self.each_length
        rows = targets = spans(self.starts, lengths)
        scored = rows >= np.repeat(self.starts + self.unscored, lengths)
        scored = scored if self.mask is None else scored & self.mask[rows]
        if not self.has_step_targets:
            targets = np.arange(len(lengths))
            scored = np.logical_or.reduceat(scored, lengths.cumsum() - lengths)
        weight = np.where(scored, 1.0 if self.weight is None else self.weight[targets], 0)
        return np.where(weight[:, None] > 0, self.y[targets], 0), weight

    def most_steps(self, tile: int, stretch: int | None = None) -> int:
        """That any `tile` of the sequences have together, counting `stretch` of each at most."""
        return int(np.sort(self.each_length.clip(max=stretch or self.longest))[-tile:].sum())

    def steps_at(
        self, rows: Int[np.ndarray, "*n time"], is_step: Bool[np.ndarray, "*n time"]
    ) -> Steps:
        """The inputs in these rows, with any that is no step hidden."""
        mask = is_step if self.mask is None else is_step & self.mask[rows]
        return Steps(self.x[rows], None if self.dt is None else self.dt[rows], mask)

    def gather(
        self, index: Int[Array, " tile"], live: Bool[Array, " tile"], length: int | None = None
    ) -> Batch:
        """The sequences at `index`. Those that are not `live`, or do not fit, get no weight.

        A `length` below a tile's must cut off only padding and hidden steps.
        """
        steps = (self.steps if length is None else jnp.arange(length))[:, None]
        rows, mask = steps + self.starts[index][None, :], None
        if self.lengths is not None:
            rows, mask = jnp.minimum(rows, len(self.x) - 1), steps < self.lengths[index][None, :]
            live &= self.lengths[index] <= max(len(steps), len(self.steps))
        if self.mask is not None:
            mask = self.mask[rows] if mask is None else mask & self.mask[rows]
        scored = (steps >= self.unscored[index][None, :]) & live[None, :]
        scored = scored if mask is None else scored & mask
        targets = rows
        if not self.has_step_targets:
            targets, scored = index[None, :], scored.any(axis=0, keepdims=True)
        weight = jnp.where(scored, 1 if self.weight is None else self.weight[targets], 0)
        y = jnp.where(weight[..., None] > 0, self.y[targets], 0)
        dt = None if self.dt is None else self.dt[rows]
        return Batch(self.x[rows], dt, mask, y, weight.astype(y.dtype))


def spans(starts: Int[np.ndarray, " n"], lengths: Int[np.ndarray, " n"]) -> Int[np.ndarray, " all"]:
    """The ranges that have these starts and lengths, end to end."""
    before = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - before, lengths)


def _padded_length(lengths: Int[np.ndarray, " n"]) -> int:
    """The cheapest length to pad to, if each longer sequence runs alone and pads to the longest."""
    ordered = np.sort(lengths).astype(float)
    longer = len(ordered) - ordered.searchsorted(ordered, "right")
    costs = len(ordered) * ordered + _COST_ALONE * longer * ordered[-1]
    # Running some alone is a second program to compile, which a small saving does not repay.
    return int(ordered[costs.argmin() if 2 * costs.min() < costs[-1] else -1])
