"""Particles in, trials out."""

import collections
import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, DataError, unknown_name, warn
from liquidjax.hyperparameters import HYPERPARAMETERS
from liquidjax.optim import Monitor, optimizers
from liquidjax.optim.optimizers import Entry
from liquidjax.search import pruning
from liquidjax.swarm import forms, losses, metrics
from liquidjax.swarm.forms import FORM, Parser
from liquidjax.swarm.losses import Loss
from liquidjax.networks import PaddedNetwork
from liquidjax.swarm.optimizers import Factory, as_given
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences, padded
from liquidjax.swarm.training import Budget, History, Job, MonitorOptions, Observer, Plan, Trainer
from liquidjax.swarm.training.group import GroupRun
from liquidjax.hosts import ALONE, Hosts
from liquidjax.swarm.training.loop import Portion
from liquidjax.swarm.training.native import unimplemented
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
    optimizer: str | Factory = "adamw",
    monitor: Monitor | None = None,
    activation: str = "lecun_tanh",
    mixed_memory: bool = False,
    loss: str | Loss | None = None,
    schedule: Callable[[np.ndarray], ArrayLike] | None = None,
    backend: str = "auto",
    metric: str | metrics.Function | None = None,
    maximize: bool | None = None,
    output_weights: ArrayLike | None = None,
    init: Trial | None = None,
) -> list[Trial]:
    """Trains a network for each particle, with clipping by global norm.

    Each result is what that network would reach alone, whatever it was batched with.

    Args:
        particles: A dictionary of hyperparameters for each network; see docs/swarm.md. It may
            also set its `cell`, `layers`, `wiring`, `mode`, `activation`, `mixed_memory` and
            `optimizer`.
        train: The sequences to train on.
        validation: The sequences that pick each network's best epoch.
        mode: The CfC's: "tau", "gated", "no_gate" or "pure".
        epochs: The most epochs.
        patience: A network stops after this many epochs without improvement.
        seed: For weights, order and dropout, unless a particle has its own `seed`.
        layout: "single" is one vmapped batch; "grouped" is batches of like cost; "auto" chooses.
        windows_per_epoch: Caps an epoch with a seeded sample of the training sequences.
        prune_against: Earlier trials. A network that trails their median is stopped early.
        memory_mb: What training may use on each device. Default: most of what is free.
        precision: Of matrix products. On a GPU, "highest" is float32 and "default" TensorFloat-32.
        optimizer: "adamw", "adam", "sgd", "hn_adam", "bge_adam", or a function from the learning
            rate to any of optax's, such as `optax.lion`.
        monitor: The window, metrics and thresholds behind each trial's `health` and `convergence`.
            Default: only the loss and the gradient norm, which the flags need.
        activation: The backbone's: "lecun_tanh", "silu", "relu", "tanh" or "gelu".
        mixed_memory: Whether an LSTM step runs before each update.
        loss: "mse", "cross_entropy", or a function `(outputs, y)` that reduces their last axis.
            Default: "cross_entropy" for `Sequences.classes`, and otherwise "mse".
        schedule: A function from the epochs done, such as 2.25, to a factor on the learning rate:
            `optax.cosine_decay_schedule(1.0, epochs)`, for one.
        backend: "native" trains dense CfCs in the CPU kernel, and "jax" all in JAX. "auto" is
            "native" on a CPU that has a C++ compiler, unless the layout is "single".
        metric: What picks the best epoch, stops, prunes and ranks, in place of the validation
            loss: "accuracy", "auroc", or a function `(outputs, y)` of all the validation targets.
        maximize: Whether more of that function is better.
        output_weights: Each output's, or class's, weight in a named loss.
        init: A trial to train further. Every network starts from its weights, and takes its
            hyperparameters, optimizer and loss where they are left out.

    Returns:
        A trial for each particle, in the order given.
    """
    settings = dict(locals())
    if hasattr(particles, "keys"):
        raise ConfigError("particles is a list of dictionaries; put a single one in a list.")
    prune_against = list(prune_against)
    if not all(isinstance(trial, Trial) for trial in prune_against):
        raise ConfigError("prune_against is a list of trials, as evaluate returns them.")
    parser, swarm, budget = set_up(train, validation, settings)
    parsed = list(map(parser.particle, particles))
    if seed and any(particle["seed"] != seed for particle in parsed):
        warn(
            f"seed={seed} is ignored where a particle has its own seed, as a trial's"
            " hyperparameters do. To retrain a trial on another seed, give trial.particle."
        )
    swarm.warn_of_slips(parsed, budget)
    return list(swarm.evaluate(parsed, with_pruning(budget, prune_against)).values())


_DEFAULTS = {
    keyword.name: keyword.default
    for keyword in inspect.signature(evaluate).parameters.values()
    if keyword.kind is keyword.KEYWORD_ONLY and keyword.name != "prune_against"
}


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """All of `evaluate`'s keywords, for a call that passes some of them on."""
    for name in settings.keys() - _DEFAULTS.keys():
        if name in (*HYPERPARAMETERS, *FORM):
            raise ConfigError(f"{name} is a hyperparameter: put it in the space or the particle.")
        raise unknown_name("setting", name, _DEFAULTS)
    return _DEFAULTS | dict(settings)


def set_up(
    train: Sequences, validation: Sequences, settings: Mapping[str, Any]
) -> tuple[Parser, "Swarm", Budget]:
    """Checks `evaluate`'s keywords, and gives each to the part that reads it."""

    def some(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names}

    check_sequences(train, validation)
    form, cost = (
        some("mode", "activation", "mixed_memory", "optimizer"),
        some("loss", "output_weights"),
    )
    base: dict[str, Any] = {}
    if (init := settings["init"]) is not None:
        if not isinstance(init, Trial):
            raise ConfigError(
                f"init is a trial, as evaluate returns it; got {type(init).__name__}."
            )
        init._require_weights()
        base = init.particle | {name: v for name, v in form.items() if v != _DEFAULTS[name]}
        if cost["loss"] is None:
            given = cost["output_weights"]
            cost = {
                "loss": init.loss,
                "output_weights": init.output_weights if given is None else given,
            }
    parser = Parser(train.input_size, **form, seed=settings["seed"], base=base)
    plan = Plan.for_this_machine(**some("layout", "memory_mb", "precision", "backend"))
    keywords = cost | some("monitor", "init", "backend")
    swarm = Swarm(train, validation, plan, optimizer=parser.optimizer, **keywords)
    metric = metrics.to_rank(settings["metric"], settings["maximize"], validation, swarm.loss)
    budget = Budget(**some("epochs", "patience", "windows_per_epoch", "schedule"), metric=metric)
    return parser, swarm, budget


def with_pruning(
    budget: Budget, earlier: Sequence[Trial], median: bool = True, halving: bool = False
) -> Budget:
    metric = budget.metric
    if metric and any(t.status == "ok" and t.metric != metric.name for t in earlier):
        raise ConfigError(f"prune_against needs trials that were ranked by {metric.name} too.")

    def curve(trial: Trial) -> pruning.Curve:
        costs = list(map(metric.as_cost, trial.val_metrics)) if metric else trial.val_losses
        return pruning.Curve(trial.status, costs)

    bar = pruning.bar(list(map(curve, earlier)), budget.epochs, median, halving)
    return dataclasses.replace(budget, prune_above=(bar,))


class Swarm:
    """`evaluate` for a whole search: the data goes to the device once.

    With several `folds`, a particle is that many members, pooled into one trial. `backend` is
    what the user asked for, and the `plan` has what that came to on this machine.
    """

    def __init__(
        self,
        train: Sequences,
        validation: Sequences | None,
        plan: Plan,
        keeps_outputs: bool = False,
        folds: Sequence[Fold] = (),
        optimizer: str | Entry = "adamw",
        loss: str | Loss | None = None,
        monitor: Monitor | MonitorOptions | None = None,
        output_weights: ArrayLike | None = None,
        init: Trial | None = None,
        backend: str = "auto",
    ) -> None:
        optimizers.entry(optimizer)
        self.optimizer, self.train, self.plan, self.init = optimizer, train, plan, init
        self._folds, self._portions, self._validation = folds, portions(folds), validation
        self._cost = losses.choose(loss, train, validation, output_weights=output_weights)
        self.loss = train.loss if loss is None else loss
        self.output_weights = (
            None if output_weights is None else tuple(np.ravel(output_weights).tolist())
        )
        self._trainer = Trainer(train, validation, monitor=monitor)
        self._keeps_outputs, self._backend = keeps_outputs, backend

    @classmethod
    def unvalidated(
        cls, windows: Sequences, plan: Plan, optimizer: str, backend: str = "auto"
    ) -> "Swarm":
        """Keeps each network's last epoch. Series of similar length share a compiled program."""
        self = cls(padded(windows), None, plan, optimizer=optimizer, backend=backend)
        real = np.array([0, 0, len(windows)], np.int32)
        self._portions = [Portion._make([*real, np.zeros(0, np.int32)])]
        return self

    def warn_of_slips(self, particles: Sequence[Particle], budget: Budget) -> None:
        """Warns of what a user with arrays probably did not mean."""
        warn_if_ignored(particles, self.optimizer)
        if particles and self._validation is not None:
            _warn_if_misread(self.train, self._validation)
            _warn_if_throttled(budget)
        for family in dict.fromkeys(particle.family for particle in particles):
            family.check_data([p.values for p in particles if p.family == family], self.train)

    def check_init(self, particles: Sequence[Particle]) -> None:
        """Refuses a network that `init`'s weights do not fit."""
        if self.init is None:
            return
        self.init._check_sizes(self.train)
        form, shapes = self.init.family.form, jax.tree.map(np.shape, self.init.params)
        for particle in particles:
            own = particle.family.shapes(particle.spec(*self.sizes))
            if particle.family.form != form or jax.tree.map(np.shape, own) != shapes:
                asked, has = particle.family.form | dict(particle.values), self.init.particle | form
                fixed = (*FORM[:-1], "hidden_size", "backbone_depth", "backbone_width")
                changed = [name for name in fixed if asked.get(name) != has.get(name)]
                raise ConfigError(
                    f"With init=, a network keeps that trial's shape, and its {changed[0]} is"
                    f" {forms.label(has.get(changed[0]))}. Leave {changed[0]} out."
                )

    @property
    def sizes(self) -> tuple[int, int]:
        return self.train.input_size, self.train.output_size

    def context(self, particle: Particle, budget: Budget) -> dict[str, Any]:
        """The fields of a trial that say how it was trained."""
        return {
            "optimizer": as_given(particle.optimizer or self.optimizer),
            "loss": self.loss,
            "output_weights": self.output_weights,
            "metric": budget.metric and budget.metric.name,
        }

    def with_optimizer(self, name: str) -> "Swarm":
        """The same swarm, sharing its data on the device, under another optimizer."""
        optimizers.entry(name)
        other = copy.copy(self)
        other.optimizer = name
        return other

    def planner(self, particles: Sequence[Particle], has_metric: bool = False) -> Planner:
        demands = [demand for demand in map(self._demand, particles) for _ in self._portions]
        room, output_bytes = self.plan.memory_mb * 10**6 - self._trainer.shared_bytes, 0
        if (self._keeps_outputs or has_metric) and self._validation is not None:
            output_bytes = 3 * tree_bytes(self._validation.table.y)
        return Planner(self.plan, demands, self.train.length, room, output_bytes)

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

    def _demand(self, particle: Particle) -> Demand:
        spec, optimizer = particle.spec(*self.sizes), particle.optimizer or self.optimizer
        lacked = unimplemented(particle.values)
        demand = Demand(particle.family, spec, particle["batch_size"], optimizer, lacked)
        demand.check_backend(self._backend)
        return demand

    def _precision(self) -> contextlib.AbstractContextManager:
        if self.plan.precision == "default":
            return contextlib.nullcontext()
        return jax.default_matmul_precision(self.plan.precision)

    def _train(
        self, particles: Sequence[Particle], budget: Budget, observe: Observer | None, hosts: Hosts
    ) -> dict[int, Trial]:
        """A group that runs out of memory is retried smaller, until nothing smaller is left."""
        self.check_init(particles)
        planner = self.planner(particles, budget.metric is not None)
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
            i: as_trial(p, planner.demands[i].spec, histories.get(i), **self.context(p, budget))
            for i, p in enumerate(particles)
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

        model = PaddedNetwork(group.family, group.envelope, planner.output_bytes > 0, self._cost)
        optimizer = planner.demands[group.indices[0]].optimizer
        labels, size = list(map(label, group.indices)), planner.bytes(group)
        first = None
        if self.init is not None:
            padded = group.family.padded(self.init.params, specs[0], group.envelope)
            first = np.concatenate(jax.tree.leaves(padded), axis=None)
        return Job(model, group.tile, members, size, optimizer, labels, first, group.native)


def check_sequences(train: object, validation: object) -> None:
    if not (isinstance(train, Sequences) and isinstance(validation, Sequences)):
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")


def warn_if_ignored(particles: Sequence[Particle], optimizer: str | Entry) -> None:
    """A value that any of the particles' optimizers reads is taken to be meant for that one."""
    used = list(dict.fromkeys(particle.optimizer or optimizer for particle in particles))
    for name in optimizers.DIMENSIONS:
        is_set = any(particle[name] != HYPERPARAMETERS[name].default for particle in particles)
        if is_set and all(name in optimizers.entry(one).ignores for one in used):
            shown = forms.label(as_given(used[0]))
            warn(f"The optimizer {shown} has no {name}, so setting it changes nothing.")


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
