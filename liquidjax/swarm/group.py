"""Drives one vmapped group from epoch to epoch, and decides when each member stops."""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Int, PyTree

from liquidjax.errors import check_number
from liquidjax.swarm import loop
from liquidjax.swarm.programs import programs_for


@dataclasses.dataclass(frozen=True)
class Budget:
    """How long a member may train.

    Attributes:
        epochs: The most epochs.
        patience: Stop after this many in a row without a better validation loss.
        windows_per_epoch: Caps an epoch with a seeded sample; None takes every sequence.
        prune_above: For each fold and epoch, the best validation loss above which a member stops.
    """

    epochs: int
    patience: int
    windows_per_epoch: int | None = None
    prune_above: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:
        check_number("epochs", self.epochs, whole=True, at_least=1)
        check_number("patience", self.patience, whole=True, at_least=1)
        if self.windows_per_epoch is not None:
            check_number("windows_per_epoch", self.windows_per_epoch, whole=True, at_least=1)


@dataclasses.dataclass
class History:
    """One member's training so far. `params` is set when its group ends."""

    train_losses: list[float] = dataclasses.field(default_factory=list)
    val_losses: list[float] = dataclasses.field(default_factory=list)
    best_epoch: int = 0  # Counted from 1; 0 until a validation loss is finite.
    stopped: bool = False
    pruned: bool = False
    seconds: float = 0.0
    outputs: np.ndarray | None = None
    params: PyTree = None

    def record(self, info: loop.Info, seconds: float, budget: Budget, fold: int) -> None:
        self.train_losses.append(float(info.train_loss))
        self.val_losses.append(float(info.val_loss))
        self.seconds += seconds
        epochs = len(self.val_losses)
        if info.improved:
            self.best_epoch = epochs
            self.outputs = None if info.outputs is None else np.array(info.outputs)
        self.stopped = (
            epochs >= budget.epochs
            or epochs - self.best_epoch >= budget.patience
            or math.isnan(info.val_loss)  # Weights that are NaN stay NaN.
        )
        bar = budget.prune_above[fold] if budget.prune_above else ()
        if bar and self.best_epoch and not self.stopped:
            best = self.val_losses[self.best_epoch - 1]
            self.stopped = self.pruned = best > bar[epochs - 1]

    @property
    def status(self) -> str:
        return "pruned" if self.pruned else "ok" if self.best_epoch else "diverged"


def draw_epoch(
    seed: int, epoch: int, sequences: int
) -> tuple[np.uint32, Int[np.ndarray, " sequences"]]:
    """One epoch's dropout salt, and its order of the training sequences."""
    rng = np.random.default_rng([seed, epoch])
    return rng.integers(2**32, dtype=np.uint32), rng.permutation(sequences).astype(np.int32)


def tiles_needed(sequences: int, batch_size: int, tile: int) -> int:
    """The iterations in an epoch: a tile never crosses the end of a batch."""
    batches, rest = divmod(sequences, batch_size)
    return batches * math.ceil(batch_size / tile) + math.ceil(rest / tile)


class GroupRun:
    """A group ready to train. Make it on the user's thread; `train` may run on any."""

    def __init__(
        self,
        model: loop.Model,
        tile: int,
        members: Sequence[loop.Member],
        shared: loop.Shared,
        budget: Budget,
    ) -> None:
        self.histories = [History() for _ in members]
        self._tile, self._members, self._shared, self._budget = tile, members, shared, budget
        sequences = len(shared.train.starts)
        self._epoch_size = min(sequences, budget.windows_per_epoch or sequences)
        self._parts = [  # Each member's fold, first training sequence, and count of them.
            (0, 0, sequences) if member.portion is None else tuple(map(int, member.portion[:3]))
            for member in members
        ]
        self._stacked = jax.device_put(
            jax.tree.map(lambda *values: np.stack(values), *members), shared.train.x.sharding
        )
        self._programs = programs_for(model, tile, self._stacked, shared, self._epoch_size)

    @property
    def is_compiling(self) -> bool:
        return not self._programs.epoch.is_compiled

    def train(self, cancelled: threading.Event) -> None:
        start, run_epoch = self._programs.start.compile(), self._programs.epoch.compile()

        state = start(self._stacked)
        for epoch in range(self._budget.epochs):
            active = [i for i, history in enumerate(self.histories) if not history.stopped]
            if not active or cancelled.is_set():
                break
            began = time.perf_counter()
            schedule, iterations = self._schedule(epoch, active)
            state, info = run_epoch(state, self._stacked, schedule, iterations, self._shared)
            info = jax.device_get(info)
            share = (time.perf_counter() - began) / len(active)
            for i in active:
                self.histories[i].record(_member(info, i), share, self._budget, self._parts[i][0])

        best = jax.device_get(state.best_params)
        for i, history in enumerate(self.histories):
            history.params = loop.unravel(self._programs.shapes, best[i])

    def _schedule(self, epoch: int, active: list[int]) -> tuple[loop.Schedule, np.int32]:
        members, draw = len(self._members), functools.cache(draw_epoch)
        salt, count = np.zeros(members, np.uint32), np.zeros(members, np.int32)
        order = np.zeros((members, self._epoch_size), np.int32)
        for i in active:
            _, first, sequences = self._parts[i]
            salt[i], shuffled = draw(int(self._members[i].seed), epoch, sequences)
            count[i] = min(sequences, self._epoch_size)
            order[i, : count[i]] = first + shuffled[: count[i]]
        iterations = max(
            tiles_needed(count[i], int(self._members[i].batch_size), self._tile) for i in active
        )
        return loop.Schedule._make([salt, order, count]), np.int32(iterations)


def _member(stacked: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], stacked)
