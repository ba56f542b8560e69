"""Particles in, trials out."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, DataError, unknown_name, warn
from liquidjax.hosts import ALONE, Hosts
from liquidjax.hyperparameters import HYPERPARAMETERS
from liquidjax.optim import Monitor, optimizers
from liquidjax.optim.optimizers import Recipe
from liquidjax.search import pruning
from liquidjax.swarm import folds as folding
from liquidjax.swarm import forms, losses, metrics
from liquidjax.swarm.folds import Fold
from liquidjax.swarm.forms import FORM, Parser
from liquidjax.swarm.losses import Loss
from liquidjax.swarm.model import Model
from liquidjax.swarm.optimizers import Factory, as_given
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences, padded, scored_targets
from liquidjax.swarm.training import Budget, History, Job, MonitorOptions, Observer, Plan, Trainer
from liquidjax.swarm.training.group import GroupRun
from liquidjax.swarm.training.loop import Portion
from liquidjax.swarm.training.native import unimplemented
from liquidjax.swarm.training.network import PaddedNetwork
from liquidjax.swarm.training.plan import Demand, Group, Planner, distribute, tree_bytes
from liquidjax.swarm.trial import Trial, as_trial


def evaluate(
    particles: Sequence[Mapping[str, Any]],
    train: Sequences,
    validation: Sequences | None,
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
    monitor: Monitor | MonitorOptions | None = None,
    activation: str = "lecun_tanh",
    mixed_memory: bool = False,
    loss: str | Loss | None = None,
    schedule: Callable[[np.ndarray], ArrayLike] | None = None,
    backend: str = "auto",
    metric: str | metrics.Function | None = None,
    maximize: bool | None = None,
    output_weights: ArrayLike | None = None,
    init: Trial | None = None,
    folds: int | Sequence[Fold] | None = None,
    observe: Observer | None = None,
) -> list[Trial]:
    """Trains a network for each particle, with clipping by global norm.

    Each result is what that network would reach alone, whatever it was batched with.

    Args:
        particles: A dictionary of hyperparameters for each network; see docs/swarm.md. It may
            also set its `cell`, `layers`, `wiring`, `mode`, `activation`, `mixed_memory` and
            `optimizer`.
        train: The sequences to train on.
        validation: The sequences that pick each network's best epoch. With none and no `folds`,
            the last epoch is kept, and a trial has no `val_loss`.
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
        folds: With no `validation`, how many folds to cut `train` into; or a `Fold` for each. A
            particle trains once in each fold, and its figures are their means.
        observe: Is given the progress, whose `fraction` goes from 0 to 1, a few times a second.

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
    return list(swarm.evaluate(parsed, with_pruning(budget, prune_against), observe).values())


_DEFAULTS = {
    keyword.name: keyword.default
    for keyword in inspect.signature(evaluate).parameters.values()
    if keyword.kind is keyword.KEYWORD_ONLY and keyword.name not in ("prune_against", "observe")
}


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """All of `evaluate`'s keywords, for a call that passes some of them on."""
    for name in settings.keys() - _DEFAULTS.keys():
        if name in (*HYPERPARAMETERS, *FORM):
            raise ConfigError(f"{name} is a hyperparameter: put it in the space or the particle.")
        raise unknown_name("setting", name, _DEFAULTS)
    return _DEFAULTS | dict(settings)


def set_up(
    train: Sequences,
    validation: Sequences | None,
    settings: Mapping[str, Any],
    keeps_outputs: bool = False,
    frozen: PyTree = None,
) -> tuple[Parser, "Swarm", Budget]:
    """Checks `evaluate`'s keywords, and gives each to the part that reads it."""

    def some(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names}

    train, validation, folds = _with_folds(train, validation, **some("folds", "seed"))
    form, scoring = (
        some("mode", "activation", "mixed_memory", "optimizer"),
        some("loss", "output_weights"),
    )
    base: dict[str, Any] = {}
    if (init := settings["init"]) is not None:
        if not isinstance(init, Trial):
            raise ConfigError(
                f"init is a trial, as evaluate returns it; got {type(init).__name__}."
            )
        if len(init.require_model().networks) > 1:
            raise ConfigError("init is a trial of one network, and this one has an average.")
        if init.require_model().scaling is not None and frozen is None:
            raise ConfigError(
                "init has a model that scales its inputs, and training does not. Train the"
                " unscaled trial further on scaled data, or adapt this one."
            )
        base = init.particle | {name: v for name, v in form.items() if v != _DEFAULTS[name]}
        if scoring["loss"] is None:
            given = scoring["output_weights"]
            scoring = {
                "loss": init.loss,
                "output_weights": init.output_weights if given is None else given,
            }
    parser = Parser(train.input_size, **form, seed=settings["seed"], base=base)
    plan = Plan.for_this_machine(**some("layout", "memory_mb", "precision", "backend"))
    keywords = scoring | some("monitor", "init", "backend") | {"frozen": frozen}
    swarm = Swarm(train, validation, plan, keeps_outputs, folds, parser.optimizer, **keywords)
    if validation is None and settings["metric"] is not None:
        raise ConfigError("A metric is of the validation sequences. Give some, or folds.")
    ranked = validation or train, swarm.loss, [fold.validation for fold in folds]
    metric = metrics.to_rank(settings["metric"], settings["maximize"], *ranked)
    budget = Budget(**some("epochs", "patience", "windows_per_epoch", "schedule"), metric=metric)
    return parser, swarm, budget


def _with_folds(
    train: Sequences, validation: Sequences | None, folds: int | Sequence[Fold] | None, seed: int
) -> tuple[Sequences, Sequences | None, Sequence[Fold]]:
    if not (isinstance(train, Sequences) and isinstance(validation, Sequences | None)):
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")
    if folds is None:
        return train, validation, ()
    if isinstance(folds, list | tuple):
        folding.check(folds, train, validation)
        return train, validation or train, folds
    if validation is not None:
        raise ConfigError(f"folds={folds!r} takes its validation from train. Give None for it.")
    train, cut = folding.cross_validation(train, cast(int, folds), seed)
    return train, train, cut


def with_pruning(
    budget: Budget, earlier: Sequence[Trial], median: bool = True, halving: bool = False
) -> Budget:
    """The budget, with the limits that `earlier` trials set in each of their folds."""
    metric = budget.metric
    if metric and any(t.status == "ok" and t.metric != metric.name for t in earlier):
        raise ConfigError(f"prune_against needs trials that were ranked by {metric.name} too.")

    def curve(trial: Trial, fold: int) -> pruning.Curve:
        own = trial.folds[fold] if trial.folds else trial
        values = list(map(metric.to_minimize, own.val_metrics)) if metric else own.val_losses
        return pruning.Curve(trial.status, values)

    count = max((len(trial.folds) for trial in earlier), default=0) or 1
    limits = (
        pruning.limits([curve(t, fold) for t in earlier], budget.epochs, median, halving, count)
        for fold in range(count)
    )
    return dataclasses.replace(budget, prune_above=tuple(limits))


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
        optimizer: str | Recipe = "adamw",
        loss: str | Loss | None = None,
        monitor: Monitor | MonitorOptions | None = None,
        output_weights: ArrayLike | None = None,
        init: Trial | None = None,
        backend: str = "auto",
        frozen: PyTree = None,
    ) -> None:
        optimizers.recipe(optimizer)
        self.optimizer, self.train, self.plan, self.init = optimizer, train, plan, init
        self._folds, self._validation, self._is_frozen = folds, validation, frozen is not None
        self._target_loss = losses.choose(loss, train, validation, output_weights=output_weights)
        self.loss = train.loss if loss is None else loss
        self.output_weights = (
            None if output_weights is None else tuple(np.ravel(output_weights).tolist())
        )
        self._portions: Sequence[Portion | None] = [None]
        if validation is None:  # Data of similar length then shares a compiled program.
            self._portions, train = (
                folding.portions([Fold(range(len(train)), range(0))]),
                padded(train),
            )
        elif list(folds) not in ([], [Fold(range(len(train)), range(len(validation)))]):
            self._portions = folding.portions(folds)
        self._trainer = Trainer(train, validation, frozen, monitor)
        self._keeps_outputs, self._backend = keeps_outputs, backend

    def warn_of_slips(self, particles: Sequence[Particle], budget: Budget) -> None:
        """Warns of what the user probably did not mean."""
        warn_if_ignored(particles, self.optimizer)
        if particles and self._validation is not None:
            _warn_if_misread(self.train, self._validation)
            _warn_if_throttled(budget)
        dt, mask = self.train.arrays.dt, self.train.arrays.mask
        typical = 1.0 if dt is None else float(np.median(dt if mask is None else dt[mask]))
        for family in dict.fromkeys(particle.family for particle in particles):
            family.check_dt([p.values for p in particles if p.family == family], typical)

    def check_fits(self, particles: Sequence[Particle]) -> None:
        """Refuses to begin if none of these could be trained, even alone."""
        planner = self.planner(particles)
        if not planner.groups():
            least = min(planner.bytes(planner.group([i])) for i in range(len(planner.demands)))
            needed = self.plan.memory_mb + (least - planner.room) / 10**6
            raise ConfigError(
                f"The smallest network asked for needs about {needed:,.0f} MB with the data, and"
                f" {self.plan.memory_mb:,} MB can be used. Lower hidden_size, or raise memory_mb."
            )

    def best_count(self, models: Sequence[Model], metric: metrics.Metric | None) -> int:
        """How many of the first of `models` make the average that validates best.

        With folds, only the last one's sequences count, as only its networks are kept.
        """
        if (data := self._validation) is None or len(models) == 1:
            return 1
        ranges = [fold.validation for fold in self._folds[-1:]]
        loss = dataclasses.replace(metrics.choose(self._target_loss, data, self.loss), folds=ranges)
        judges = [dataclasses.replace(metric, folds=ranges), loss] if metric else [loss]
        own = ranges[0] if ranges else slice(None)
        total, ranks = np.zeros(()), []
        for count, model in enumerate(models, 1):
            total = total + model.predict(data).reshape(loss.y.shape)[own]
            ranks.append([judge.to_minimize(judge.of_fold(0, total / count)) for judge in judges])
        return 1 + ranks.index(min(ranks))

    def check_init(self, particles: Sequence[Particle]) -> None:
        """Refuses a network that `init`'s weights do not fit."""
        if self.init is None:
            return
        self.init.require_model().check_sizes(self.train)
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
        optimizers.recipe(name)
        other = copy.copy(self)
        other.optimizer = name
        return other

    def planner(self, particles: Sequence[Particle], has_metric: bool = False) -> Planner:
        demands = [demand for demand in map(self._demand, particles) for _ in self._portions]
        room, output_bytes = self.plan.memory_mb * 10**6 - self._trainer.shared_bytes, 0
        if (self._keeps_outputs or has_metric) and self._validation is not None:
            output_bytes = 3 * tree_bytes(self._validation.arrays.y)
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
        # A particle's folds stay on one host, to be pooled there.
        mine = range(hosts.index, len(particles), hosts.count)
        members = self._train([particles[i] for i in mine], budget, observe, ALONE)
        return {
            i: folding.pool(
                [members[n * count + k] for k in range(count)], self._folds, self._weights
            )
            for n, i in enumerate(mine)
        }

    @functools.cached_property
    def _weights(self) -> list[float]:
        """Of each fold's validation targets."""
        _, weight = scored_targets(cast(Sequences, self._validation))
        return [weight[fold.validation].sum(dtype=float) for fold in self._folds]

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
        if not self._is_frozen:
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
        for history in () if self._keeps_outputs else histories.values():
            history.outputs = None
        for history in histories.values() if self._validation is None else ():
            history.val_losses = []  # The loop put the training loss in their place.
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

        model = PaddedNetwork(
            group.family, group.envelope, planner.output_bytes > 0, self._target_loss
        )
        optimizer = planner.demands[group.indices[0]].optimizer
        labels, size = list(map(label, group.indices)), planner.bytes(group)
        first = None
        if self.init is not None and not self._is_frozen:
            padded = group.family.padded(self.init.params, specs[0], group.envelope)
            first = np.concatenate(jax.tree.leaves(padded), axis=None)
        return Job(model, group.tile, members, size, optimizer, labels, first, group.native)


def warn_if_ignored(particles: Sequence[Particle], optimizer: str | Recipe) -> None:
    """A value that any of the particles' optimizers reads is taken to be meant for that one."""
    used = list(dict.fromkeys(particle.optimizer or optimizer for particle in particles))
    for name in optimizers.DIMENSIONS:
        is_set = any(particle[name] != HYPERPARAMETERS[name].default for particle in particles)
        if is_set and all(name in optimizers.recipe(one).ignores for one in used):
            shown = forms.label(as_given(used[0]))
            warn(f"The optimizer {shown} has no {name}, so setting it changes nothing.")


def _warn_if_misread(train: Sequences, validation: Sequences) -> None:
    if (train.arrays.dt is None) != (validation.arrays.dt is None):
        warn("Only one of train and validation has dt, so the other's steps are all 1 apart.")
    if (
        not train.has_target_at_each_step
        and train.loss == "mse"
        and train.output_size == train.length
    ):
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
