"""What is watched while members train, and who is told."""

import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from liquidjax.errors import ConfigError, check_number, unknown_name
from liquidjax.optim import Logbook, Monitor, SensitivityTracker, optimizers
from liquidjax.optim.monitoring.logbook import to_standard_error
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.loop import UpdateRule
from liquidjax.swarm.training.programs import Job, programs_for, stacked

# A twin's loss is its mean over this many batches, each scored just before it is trained on.
LOOK_AHEAD = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class MonitorOptions:
    """By default, only what the five flags need. The rest suits one network, not a search.

    Attributes:
        monitor: Its metrics are compiled into the step; with none, nothing is recorded.
        log_frequency: Steps from one summary line to the next. An epoch's lines come at its end.
        write: Takes each line, on the thread that trains the member.
        tensorboard: A folder for each step's metrics.
        sensitivity_every: Steps from one measurement of sensitivity to the next; None for none.
        sensitivity_of: The optimizer's dimensions to measure.
        sensitivity_options: `SensitivityTracker`'s other arguments.
    """

    monitor: Monitor = dataclasses.field(default=Monitor(metrics=("loss", "gradient_norm")))
    log_frequency: int | None = None
    write: Callable[[str], Any] = to_standard_error
    tensorboard: str | os.PathLike | None = None
    sensitivity_every: int | None = None
    sensitivity_of: Collection[str] = optimizers.DIMENSIONS
    sensitivity_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, Monitor):
            raise ConfigError(f"monitor must be an optim.Monitor; got {self.monitor!r}.")
        for name in ("log_frequency", "sensitivity_every"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), whole=True, at_least=1)
        for name in self.sensitivity_of:
            if name not in optimizers.DIMENSIONS:
                raise unknown_name("dimension of the optimizer", name, optimizers.DIMENSIONS)

    def logbook(self, label: str) -> Logbook:
        """For one member. Its `label`, if any, starts its lines and names its curves' folder."""
        return Logbook(
            self.monitor,
            log_frequency=self.log_frequency,
            write=lambda line: self.write(f"{label} | {line}" if label else line),
            tensorboard=None if self.tensorboard is None else Path(self.tensorboard, label),
        )

    def tracker(
        self, member: loop.Member, optimizer: str | optimizers.Recipe
    ) -> SensitivityTracker | None:
        names = [n for n in self.sensitivity_of if n not in optimizers.recipe(optimizer).ignores]
        if self.sensitivity_every is None or not names:
            return None
        values = {name: float(getattr(member, name)) for name in names}
        return SensitivityTracker(values, every=self.sensitivity_every, **self.sensitivity_options)


class SensitivityProbe:
    """Measures one member's sensitivity as it trains, on copies that leave its training untouched.

    An epoch is one compiled call and cannot be paused. So before each epoch a copy of the member
    walks through the same batches, and at each step that is due its twins look a few batches ahead.
    Make it on the user's thread; `measure` may run on any.
    """

    def __init__(
        self, tracker: SensitivityTracker, job: Job, i: int, shared: loop.Shared, epoch_size: int
    ) -> None:
        member = job.members[i]
        self.tracker, self._tile, self._batch_size = tracker, job.tile, int(member.batch_size)
        self._shared, self._epoch_size = shared._replace(validation=None), epoch_size
        self._member = stacked([member], shared, job.native)
        twins = (member._replace(values=member.values | change) for change in tracker.twins())
        self._twins = [stacked([twin], shared, job.native) for twin in twins]
        self._loss_unit = job.units.loss_unit
        rule = UpdateRule(job.optimizer, shrinks_inputs=bool(member.input_l1))
        self._program = programs_for(job, self._member, self._shared, epoch_size, rule).epoch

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
        total = sum(float(info.train_loss[0]) for info in scored)
        return self._loss_unit * total / max(1, len(scored))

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
