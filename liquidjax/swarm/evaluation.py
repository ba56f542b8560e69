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

from liquidjax import cfc
from liquidjax.errors import ConfigError, DataError, warn
from liquidjax.optim import Monitor, catalog
from liquidjax.search.pruning import median_bar
from liquidjax.swarm import losses
from liquidjax.swarm.folds import Fold, pool, portions
from liquidjax.swarm.losses import Loss
from liquidjax.swarm.models.cfc import MemberShape, PaddedNetwork
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training import loop, memory
from liquidjax.swarm.training.group import GroupRun
from liquidjax.swarm.training.history import Budget, History
from liquidjax.swarm.training.hosts import Hosts
from liquidjax.swarm.training.monitoring import DEFAULT_MONITORING, MonitorOptions
from liquidjax.swarm.training.plan import Demand, Group, Plan, Planner, distribute
from liquidjax.swarm.training.trainer import Job, Observer, Trainer
from liquidjax.swarm.trial import Trial, as_trial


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

    Returns:
        A trial for each particle, in the order given.
    """
    check_sequences(train, validation)
    if isinstance(particles, Mapping):
        raise ConfigError("particles is a list of dictionaries; put a single one in a list.")
    parsed = [Particle.parse(values, seed) for values in particles]
    budget = Budget(epochs, patience, windows_per_epoch, schedule=schedule)
    prune_against = list(prune_against)
    if not all(isinstance(trial, Trial) for trial in prune_against):
        raise ConfigError("prune_against is a list of trials, as evaluate returns them.")
    curves = [trial.val_losses for trial in prune_against if trial.status == "ok"]
    budget = dataclasses.replace(budget, prune_above=(median_bar(curves, epochs),))
    plan = Plan.for_this_machine(layout, memory_mb, precision)
    swarm = Swarm(
        train,
        validation,
        mode,
        plan,
        optimizer=optimizer,
        loss=loss,
        activation=activation,
        mixed_memory=mixed_memory,
    )
    warn_if_ignored(parsed, optimizer)
    if parsed:
        _warn_if_misread(train, validation)
        _warn_if_throttled(budget)
    if mode == "tau" and parsed:
        warn_if_forgetful(train, min(particle.tau_max for particle in parsed))
    watch = DEFAULT_MONITORING if monitor is None else MonitorOptions(monitor=monitor)
    return list(swarm.evaluate(parsed, budget, watch=watch).values())


class Swarm:
    """`evaluate` for a whole search: the data goes to the device once.

    With several `folds`, a particle is that many members, pooled into one trial. `form` is the
    rest of the `Spec` that all share.
    """

    def __init__(
        self,
        train: Sequences,
        validation: Sequences | None,
        mode: str,
        plan: Plan,
        keeps_outputs: bool = False,
        folds: Sequence[Fold] = (),
        optimizer: str = "adamw",
        loss: str | Loss | None = None,
        **form: Any,
    ) -> None:
        catalog.entry(optimizer)
        self.optimizer, self.train = optimizer, train
        self._folds, self._portions, self._validation = folds, portions(folds), validation
        self.base = cfc.Spec(train.input_size, 1, train.output_size, mode, **form)
        self._loss = losses.choose(loss, train, validation)
        self._plan, self._length = plan, train.length
        self._trainer = Trainer(train, validation)
        self._keeps_outputs, self._output_bytes = keeps_outputs, 0
        if keeps_outputs and validation is not None:
            self._output_bytes = 3 * memory.tree_bytes(validation.table.y)

    def with_optimizer(self, name: str) -> "Swarm":
        """The same swarm, sharing its data on the device, under another optimizer."""
        catalog.entry(name)
        other = copy.copy(self)
        other.optimizer = name
        return other

    def planner(self, particles: Sequence[Particle]) -> Planner:
        demands = [
            Demand(p.spec(self.base), p.batch_size) for p in particles for _ in self._portions
        ]
        room = self._plan.memory_mb * 10**6 - self._trainer.shared_bytes
        return Planner(self._plan, demands, self._length, room, self._output_bytes)

    def evaluate(
        self,
        particles: Sequence[Particle],
        budget: Budget,
        observe: Observer | None = None,
        hosts: Hosts | None = None,
        watch: MonitorOptions = DEFAULT_MONITORING,
    ) -> dict[int, Trial]:
        """Trials by their particle's index, in order: all of them, or this host's share."""
        if (count := len(self._portions)) == 1:
            return self._evaluate_members(particles, budget, observe, hosts, watch)
        assert self._validation is not None
        # A particle's folds stay on one host, to be pooled there.
        mine = range(len(particles))[
            slice(hosts.index, None, hosts.count) if hosts else slice(None)
        ]
        members = self._evaluate_members([particles[i] for i in mine], budget, observe, None, watch)
        return {
            i: pool([members[n * count + k] for k in range(count)], self._folds, self._validation)
            for n, i in enumerate(mine)
        }

    def alone(self, particle: Particle, budget: Budget) -> GroupRun:
        """One particle (its last fold) ready to train by itself, for timing."""
        planner, particles = self.planner([particle]), [particle] * len(self._portions)
        job = self._job(planner.group([len(particles) - 1]), particles, planner)
        with self._precision():
            return self._trainer.prepare(job, budget, DEFAULT_MONITORING, jax.local_devices()[0])

    def _precision(self) -> contextlib.AbstractContextManager:
        if self._plan.precision == "default":
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self._plan.precision)

    def _evaluate_members(
        self,
        particles: Sequence[Particle],
        budget: Budget,
        observe: Observer | None,
        hosts: Hosts | None,
        watch: MonitorOptions,
    ) -> dict[int, Trial]:
        planner = self.planner(particles)
        particles = [particle for particle in particles for _ in self._portions]
        index, count = (hosts.index, hosts.count) if hosts else (0, 1)
        by_host = distribute(
            planner.groups(), count, jax.device_count() if hosts else jax.local_device_count()
        )
        elsewhere = {i for h in range(count) if h != index for g in by_host[h] for i in g.indices}
        with self._precision():
            histories = self._train(by_host[index], particles, planner, budget, observe, watch)
        return {
            i: as_trial(particle, planner.demands[i].spec, histories.get(i))
            for i, particle in enumerate(particles)
            if i not in elsewhere
        }

    def _train(
        self,
        groups: list[Group],
        particles: Sequence[Particle],
        planner: Planner,
        budget: Budget,
        observe: Observer | None,
        watch: MonitorOptions,
    ) -> dict[int, History]:
        """A group that runs out of memory is retried smaller, until nothing smaller is left."""
        histories: dict[int, History] = {}
        rounds = collections.deque([groups])
        while rounds:
            groups = rounds.popleft()
            jobs = [self._job(group, particles, planner) for group in groups]
            results = self._trainer.run(jobs, budget, observe, planner.room, watch)
            for group, result in zip(groups, results, strict=True):
                if result is not None:
                    histories.update(zip(group.indices, result, strict=True))
                elif smaller := planner.smaller(group):
                    rounds.append(smaller)
                elif len(groups) > 1:  # It may have been crowded out by another group.
                    rounds.append([group])
        return histories

    def _job(self, group: Group, particles: Sequence[Particle], planner: Planner) -> Job:
        folds = len(self._portions)
        specs = {i: planner.demands[i].spec for i in group.indices}
        skips = min(s.backbone_depth for s in specs.values()) < group.envelope.backbone_depth
        members = [
            as_member(particles[i], MemberShape.of(specs[i], skips))._replace(
                portion=self._portions[i % folds]
            )
            for i in specs
        ]

        def label(i: int) -> str:
            particle = f"particle {i // folds}" if len(particles) > folds else ""
            return f"{particle} fold {i % folds + 1}".strip() if folds > 1 else particle

        model = PaddedNetwork(group.envelope, self._keeps_outputs, self._loss)
        labels = list(map(label, specs))
        return Job(model, group.tile, members, planner.bytes(group), self.optimizer, labels)


def as_member(particle: Particle, settings: Any) -> loop.Member:
    rates = ("learning_rate", "gradient_clip", "weight_decay", "momentum", "epsilon")
    values: dict[str, Any] = {name: float(getattr(particle, name)) for name in rates}
    values |= {name: np.int32(getattr(particle, name)) for name in ("seed", "batch_size")}
    return loop.Member(settings=settings, **values)


def check_sequences(train: object, validation: object) -> None:
    if not (isinstance(train, Sequences) and isinstance(validation, Sequences)):
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")


def warn_if_ignored(particles: Sequence[Particle], optimizer: str) -> None:
    for name in catalog.entry(optimizer).ignores:
        if any(getattr(particle, name) != getattr(Particle, name) for particle in particles):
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


def warn_if_forgetful(train: Sequences, tau_max: float) -> None:
    dt, mask = train.table.dt, train.table.mask
    typical = 1.0 if dt is None else float(np.median(dt if mask is None else dt[mask]))
    if typical > 10 * tau_max:
        warn(
            f"The median dt is {typical:g}, far above tau_max ({tau_max:g}), so the time constants"
            " have no effect. Raise tau_max, or make dt about 1 (for bars, use longer ones)."
        )
