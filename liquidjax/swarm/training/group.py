"""Drives one vmapped group from epoch to epoch, and decides when each member stops."""

import functools
import threading
import time
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from liquidjax.optim.monitoring.logbook import Curves
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.history import Budget, History
from liquidjax.swarm.training.loop import UpdateRule, unravel
from liquidjax.swarm.training.monitoring import MonitorOptions, SensitivityProbe
from liquidjax.swarm.training.programs import Job, programs_for, stacked


def draw_epoch(
    seed: int, epoch: int, sequences: int
) -> tuple[np.uint32, Int[np.ndarray, " sequences"]]:
    """One epoch's dropout salt, and its order of the training sequences."""
    rng = np.random.default_rng([seed, epoch])
    return rng.integers(2**32, dtype=np.uint32), rng.permutation(sequences).astype(np.int32)


class GroupRun:
    """A group ready to train. Make it on the user's thread; `train` may run on any."""

    def __init__(
        self, job: Job, shared: loop.Shared, budget: Budget, monitoring: MonitorOptions
    ) -> None:
        self._tile, self._shared, self._budget = job.tile, shared, budget
        self._units = job.units
        self._members = members = job.members
        sequences = len(shared.train.starts)
        self._epoch_size = min(sequences, budget.windows_per_epoch or sequences)
        self._parts = [  # Each member's fold, first training sequence, and count of them.
            (0, 0, sequences) if member.portion is None else tuple(map(int, member.portion[:3]))
            for member in members
        ]
        self._stacked = stacked([*members, *[members[0]] * job.idle], shared, job.native)
        self._buckets = None if job.native else shared.train_buckets
        metrics = tuple(monitoring.monitor.metrics)
        scheduled = budget.schedule is not None or any(member.anneal for member in members)
        shrinks_inputs = any(member.input_l1 for member in members)
        self._rule = rule = UpdateRule(job.optimizer, metrics, scheduled, shrinks_inputs)
        self._programs = programs_for(job, self._stacked, shared, self._epoch_size, rule)
        self._norm_names = rule.norm_names(self._programs.shapes)
        self._probes = {
            i: SensitivityProbe(tracker, job, i, shared, self._epoch_size)
            for i, member in enumerate(members)
            if (tracker := monitoring.tracker(member, job.optimizer))
        }
        self._given = self._given_start(job, rule)
        self._best_by_metric: dict[int, np.ndarray] = {}
        labels = job.labels or [""] * len(members)
        self.histories = [History(logbook=monitoring.logbook(label)) for label in labels]

    @property
    def is_compiling(self) -> bool:
        return not self._programs.epoch.is_compiled

    def train(self, cancelled: threading.Event) -> None:
        try:
            state = self._programs.start.compile()(self._stacked)._replace(**self._given)
            self._programs.epoch.compile()  # It may be cancelled meanwhile.
            for epoch in range(self._budget.epochs):
                active = [i for i, history in enumerate(self.histories) if not history.stopped]
                if not active or cancelled.is_set():
                    break
                state = self._train_epoch(state, epoch, active)
        finally:
            for history in self.histories:
                history.logbook.close()

        best = jax.device_get(state.best_params)
        for i, history in enumerate(self.histories):
            history.params = unravel(self._programs.shapes, self._best_by_metric.get(i, best[i]))
            history.convergence = history.report()
            history.sensitivity = self._probes[i].tracker.report() if i in self._probes else None

    def time_epoch(self, trains: bool) -> float:
        """The seconds that a first epoch takes, or if it never `trains`, its validation alone."""
        start, run_epoch = self._programs.start.compile(), self._programs.epoch.compile()
        state = jax.block_until_ready(start(self._stacked))
        order, iterations = self._order(0, list(range(len(self._members))))
        began = time.perf_counter()
        result = run_epoch(state, self._stacked, order, iterations * trains, self._shared)
        jax.block_until_ready(result)
        return time.perf_counter() - began

    def _given_start(self, job: Job, rule: UpdateRule) -> dict[str, PyTree]:
        """The parts of the first state that `first_params` replace."""
        if job.first_params is None:
            return {}
        rates = self._stacked.learning_rate
        params = np.tile(job.first_params.astype(rates.dtype), (len(rates), 1))
        given = {"params": params}
        if not isinstance(job.optimizer, str):  # Some of optax's keep a copy of the first weights.
            start = functools.partial(loop.start_from, rule, self._programs.shapes)
            given["optimizer"] = jax.device_get(jax.jit(jax.vmap(start))(self._stacked, params)[1])
        return given

    def _train_epoch(self, state: loop.State, epoch: int, active: list[int]) -> loop.State:
        run_epoch = self._programs.epoch.compile()
        order, iterations = self._order(epoch, active)
        for i in self._probes.keys() & active:
            alone = _member(state, slice(i, i + 1))
            self._probes[i].measure(alone, _member(order, i), self.histories[i].steps)

        began = time.perf_counter()
        state, infos = run_epoch(state, self._stacked, order, iterations, self._shared)
        infos = jax.device_get(infos)
        share = (time.perf_counter() - began) / len(active)
        for i in active:
            history, info = self.histories[i], self._restored(_member(infos, i))
            curves = {} if info.trace is None else self._curves(i, info.trace[:iterations], order)
            history.logbook.extend(curves, int(info.counts.steps), share)
            history.record(info, share, self._budget, self._parts[i][0])
            if self._budget.metric and history.best_epoch == epoch + 1:
                self._best_by_metric[i] = np.array(np.asarray(state.params)[i])
        return state

    def _restored(self, info: loop.Info) -> Any:
        """In the user's units."""
        unit, scaling, outputs = self._units.loss_unit, self._units.outputs, info.outputs
        restored: dict[str, Any] = {
            "train_loss": unit * float(info.train_loss),
            "val_loss": unit * float(info.val_loss),
            "outputs": outputs if scaling is None or outputs is None else scaling.restored(outputs),
        }
        return info._replace(**restored)

    def _curves(
        self, i: int, trace: Float[np.ndarray, "tiles columns"], order: loop.EpochOrder
    ) -> Curves:
        """Each of member `i`'s metrics at each of an epoch's steps."""
        weights, losses, *norms = trace[trace[:, 0] > 0].T
        rates = np.full(len(weights), self._members[i].learning_rate)
        if order.factors is not None:
            rates = rates * np.asarray(order.factors[i, : len(rates)])
        # The division is done here: on the device it changes how XLA rounds the gradient's.
        losses = self._units.loss_unit * (losses / weights).astype(float)
        curves = {"loss": losses, "learning_rate": rates}
        return curves | dict(zip(self._norm_names, norms, strict=True))

    def _order(self, epoch: int, active: list[int]) -> tuple[loop.EpochOrder, np.int32]:
        members, draw = len(self._stacked.seed), functools.cache(draw_epoch)
        salt, count = np.zeros(members, np.uint32), np.zeros(members, np.int32)
        order = np.zeros((members, self._epoch_size), np.int32)
        factors = None
        if self._rule.scheduled:
            factors = np.zeros(order.shape, self._stacked.learning_rate.dtype)
        for i in active:
            _, first, sequences = self._parts[i]
            salt[i], shuffled = draw(int(self._members[i].seed), epoch, sequences)
            count[i] = min(sequences, self._epoch_size)
            taken = (first + shuffled[: count[i]]) % len(self._shared.train.starts)
            batch_size = int(self._members[i].batch_size)
            if self._buckets is not None:
                taken = self._buckets.in_order(taken, batch_size)
            order[i, : count[i]] = taken
            if factors is not None:
                steps = -(-count[i] // batch_size)
                factors[i, :steps] = self._budget.factors(epoch, steps, self._members[i].anneal)
        iterations = max(
            loop.tiles_needed(count[i], int(self._members[i].batch_size), self._tile)
            for i in active
        )
        return loop.EpochOrder._make([salt, order, count, factors]), np.int32(iterations)


def _member(group: PyTree, index: int | slice) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], group)
