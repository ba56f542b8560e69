"""Fills the gaps in a sequence's channels, and tells a network what filling them would hide.

At each step, from that step and those before it alone, the features are, in order:

    each channel's last reading, those with gaps first, and zero before the first
    for each channel with gaps, whether it was read now
    and how lately it was read: exp(−age / horizon), and zero before the first
    for each summarised channel, whether it was ever read
    and the count, mean and deviation of its readings so far
    and the sizes of its last reading and of that mean, since too high and too low are often alike
    log(1 + dt / the usual dt), if that is told
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import special

from liquidjax import machine
from liquidjax.swarm.data.arrays import Arrays
from liquidjax.swarm.data.timing import Timing

_KNOTS = special.ndtr(np.linspace(-2.75, 2.75, 23))
_ROWS_AT_ONCE = 4096
# The scan takes longer to compile than to run on half a million rows. These halve that, at no cost.
_COMPILE_QUICKLY = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}
_SAME = 1e-5  # In spreads. Taking a mean of equal readings can round them.


class Memory(NamedTuple):
    """What is kept of a sequence's readings so far. It starts at zero."""

    last: Float[Array, " channels"]
    recency: Float[Array, " gappy"]
    count: Float[Array, " summarised"]  # type: ignore[assignment]
    mean: Float[Array, " summarised"]
    variance: Float[Array, " summarised"]


class Filling(NamedTuple):
    """How each channel's gaps are filled. A pytree.

    Attributes:
        order: The channels, those with gaps first. The other fields count them in this order.
        fading: One over the horizon of each channel with gaps. It is zero if it never changes.
        summarised: The channels whose readings so far are summarised.
        knots, rises: The map to normal scores, of the first few channels: from one knot to the
            next, a reading's score goes up by that rise. The first rise is the lowest score.
        pace: One over the usual dt, or empty if dt is no feature.
    """

    order: Int[Any, " channels"]
    fading: Float[Any, " gappy"]
    summarised: Int[Any, " summarised"]
    knots: Float[Any, "knots ranked"]
    rises: Float[Any, "knots ranked"]
    pace: Float[Any, " told"]

    @classmethod
    def fit(cls, arrays: Arrays, timing: Timing, is_table: bool, ranks: bool) -> Self:
        """For scaled training data. Arrays without gaps get no features but their own."""
        visible = slice(None) if arrays.mask is None else arrays.mask
        has_gaps = np.isnan(arrays.x[visible]).any(axis=0)
        order, gappy = np.argsort(~has_gaps, kind="stable"), has_gaps.sum()
        changes, repeats = (found[order] for found in _variety(arrays))
        is_summarised = np.where(has_gaps[order], repeats, changes & is_table)
        # Windows of a series, and tracking, ask what is so now. A summary would only grow stale.
        is_summarised &= not arrays.has_step_targets
        horizon = max(timing.duration / 6, timing.usual)
        if arrays.has_step_targets:
            read = np.mean(~np.isnan(arrays.x[visible][:, order[:gappy]]), axis=0)
            horizon = np.minimum(2 * timing.usual / read.clip(min=1e-6), timing.duration)
        scores = [_normal_scores(arrays.x[visible, c]) for c in order[: gappy * ranks]]
        knots, rises = np.reshape(scores, (-1, 2, len(_KNOTS))).transpose(1, 2, 0)
        return cls(
            order=order,
            fading=repeats[:gappy] / horizon,
            summarised=np.flatnonzero(is_summarised),
            knots=knots,
            rises=rises,
            pace=np.full(int(is_table and timing.is_uneven), 1 / timing.usual),
        )

    @property
    def sizes(self) -> list[int]:
        """Of the fields of its `Memory`."""
        return [len(self.order), len(self.fading), *[len(self.summarised)] * 3]

    @property
    def feature_count(self) -> int:
        return len(self.order) + 2 * len(self.fading) + 6 * len(self.summarised) + len(self.pace)

    @property
    def state_size(self) -> int:
        return sum(self.sizes)

    def step(
        self, state: Float[Array, " state"], x: Float[Array, " channels"], dt: Float[Array, ""]
    ) -> tuple[Float[Array, " features"], Float[Array, " state"]]:
        """One step's features, and the next state."""
        readings = self._readings(x)
        memory = self._remember(self._memory(state), readings, dt)
        return self._features(memory, readings, dt), jnp.concatenate(memory)

    def scan(
        self, state: Float[np.ndarray, " state"], arrays: Arrays, restarts: Int[np.ndarray, " n"]
    ) -> tuple[Float[np.ndarray, "rows features"], Float[np.ndarray, " state"]]:
        """Every row's features, and the last state. The state is zeroed at the rows `restarts`."""
        count = len(arrays.x)
        if self.feature_count == len(self.order) and not np.isnan(arrays.x).any():
            return arrays.x, arrays.x[-1].astype(state.dtype)
        is_first = np.isin(np.arange(count), restarts)
        visible = np.ones(count, bool) if arrays.mask is None else arrays.mask
        columns = arrays.x, np.ones(count) if arrays.dt is None else arrays.dt, visible, is_first
        features = np.empty((count, self.feature_count), state.dtype)
        with jax.default_device(machine.host_device()):  # It is a long chain of tiny steps.
            for first in range(0, count, _ROWS_AT_ONCE):
                chunks = (_chunk(array[first:]) for array in columns)
                found, state = _compiled_scan()(self, state, *chunks)
                features[first : first + _ROWS_AT_ONCE] = np.asarray(found)[: count - first]
        return features, np.asarray(state)

    def _memory(self, state: Float[Array, " state"]) -> Memory:
        return Memory(*jnp.split(state, np.cumsum(self.sizes)[:-1]))

    def _readings(self, x: Float[Array, " channels"]) -> Float[Array, " channels"]:
        """In their order, and as normal scores where they are ranked."""
        ranked, others = jnp.split(x[self.order], [self.knots.shape[1]])
        if not len(ranked):
            return others
        scores = self.rises[0]
        # XLA runs this loop, unrolled, fifty times as fast as a sum over an axis of knots.
        for low, high, rise in zip(self.knots[:-1], self.knots[1:], self.rises[1:], strict=True):
            passed = (ranked - low) / jnp.where(high > low, high - low, 1)
            scores = scores + rise * jnp.clip(passed, 0, 1)
        return jnp.concatenate([jnp.where(jnp.isnan(ranked), ranked, scores), others])

    def _remember(self, memory: Memory, readings: Array, dt: Array) -> Memory:
        is_read = ~jnp.isnan(readings)
        last = jnp.where(is_read, readings, memory.last)
        faded = memory.recency * jnp.exp(-dt * self.fading)
        recency = jnp.where(is_read[: len(self.fading)], 1, faded)
        # Welford's updates, in which a step without a reading has no share.
        is_new, value = is_read[self.summarised].astype(last.dtype), last[self.summarised]
        count = memory.count + is_new
        share, surprise = is_new / jnp.maximum(count, 1), value - memory.mean
        variance = (1 - share) * (memory.variance + share * surprise**2)
        return Memory(last, recency, count, memory.mean + share * surprise, variance)

    def _features(self, memory: Memory, readings: Array, dt: Array) -> Float[Array, " features"]:
        is_read = ~jnp.isnan(readings[: len(self.fading)])
        parts = [memory.last, is_read, memory.recency, memory.count > 0]
        parts += [jnp.log(1 + memory.count) / 2, memory.mean, jnp.sqrt(memory.variance)]
        parts += [abs(memory.last[self.summarised]), abs(memory.mean), jnp.log(1 + dt * self.pace)]
        return jnp.concatenate([part.astype(memory.last.dtype) for part in parts if len(part)])


@functools.cache
def _compiled_scan() -> Callable[..., Any]:
    return jax.jit(_scan, compiler_options=machine.known_options(_COMPILE_QUICKLY))


def _scan(
    filling: Filling,
    state: Float[Array, " state"],
    x: Float[Array, "rows channels"],
    dt: Float[Array, " rows"],
    visible: Bool[Array, " rows"],
    is_first: Bool[Array, " rows"],
) -> tuple[Float[Array, "rows features"], Float[Array, " state"]]:
    """`Filling.step` for each row, with no more in the loop than has to be."""

    def advance(state: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        readings, dt, visible, is_first = row
        state = jnp.where(is_first, 0, state)
        after = jnp.concatenate(filling._remember(filling._memory(state), readings, dt))
        after = jnp.where(visible, after.astype(state.dtype), state)
        return after, after

    readings = jax.vmap(filling._readings)(x)
    state, states = jax.lax.scan(advance, state, (readings, dt, visible, is_first))
    return jax.vmap(filling._features)(jax.vmap(filling._memory)(states), readings, dt), state


def _chunk(rows: np.ndarray) -> np.ndarray:
    """The first of them, padded with zeros to the one length that is compiled."""
    rows = rows[:_ROWS_AT_ONCE]
    return np.pad(rows, [(0, _ROWS_AT_ONCE - len(rows)), (0, 0)][: rows.ndim])


def _variety(arrays: Arrays) -> tuple[Bool[np.ndarray, " channels"], Bool[np.ndarray, " channels"]]:
    """Whether each channel ever changes within a sequence, and whether its readings tell more.

    They do unless it is static: read once in a sequence, or the same at every step of one.
    """
    x = arrays.x if arrays.mask is None else np.where(arrays.mask[:, None], arrays.x, np.nan)
    ranges = np.fmax.reduceat(x, arrays.starts) - np.fmin.reduceat(x, arrays.starts)
    counts = np.add.reduceat(~np.isnan(x), arrays.starts, dtype=np.int32)
    visible = np.ones(len(x), bool) if arrays.mask is None else arrays.mask
    steps = np.add.reduceat(visible, arrays.starts, dtype=np.int32)[:, None]
    changes: Any = (ranges > _SAME).any(axis=0)
    return changes, changes | ((counts > 1) & (counts < steps)).any(axis=0)


def _normal_scores(column: Float[np.ndarray, " rows"]) -> Float[np.ndarray, "2 knots"]:
    """The knots and rises that take a channel's quantiles to those of a standard normal."""
    readings = column[~np.isnan(column)]
    knots = np.quantile(readings if len(readings) else np.zeros(1), _KNOTS)
    _, tie = np.unique(knots, return_inverse=True)
    scores = special.ndtri(np.bincount(tie, _KNOTS) / np.bincount(tie))[tie]
    if knots[0] == knots[-1]:  # Nearly all are equal, and the few others may be what matters.
        knots = scores = np.linspace(readings.min(initial=0), readings.max(initial=0), len(knots))
    return np.stack([knots, np.diff(scores, prepend=0)])
