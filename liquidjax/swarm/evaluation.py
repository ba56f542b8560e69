"""Particles in, trials out."""

import collections
import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, DataError, warn
from liquidjax.hyperparameters import HYPERPARAMETERS
from liquidjax.optim import Monitor, optimizers
from liquidjax.search.loop import median_bar
from liquidjax.swarm import losses
from liquidjax.swarm.losses import Loss
from liquidjax.swarm.models import CfC, PaddedNetwork
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training import Budget, History, Job, MonitorOptions, Observer, Plan, Trainer
from liquidjax.swarm.training.group import GroupRun
from liquidjax.swarm.training.hosts import ALONE, Hosts
from liquidjax.swarm.training.plan import Demand, Group, Planner, distribute, tree_bytes
from liquidjax.swarm.trial import Fold, Trial, as_trial, pool, portions


def evaluate(
    particles: Sequence[Mapping[str, Any]],
    train: Sequences,
    validation: Sequences,
    *,
    mode: str = "tau",
    epochs: int = 10,
    patience: int = 10,
    seed: int = 0,
    layout: str = "auto",
    windows_per_epoch: int | None = None,
    prune_against: Sequence[Trial] = (),
    memory_mb: float | None = None,
    precision: str = "default",
    optimizer: str = "adamw",
    monitor: Monitor | None = None,
    activation: str = "lecun_tanh",
    mixed_memory: bool = False,
    loss: str | Loss | None = None,
    schedule: Callable[[np.ndarray], ArrayLike] | None = None,
    backend: str = "auto",
) -> list[Trial]:
    """Trains a CfC for each particle, with clipping by global norm.

    Each result is what that network would reach alone, whatever it was batched with.

    Args:
        particles: A dictionary of hyperparameters for each network; see docs/swarm.md.
        train: The sequences to train on.
        validation: The sequences that pick each network's best epoch.
        mode: The cell's mode.
        epochs: The most epochs.
        patience: A network stops after this many epochs without improvement.
        seed: For weights, order and dropout, unless a particle has its own `seed`.
        layout: "single" is one vmapped batch; "grouped" is batches of like cost; "auto" chooses.
        windows_per_epoch: Caps an epoch with a seeded sample of the training sequences.
        prune_against: Earlier trials. A network that trails their median is stopped early.
        memory_mb: What training may use on each device. Default: most of what is free.
        precision: Of matrix products. On a GPU, "highest" is float32 and "default" TensorFloat-32.
        optimizer: "adamw", "adam", "sgd", "hn_adam" or "bge_adam".
        monitor: The window, metrics and thresholds behind each trial's `health` and `convergence`.
            Default: only the loss and the gradient norm, which the flags need.
        activation: The backbone's.
        mixed_memory: Whether an LSTM step runs before each update.
        loss: "mse", "cross_entropy", or a function `(outputs, y)` that reduces their last axis.
            Default: "cross_entropy" for `Sequences.classes`, and otherwise "mse".
        schedule: A function from the epochs done, such as 2.25, to a factor on the learning rate:
            `optax.cosine_decay_schedule(1.0, epochs)`, for one.
        backend: "native" trains dense CfCs in the CPU kernel, and "jax" all in JAX. "auto" is
            "native" on a CPU that has a C++ compiler, unless the layout is "single".

    Returns:
        A trial for each particle, in the order given.
    """
    check_sequences(train, validation)
    if hasattr(particles, "keys"):
        raise ConfigError("particles is a list of dictionaries; put a single one in a list.")
    family = CfC(mode, activation, mixed_memory)
    parsed = [Particle.parse(values, family, seed) for values in particles]
    if seed and any(particle["seed"] != seed for particle in parsed):
        warn(
            f"seed={seed} is ignored where a particle has its own seed, as a trial's"
            " hyperparameters do. To retrain a trial on another seed, give trial.particle."
        )
    budget = Budget(epochs, patience, windows_per_epoch, schedule=schedule)
    prune_against = list(prune_against)
    if not all(isinstance(trial, Trial) for trial in prune_against):
        raise ConfigError("prune_against is a list of trials, as evaluate returns them.")
    plan = Plan.for_this_machine(layout, memory_mb, precision, backend)
    swarm = Swarm(train, validation, plan, optimizer=optimizer, loss=loss, monitor=monitor)
    swarm.warn_of_slips(parsed, budget)
    return list(swarm.evaluate(parsed, with_pruning(budget, prune_against)).values())


def with_pruning(budget: Budget, earlier: Sequence[Trial]) -> Budget:
    curves = [trial.val_losses for trial in earlier if trial.status == "ok"]
    return dataclasses.replace(budget, prune_above=(median_bar(curves, budget.epochs),))


class Swarm:
    """`evaluate` for a whole search: the data goes to the device once.

    With several `folds`, a particle is that many members, pooled into one trial.
    """

    def __init__(
        self,
        train: Sequences,
        validation: Sequences | None,
        plan: Plan,
        keeps_outputs: bool = False,
        folds: Sequence[Fold] = (),
        optimizer: str = "adamw",
        loss: str | Loss | None = None,
        monitor: Monitor | MonitorOptions | None = None,
    ) -> None:
        optimizers.entry(optimizer)
        self.optimizer, self.train, self.plan = optimizer, train, plan
        self._folds, self._portions, self._validation = folds, portions(folds), validation
        self._loss = losses.choose(loss, train, validation)
        self._trainer = Trainer(train, validation, monitor=monitor)
        self._keeps_outputs, self._output_bytes = keeps_outputs, 0
        if keeps_outputs and validation is not None:
            self._output_bytes = 3 * tree_bytes(validation.table.y)

    def warn_of_slips(self, particles: Sequence[Particle], budget: Budget) -> None:
        """Warns of what a user with arrays probably did not mean."""
        warn_if_ignored(particles, self.optimizer)
        if particles and self._validation is not None:
            _warn_if_misread(self.train, self._validation)
            _warn_if_throttled(budget)
        for family in dict.fromkeys(particle.family for particle in particles):
            family.check_data([p.values for p in particles if p.family == family], self.train)

    def with_optimizer(self, name: str) -> "Swarm":
        """The same swarm, sharing its data on the device, under another optimizer."""
        optimizers.entry(name)
        other = copy.copy(self)
        other.optimizer = name
        return other

    def planner(self, particles: Sequence[Particle]) -> Planner:
        sizes = self.train.input_size, self.train.output_size
        demands = [Demand(p.family, p.spec(*sizes), p["batch_size"]) for p in particles]
        demands = [demand for demand in demands for _ in self._portions]
        room = self.plan.memory_mb * 10**6 - self._trainer.shared_bytes
        return Planner(self.plan, demands, self.train.length, room, self._output_bytes)

    def evaluate(
        self,
        particles: Sequence[Particle],
        budget: Budget,
        observe: Observer | None = None,
        hosts: Hosts = ALONE,
    ) -> dict[int, Trial]:
        """Trials by their particle's index, in order: all of them, or this host's share."""
        if (count := len(self._portions)) == 1:
            return self._train(particles, budget, observe, hosts)
        assert self._validation is not None
        # A particle's folds stay on one host, to be pooled there.
        mine = range(hosts.index, len(particles), hosts.count)
        members = self._train([particles[i] for i in mine], budget, observe, ALONE)
        return {
            i: pool([members[n * count + k] for k in range(count)], self._folds, self._validation)
            for n, i in enumerate(mine)
        }

    def alone(self, particle: Particle, budget: Budget) -> GroupRun:
        """One particle (its last fold) ready to train by itself, for timing."""
        planner, particles = self.planner([particle]), [particle] * len(self._portions)
        job = self._job(planner.group([len(particles) - 1]), particles, planner)
        with self._precision():
            return self._trainer.prepare(job, budget, jax.local_devices()[0])

    def _precision(self) -> contextlib.AbstractContextManager:
        if self.plan.precision == "default":
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.plan.precision)

    def _train(
        self, particles: Sequence[Particle], budget: Budget, observe: Observer | None, hosts: Hosts
    ) -> dict[int, Trial]:
        """A group that runs out of memory is retried smaller, until nothing smaller is left."""
        planner = self.planner(particles)
        particles = [particle for particle in particles for _ in self._portions]
        devices = jax.device_count() if hosts.count > 1 else jax.local_device_count()
        shares = distribute(planner.groups(), hosts.count, devices)
        rounds = collections.deque([shares.pop(hosts.index)])
        elsewhere = {i for share in shares for group in share for i in group.indices}
        histories: dict[int, History] = {}
        while rounds:
            groups = rounds.popleft()
            jobs = [self._job(group, particles, planner) for group in groups]
            with self._precision():
                results = self._trainer.run(jobs, budget, observe, planner.room)
            for group, result in zip(groups, results, strict=True):
                if result is not None:
                    histories.update(zip(group.indices, result, strict=True))
                elif smaller := planner.smaller(group):
                    rounds.append(smaller)
                elif len(groups) > 1:  # It may have been crowded out by another group.
                    rounds.append([group])
        return {
            i: as_trial(particle, planner.demands[i].spec, histories.get(i))
            for i, particle in enumerate(particles)
            if i not in elsewhere
        }

    def _job(self, group: Group, particles: Sequence[Particle], planner: Planner) -> Job:
        folds = len(self._portions)
        specs = [planner.demands[i].spec for i in group.indices]
        traced = group.family.traced(group.envelope, specs)
        members = [
            particles[i].member(own, self._portions[i % folds])
            for i, own in zip(group.indices, traced, strict=True)
        ]

        def label(i: int) -> str:
            particle = f"particle {i // folds}" if len(particles) > folds else ""
            return f"{particle} fold {i % folds + 1}".strip() if folds > 1 else particle

        model = PaddedNetwork(group.family, group.envelope, self._keeps_outputs, self._loss)
        labels = list(map(label, group.indices))
        size = planner.bytes(group)
        return Job(model, group.tile, members, size, self.optimizer, labels, group.native)


def check_sequences(train: object, validation: object) -> None:
    if not (isinstance(train, Sequences) and isinstance(validation, Sequences)):
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")


def warn_if_ignored(particles: Sequence[Particle], optimizer: str) -> None:
    for name in optimizers.entry(optimizer).ignores:
        if any(particle[name] != HYPERPARAMETERS[name].default for particle in particles):
            warn(f"The optimizer {optimizer} has no {name}, so setting it changes nothing.")


def _warn_if_misread(train: Sequences, validation: Sequences) -> None:
    if (train.table.dt is None) != (validation.table.dt is None):
        warn("Only one of train and validation has dt, so the other's steps are all 1 apart.")
    by_sequence = len(train.table.y) != len(train.table.x)
    if by_sequence and train.loss == "mse" and train.output_size == train.length:
        warn(
            f"y is [n, {train.length}], which is read as {train.length} outputs at the last step."
            " For a target at each step, give y[..., None]."
        )


def _warn_if_throttled(budget: Budget) -> None:
    if budget.schedule is None:
        return
    if all(budget.factors(epoch, 2).max() <= 0.1 for epoch in range(budget.epochs)):
        warn(
            "The schedule never rises above 0.1. It is a factor on each particle's learning rate,"
            " not a rate, and counts epochs, not steps: give it a peak of 1."
        )
