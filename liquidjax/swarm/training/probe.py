"""Measures one member's sensitivity as it trains, on copies, so that its training is untouched.

An epoch is one compiled call and cannot be paused. So before each epoch a copy of the member walks
through the same batches, and at each step that is due its twins look a few batches ahead.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Int

from liquidjax.optim import SensitivityTracker
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.programs import programs_for, stacked
from liquidjax.swarm.training.update_rule import UpdateRule

# A twin's loss is its mean over this many batches, each scored just before it is trained on.
LOOK_AHEAD = 4


class SensitivityProbe:
    """Make it on the user's thread; `measure` may run on any."""

    def __init__(
        self,
        tracker: SensitivityTracker,
        model: loop.Trainable,
        tile: int,
        optimizer: str,
        member: loop.Member,
        shared: loop.Shared,
        epoch_size: int,
    ) -> None:
        self.tracker, self._tile, self._batch_size = tracker, tile, int(member.batch_size)
        self._shared, self._epoch_size = shared._replace(validation=None), epoch_size
        self._member = stacked([member], shared)
        changes: list[dict] = tracker.twins()
        self._twins = [stacked([member._replace(**change)], shared) for change in changes]
        self._program = programs_for(
            model, tile, self._member, self._shared, epoch_size, UpdateRule(optimizer)
        ).epoch

    def measure(self, state: loop.State, order: loop.EpochOrder, steps: int) -> None:
        """Measures through the epoch that `state`, a group of one, starts after `steps` steps."""
        taken, size = np.asarray(order.sequences[: order.taken]), self._batch_size
        batches = [taken[first : first + size] for first in range(0, len(taken), size)]
        walked = 0
        for k in (k for k in range(len(batches)) if self.tracker.is_due(steps + k)):
            state, _ = self._train(state, self._member, order, taken[walked * size : k * size])
            walked, ahead = k, [batches[(k + j) % len(batches)] for j in range(LOOK_AHEAD + 1)]
            self.tracker.record([self._loss(state, twin, order, ahead) for twin in self._twins])

    def _loss(
        self,
        state: loop.State,
        twin: loop.Member,
        order: loop.EpochOrder,
        batches: Sequence[Int[np.ndarray, " batch"]],
    ) -> float:
        infos = []
        for batch in batches:
            state, info = self._train(state, twin, order, batch)
            infos.append(info)
        # The first batch is scored before the twins differ, and one with no target has no loss.
        scored = [info for info in jax.device_get(infos[1:]) if info.counts.steps[0]]
        return sum(float(info.train_loss[0]) for info in scored) / max(1, len(scored))

    def _train(
        self,
        state: loop.State,
        member: loop.Member,
        order: loop.EpochOrder,
        sequences: Int[np.ndarray, " n"],
    ) -> tuple[loop.State, loop.Info]:
        padded = np.zeros((1, self._epoch_size), np.int32)
        padded[0, : len(sequences)] = sequences
        salt, taken = np.array([order.salt], np.uint32), np.array([len(sequences)], np.int32)
        part = loop.EpochOrder._make([salt, padded, taken, None])
        iterations = np.int32(loop.tiles_needed(len(sequences), self._batch_size, self._tile))
        copy = jax.device_put(state, may_alias=False)  # The program consumes its state.
        return self._program.compile()(copy, member, part, iterations, self._shared)
