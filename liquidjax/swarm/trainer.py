"""Trains groups of any model side by side, on every core."""

import concurrent.futures
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jaxtyping import PyTree

from liquidjax.errors import DataError
from liquidjax.swarm import loop, machine
from liquidjax.swarm.group import Budget, GroupRun, History
from liquidjax.swarm.sequences import Sequences


class Job(NamedTuple):
    """Members that train as one vmapped batch."""

    model: loop.Model
    tile: int
    members: Sequence[loop.Member]


class Progress(NamedTuple):
    fraction: float
    compiling: bool


Observer = Callable[[Progress], None]


class Trainer:
    """Holds the data, and any frozen weights, on the device from one call to the next."""

    def __init__(
        self, train: Sequences, validation: Sequences | None, frozen: PyTree = None
    ) -> None:
        sizes = {(s.input_size, s.output_size) for s in (train, validation) if s is not None}
        if len(sizes) > 1:
            raise DataError(f"Training and validation data differ: {train} against {validation}.")
        shared = loop.Shared(train.table, None if validation is None else validation.table, frozen)
        self._shared = jax.device_put(shared, jax.local_devices()[0])

    def run(
        self, jobs: Sequence[Job], budget: Budget, observe: Observer | None = None
    ) -> list[list[History]]:
        """Trains the jobs in the order given. Returns each one's members' histories."""
        runs: list[GroupRun] = []
        members = sum(len(job.members) for job in jobs)

        def report(tracing: bool) -> None:
            if observe is not None:
                histories = [history for run in runs for history in run.histories]
                done = sum(h.stopped or len(h.val_losses) / budget.epochs for h in histories)
                observe(Progress(done / members, tracing or any(r.is_compiling for r in runs)))

        # XLA releases the GIL, so threads that each call a compiled program fill the cores.
        cancelled = threading.Event()
        pool = concurrent.futures.ThreadPoolExecutor(machine.lanes_per_device())
        try:
            pending = set()
            for job in jobs:
                report(tracing=True)
                runs.append(GroupRun(*job, self._shared, budget))
                pending.add(pool.submit(runs[-1].train, cancelled))
            while pending:
                finished, pending = concurrent.futures.wait(pending, timeout=0.2)
                for future in finished:
                    future.result()
                report(tracing=False)
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
        return [run.histories for run in runs]
