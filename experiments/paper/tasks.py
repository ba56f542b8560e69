"""The data of Walker2d, event-based XOR and half-cheetah, as the papers' authors drew it."""

import os
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from liquidjax import LiquidJaxError

_WINDOW, _STRIDE = 64, 16
_MOST_BITS = 32


class Walks(NamedTuple):
    x: Float[np.ndarray, "n 64 17"]
    y: Float[np.ndarray, "n 64 17"]
    dt: Float[np.ndarray, "n 64"]


class Pairs(NamedTuple):
    x: Float[np.ndarray, "n 32 17"]
    y: Float[np.ndarray, "n 32 17"]


class Events(NamedTuple):
    x: Float[np.ndarray, "n events 1"]
    labels: Int[np.ndarray, " n"]
    dt: Float[np.ndarray, "n events"]
    mask: Bool[np.ndarray, "n events"]


def walker(path: str | os.PathLike) -> tuple[Walks, Walks, Walks]:
    """Training, validation and test windows, in which a tenth of the steps are missing."""
    try:
        with np.load(path) as file:
            states, lengths = file["states"].astype(np.float32), file["lengths"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LiquidJaxError(f"{path} is not an .npz of `states` and `lengths`: {error}") from error
    rollouts = np.split(states, np.cumsum(lengths)[:-1])
    np.random.RandomState(125487).shuffle(rollouts)
    rng = np.random.RandomState(891374)

    def windows(part: list[np.ndarray]) -> Walks:
        cuts = []
        for rollout in part:
            kept = np.flatnonzero(rng.rand(len(rollout) - 1) < 0.9)
            steps = rollout[kept], rollout[kept + 1], np.diff(kept, prepend=-1).astype(np.float32)
            starts = range(0, len(kept) - _WINDOW, _STRIDE)
            cuts += [[array[start : start + _WINDOW] for array in steps] for start in starts]
        return Walks(*map(np.stack, zip(*cuts, strict=True)))

    return windows(rollouts[100:]), windows(rollouts[60:100]), windows(rollouts[:60])


def cheetah(path: str | os.PathLike) -> tuple[Pairs, Pairs, Pairs]:
    """Training, validation and test windows of 32 steps, at a stride of 10."""
    try:
        with np.load(path) as file:
            states = file["states"].astype(np.float32)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LiquidJaxError(f"{path} is not an .npz of `states`: {error}") from error
    if states.shape != (25, 1000, 17):
        raise LiquidJaxError(f"{path} must have states [25, 1000, 17]; got {states.shape}.")
    rows = np.arange(0, 1000 - 33, 10)[:, None] + np.arange(32)

    def windows(traces: np.ndarray) -> Pairs:
        return Pairs(*(traces[:, rows + ahead].reshape(-1, 32, 17) for ahead in (0, 1)))

    return windows(states[15:]), windows(states[:5]), windows(states[5:15])


def xor(count: int, seed: int) -> Events:
    """The parity of bit strings, seen as events: the first bit, each change and the last bit."""
    rng = np.random.RandomState(seed)
    x, dt = np.zeros((2, count, _MOST_BITS), np.float32)
    labels = np.zeros(count, int)
    for i in range(count):
        bits = rng.randint(0, 2, rng.randint(2, _MOST_BITS))
        is_event = np.diff(bits, prepend=-1) != 0
        is_event[-1] = True
        places = np.flatnonzero(is_event)
        x[i, : len(places)] = bits[places]
        dt[i, : len(places)] = np.diff(places, prepend=-1) / _MOST_BITS
        labels[i] = bits.sum() % 2
    longest = (dt > 0).sum(axis=1).max()
    return Events(x[:, :longest, None], labels, dt[:, :longest], dt[:, :longest] > 0)
