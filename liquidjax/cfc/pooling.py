"""One vector for each sequence, from the states of its visible steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from liquidjax.errors import DataError, check_choice

POOLINGS = ("mean", "max", "first", "last")


class Rows(NamedTuple):
    """Vectors, and how many visible steps made each. A row of none is zeros, and not valid."""

    values: Float[Array, "*rows width"]
    valid_rows: Bool[Array, "*rows"]
    counts: Int[Array, "*rows"]

    @classmethod
    def of(cls, values: Float[Array, "*rows width"], counts: Int[Array, "*rows"]) -> "Rows":
        valid = counts > 0
        return cls(jnp.where(valid[..., None], values, 0), valid, counts)


def pool(
    hidden: Float[ArrayLike, "*batch time width"],
    mask: Bool[ArrayLike, "*batch time"] | None = None,
    *,
    pooling: str = "last",
) -> Rows:
    """The "mean", "max", "first" or "last" of the steps where `mask` is true.

    Padding may be on either side or in between, and may hold NaN.
    """
    check_choice("pooling", pooling, POOLINGS)
    if jnp.ndim(hidden) < 2:
        raise DataError(f"hidden must have shape [..., time, width]; got {jnp.shape(hidden)}.")
    values, visible = visible_states(hidden, mask)
    counts, time = visible.sum(axis=-1), visible.shape[-1]
    if pooling == "mean" or time == 0:
        pooled = _mean(widen(values).sum(axis=-2), counts)
    elif pooling == "max":
        pooled = jnp.where(visible[..., None], values, -jnp.inf).max(axis=-2)
    else:
        step = (
            visible.argmax(-1) if pooling == "first" else time - 1 - visible[..., ::-1].argmax(-1)
        )
        pooled = jnp.take_along_axis(values, step[..., None, None], axis=-2)[..., 0, :]
    return Rows.of(pooled.astype(values.dtype), counts)


def pool_packed(
    hidden: Float[ArrayLike, "steps width"],
    boundaries: Int[ArrayLike, " documents+1"],
    mask: Bool[ArrayLike, " steps"] | None = None,
    *,
    pooling: str = "last",
) -> Rows:
    """Pools documents laid end to end: document `i` is `hidden[boundaries[i]:boundaries[i + 1]]`.

    `boundaries` goes from 0 to the number of steps and never falls. Its values cannot be checked
    while it is traced.
    """
    check_choice("pooling", pooling, POOLINGS)
    if jnp.ndim(hidden) != 2:
        raise DataError(f"Packed states must have shape [steps, width]; got {jnp.shape(hidden)}.")
    values, visible = visible_states(hidden, mask)
    steps = jnp.arange(len(values))
    ends = _checked(boundaries, len(steps))[1:]
    # Hidden steps go to a document past the last, which the reductions drop.
    owner = jnp.where(visible, jnp.searchsorted(ends, steps, side="right"), len(ends))
    counts = jax.ops.segment_sum(jnp.ones_like(steps), owner, len(ends))
    if pooling == "mean" or len(steps) == 0:
        pooled = _mean(jax.ops.segment_sum(widen(values), owner, len(ends)), counts)
    elif pooling == "max":
        pooled = jax.ops.segment_max(values, owner, len(ends))
    else:
        extreme = jax.ops.segment_min if pooling == "first" else jax.ops.segment_max
        pooled = jnp.take(values, extreme(steps, owner, len(ends)), axis=0, mode="clip")
    return Rows.of(pooled.astype(values.dtype), counts)


def visible_states(
    hidden: Float[ArrayLike, "*steps width"], mask: Bool[ArrayLike, "*steps"] | None
) -> tuple[Float[Array, "*steps width"], Bool[Array, "*steps"]]:
    """Zeros hidden steps before any use: a NaN that is only discarded poisons gradients."""
    values = jnp.asarray(hidden)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        raise DataError(f"States must be floating point; got {values.dtype}. Cast them first.")
    visible = jnp.ones(values.shape[:-1], bool) if mask is None else jnp.asarray(mask, bool)
    if visible.shape != values.shape[:-1]:
        raise DataError(f"mask must have shape {values.shape[:-1]}; got {visible.shape}.")
    return jnp.where(visible[..., None], values, 0), visible


def widen(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """At least float32: a sum in bfloat16 stops growing at 256 times its terms."""
    return values.astype(jnp.promote_types(values.dtype, jnp.float32))


def _mean(totals: Float[Array, "*rows width"], counts: Int[Array, "*rows"]) -> Array:
    return totals / jnp.maximum(counts, 1)[..., None]


def _checked(boundaries: ArrayLike, steps: int) -> Int[Array, " documents+1"]:
    edges = boundaries if isinstance(boundaries, jax.core.Tracer) else np.asarray(boundaries)
    is_valid = edges.ndim == 1 and edges.size > 0 and jnp.issubdtype(edges.dtype, jnp.integer)
    if is_valid and isinstance(edges, np.ndarray):
        is_valid = edges[0] == 0 and edges[-1] == steps and bool((edges[:-1] <= edges[1:]).all())
    if not is_valid:
        raise DataError(
            f"boundaries must be whole numbers that go from 0 to the {steps} steps and never fall;"
            f" got {edges}."
        )
    return jnp.asarray(edges)
