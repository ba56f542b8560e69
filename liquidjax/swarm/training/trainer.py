"""Trains groups of any model side by side, on every core or local device."""

import collections
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from liquidjax import machine
from liquidjax.optim import Monitor
from liquidjax.swarm.data.buckets import Buckets
from liquidjax.swarm.data.scaling import Scaling
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.training import loop, plan
from liquidjax.swarm.training.group import GroupRun
from liquidjax.swarm.training.history import Budget, History
from liquidjax.swarm.training.lanes import Lane, ended, wait_for
from liquidjax.swarm.training.monitoring import MonitorOptions
from liquidjax.swarm.training.programs import Job

# An accelerator's tile holds whole batches, and so nearly always a sequence of the longest kind.
_BUCKETS_CPU, _BUCKETS_ACCELERATOR = 3, 1
_SECONDS_TO_STOP = 0.2  # That the lanes are given after Ctrl-C.


class Progress(NamedTuple):
    """How far the jobs have come, and how the members that have started stand.

    Attributes:
        healthy: Training or trained in full, with no flag but perhaps "plateaued".
        stopped: Stopped early, for want of improvement or by pruning.
        diverged: Their latest validation loss is not finite.
        flagged: Training or trained in full, with some other flag raised.
    """

    fraction: float
    compiling: bool
    healthy: int = 0
    stopped: int = 0
    diverged: int = 0
    flagged: int = 0


Observer = Callable[[Progress], None]


class Trainer:
    """Holds the data, and any frozen weights, on each device from one call to the next."""

    def __init__(
        self,
        train: Sequences,
        validation: Sequences | None,
        frozen: PyTree = None,
        monitor: Monitor | MonitorOptions | None = None,
    ) -> None:
        if not isinstance(monitor, MonitorOptions):
            monitor = MonitorOptions() if monitor is None else MonitorOptions(monitor=monitor)
        self._monitoring = monitor
        held_out = None if validation is None else validation.arrays
        most = _BUCKETS_ACCELERATOR if machine.has_accelerator() else _BUCKETS_CPU
        self._shared = loop.Shared(
            train.arrays,
            held_out,
            frozen,
            train_buckets=Buckets.of(train.arrays, most),
            validation_buckets=None if held_out is None else Buckets.of(held_out, most),
        )
        self._copies: dict[jax.Device, loop.Shared] = {}
        self._scaled: dict[tuple[int, jax.Device], loop.Shared] = {}
        self.shared_bytes = plan.tree_bytes(self._shared)

    def run(
        self,
        jobs: Sequence[Job],
        budget: Budget,
        observe: Observer | None = None,
        room: float = math.inf,
    ) -> list[list[History] | None]:
        """Starts the jobs in order, each when a device has a free lane and `room` bytes allow.

        Returns each job's members' histories, or None if it ran out of memory.
        """
        waiting, runs = collections.deque(enumerate(jobs)), dict[int, GroupRun]()
        running: dict[Lane, tuple[int, jax.Device]] = {}
        results: list[list[History] | None] = [None] * len(jobs)
        lanes, devices = machine.lanes_per_device(), jax.local_devices()

        def report() -> None:
            if observe is not None:
                histories = [history for run in runs.values() for history in run.histories]
                done = sum(h.stopped or len(h.val_losses) / budget.epochs for h in histories)
                compiling = any(run.is_compiling for run in runs.values())
                standings = collections.Counter(history.standing for history in histories)
                members = sum(len(job.members) for job in jobs)
                observe(Progress(done / members, compiling, **standings))

        def free_device(job: Job) -> jax.Device | None:
            for device in devices:
                used = [jobs[i].bytes for i, where in running.values() if where == device]
                if not used or (len(used) < lanes and sum(used) + job.bytes <= room):
                    return device
            return None

        def share_cores() -> None:
            """When jobs run short, the kernel takes the idle lanes, each with its own memory."""
            if running:
                used = sum(jobs[i].bytes for i, _ in running.values())
                idle = lanes * len(devices) / len(running)
                threads.value = max(1, int(min(idle, room / max(1, used))))

        # XLA and the kernel release the GIL, so threads that each call one run side by side.
        cancelled, threads = threading.Event(), ctypes.c_int64(1)
        patience = None
        try:
            while waiting or running:
                while waiting and (device := free_device(waiting[0][1])) is not None:
                    i, job = waiting.popleft()
                    runs[i] = self.prepare(job._replace(threads=threads), budget, device)
                    running[Lane(functools.partial(runs[i].train, cancelled))] = (i, device)
                    report()
                share_cores()
                for lane in ended(running, 0.2):
                    i, _ = running.pop(lane)
                    if (error := lane.outcome.exception()) is None:
                        results[i] = runs[i].histories
                    elif not plan.is_exhausted(error):
                        raise error
                report()
        except KeyboardInterrupt:
            patience = _SECONDS_TO_STOP
            raise
        finally:
            cancelled.set()
            threads.value = 0
            wait_for(running, patience)
        return results

    def prepare(self, job: Job, budget: Budget, device: jax.Device) -> GroupRun:
        if device not in self._copies:
            self._copies[device] = jax.device_put(self._shared, device)
        shared = self._copies[device]
        if job.units.targets is not None:
            shared = self._standardized(shared, job.units.targets, device)
        return GroupRun(job, shared, budget, self._monitoring)

    def _standardized(
        self, shared: loop.Shared, scaling: Scaling, device: jax.Device
    ) -> loop.Shared:
        """With targets that are scaled before they are rounded. The inputs are not copied again."""
        if (key := (id(scaling), device)) not in self._scaled:
            given = (self._shared.train, self._shared.validation)
            y = jax.device_put([own and scaling.standardized(own.y) for own in given], device)
            validation = shared.validation and shared.validation.replace(y=y[1])
            train = shared.train.replace(y=y[0])
            self._scaled[key] = shared._replace(train=train, validation=validation)
        return self._scaled[key]
