"""A swarm's data on the device, and the training of any particles on it."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, warn
from liquidjax.hosts import ALONE, Hosts
from liquidjax.hyperparameters import HYPERPARAMETERS
from liquidjax.optim import Monitor, optimizers
from liquidjax.optim.optimizers import Recipe
from liquidjax.swarm import folds as folding
from liquidjax.swarm import forms, losses, metrics, units
from liquidjax.swarm.data.encoding import Encoding
from liquidjax.swarm.data.sequences import Sequences, padded
from liquidjax.swarm.data.timing import Timing
from liquidjax.swarm.folds import Fold
from liquidjax.swarm.forms import FORM
from liquidjax.swarm.losses import Loss
from liquidjax.swarm.model import Model
from liquidjax.swarm.optimizers import as_given
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import Budget, History, Job, MonitorOptions, Observer, Plan, Trainer
from liquidjax.swarm.training.blending import EitherPooling, Pooled
from liquidjax.swarm.training.demand import Demand
from liquidjax.swarm.training.group import GroupRun
from liquidjax.swarm.training.loop import Portion
from liquidjax.swarm.training.native import unimplemented
from liquidjax.swarm.training.network import PaddedNetwork
from liquidjax.swarm.training.plan import Group, Planner, distribute, float_bytes
from liquidjax.swarm.trial import Trial, as_trial


class Swarm:
    """`evaluate` for a whole search: the data goes to the device once.

    With several `folds`, a particle is that many members, pooled into one trial. `backend` is
    what the user asked for, and the `plan` has what that came to on this machine. The data has
    been matched to the `encoding`, which makes the networks' features and their `outputs`.
    A search sets `bounds` to the extremes of its space, to have its generations planned alike.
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
        encoding: Encoding | None = None,
        outputs: int | None = None,
        scales_targets: bool = False,
    ) -> None:
        optimizers.recipe(optimizer)
        self.optimizer, self.train, self.plan, self.init = optimizer, train, plan, init
        self._folds, self._is_frozen = folds, frozen is not None
        self.encoding = encoding = encoding or Encoding()
        outputs = outputs or losses.outputs_for(loss, train)
        self.sizes = encoding.feature_count(train.input_size), outputs
        self._target_loss = losses.choose(
            loss, train, validation, output_weights=output_weights, outputs=outputs
        )
        self.loss = train.loss if loss is None else loss

        def units_of(learnt: Sequences) -> units.Units:
            scaling = encoding.outputs
            if scales_targets:
                scaling = units.output_scaling(self.loss, learnt, self.sizes[1])
            return units.for_training(
                self._target_loss, scaling, learnt, output_weights is not None
            )

        # Each fold's, since it must learn nothing of its validation targets, not even their mean.
        self._units = [units_of(train)]
        if folds and scales_targets and self._units[0].outputs is not None:
            self._units = [units_of(train[np.array(fold.train) % len(train)]) for fold in folds]
        # The features of the validation sequences, beside their targets as the user gave them.
        is_one_set, train = train is validation, encoding.encoded(train)[0]
        self._validation = train if is_one_set else validation and encoding.encoded(validation)[0]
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
        self._trainer = Trainer(train, self._validation, frozen, monitor)
        self._keeps_outputs, self._backend = keeps_outputs, backend
        self.bounds: Sequence[Particle] = ()

    def warn_of_slips(self, particles: Sequence[Particle], budget: Budget) -> None:
        """Warns of what the user probably did not mean."""
        warn_if_ignored(particles, self.optimizer)
        if particles and self._validation is not None:
            _warn_if_misread(self.train, self._validation)
            _warn_if_throttled(budget)
        typical = Timing.of(self.train.arrays).usual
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
        """How many of the first of `models` to average: the most that are not plainly worse.

        With folds, only the last one's sequences count, as only its networks are kept.
        """
        if (data := self._validation) is None or len(models) == 1:
            return 1
        loss = metrics.with_folds(metrics.of_loss(self._target_loss, data), data, self._held_out)
        judge, last = (metric or loss).in_fold(-1), data[self._held_out[-1]]
        total, figures = np.zeros(()), []
        for count, model in enumerate(models, 1):
            total = total + model.outputs_for(last, last.has_target_at_each_step)
            figures.append(judge.jackknife(total / count))
        return 1 + metrics.last_as_good(np.array(figures))

    def check_init(self, particles: Sequence[Particle]) -> None:
        """Refuses a network that `init`'s weights do not fit."""
        if self.init is None:
            return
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

    def context(self, particle: Particle, budget: Budget, fold: int = -1) -> dict[str, Any]:
        """The fields of a trial that say how it was trained."""
        return {
            "optimizer": as_given(particle.optimizer or self.optimizer),
            "loss": self.loss,
            "output_weights": self.output_weights,
            "metric": budget.metric and budget.metric.name,
            "encoding": dataclasses.replace(self.encoding, outputs=self._units_in(fold).outputs),
        }

    def with_optimizer(self, name: str) -> "Swarm":
        """The same swarm, sharing its data on the device, under another optimizer."""
        optimizers.recipe(name)
        other = copy.copy(self)
        other.optimizer = name
        return other

    def planner(self, particles: Sequence[Particle], has_metric: bool = False) -> Planner:
        room, output_bytes = self.plan.memory_mb * 10**6 - self._trainer.shared_bytes, 0
        if (self._keeps_outputs or has_metric) and self._validation is not None:
            output_bytes = 3 * float_bytes() * len(self._validation.arrays.y) * self.sizes[1]
        return Planner(
            self.plan,
            self._demands(particles),
            length=len(self.train.arrays.steps),
            room=room,
            output_bytes=output_bytes,
            longest=self.train.length,
            validation_length=len(self._validation.arrays.steps) if self._validation else 0,
            bounds=self._demands(self.bounds) if self.plan.accelerator else (),
        )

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
        is_loss = budget.metric is None or budget.metric.is_loss
        return {
            i: folding.pool([members[n * count + k] for k in range(count)], self._weights, is_loss)
            for n, i in enumerate(mine)
        }

    @property
    def _held_out(self) -> list[range]:
        """Each fold's validation sequences."""
        return [fold.validation for fold in self._folds] or [range(len(self._validation or ()))]

    @functools.cached_property
    def _weights(self) -> list[Float[np.ndarray, " targets"]]:
        """Of each fold's validation targets."""
        arrays = cast(Sequences, self._validation).arrays
        (_, weight), places = arrays.scored_targets(), arrays.places
        return [weight[places[own.start] : places[own.stop]] for own in self._held_out]

    def _kept_outputs(self, history: History, fold: int) -> np.ndarray | None:
        if history.outputs is None or not self._keeps_outputs:
            return None
        data, outputs = (
            cast(Sequences, self._validation),
            history.outputs[: len(self._weights[fold])],
        )
        return data.shaped(outputs, True) if data.has_target_at_each_step else outputs[:, None]

    def alone(self, particle: Particle, budget: Budget) -> GroupRun:
        """One particle (its last fold) ready to train by itself, for timing."""
        planner, particles = self.planner([particle]), [particle] * len(self._portions)
        job = self._job(planner.group([len(particles) - 1]), particles, planner)
        with self._precision():
            return self._trainer.prepare(job, budget, jax.local_devices()[0])

    def _demands(self, particles: Sequence[Particle]) -> list[Demand]:
        """Each particle's, in each fold."""
        return [
            demand._replace(data=fold % len(self._units))
            for demand in map(self._demand, particles)
            for fold in range(len(self._portions))
        ]

    def _demand(self, particle: Particle) -> Demand:
        spec, optimizer = particle.spec(*self.sizes), particle.optimizer or self.optimizer
        lacked = unimplemented(particle.values)
        demand = Demand(particle.family, spec, particle["batch_size"], optimizer, lacked)
        demand.check_backend(self._backend)
        return demand

    def _units_in(self, fold: int) -> units.Units:
        """A member's place among all of them will do for its fold's."""
        return self._units[fold % len(self._units)]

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
        for i, history in histories.items():
            history.outputs = self._kept_outputs(history, i % len(self._portions))
        for history in histories.values() if self._validation is None else ():
            history.val_losses = []  # The loop put the training loss in their place.
        return {
            i: as_trial(p, planner.demands[i].spec, histories.get(i), **self.context(p, budget, i))
            for i, p in enumerate(particles)
            if i not in elsewhere
        }

    def _job(self, group: Group, particles: Sequence[Particle], planner: Planner) -> Job:
        folds, demands = len(self._portions), [planner.demands[i] for i in group.indices]
        own_units = self._units_in(group.indices[0])
        model, traced = _network(group, demands, planner.output_bytes > 0, own_units.loss)
        members = [
            particles[i].member(own, self._portions[i % folds])
            for i, own in zip(group.indices, traced, strict=True)
        ]

        def label(i: int) -> str:
            particle = f"particle {i // folds}" if len(particles) > folds else ""
            return f"{particle} fold {i % folds + 1}".strip() if folds > 1 else particle

        first = None
        if self.init is not None and not self._is_frozen:
            padded = group.family.padded(self.init.params, demands[0].spec, group.envelope)
            first = np.concatenate(jax.tree.leaves(padded), axis=None)
        return Job(
            model,
            group.tile,
            members,
            bytes=planner.bytes(group),
            optimizer=demands[0].optimizer,
            labels=list(map(label, group.indices)),
            first_params=first,
            native=group.native,
            units=own_units,
            idle=group.idle,
            validation_tile=group.validation_tile,
        )


def _network(
    group: Group, demands: Sequence[Demand], keeps_outputs: bool, loss: Loss
) -> tuple[PaddedNetwork, list[PyTree]]:
    """What the group trains, and what sets each of its members apart."""
    family, held = group.family, [*demands, *group.bounds]
    traced = family.traced(group.envelope, [demand.spec for demand in held])[: len(demands)]
    if all(demand.family.pooling == family.pooling for demand in held):
        return PaddedNetwork(family, group.envelope, keeps_outputs, loss), traced
    unpooled = dataclasses.replace(family, pooling="last")
    pooled = [Pooled(d.family.is_pooled, own) for d, own in zip(demands, traced, strict=True)]
    return EitherPooling(unpooled, group.envelope, keeps_outputs, loss), pooled


def warn_if_ignored(particles: Sequence[Particle], optimizer: str | Recipe) -> None:
    """A value that any of the particles' optimizers reads is taken to be meant for that one."""
    used = list(dict.fromkeys(particle.optimizer or optimizer for particle in particles))
    for name in optimizers.DIMENSIONS:
        is_set = any(particle[name] != HYPERPARAMETERS[name].default for particle in particles)
        if is_set and all(name in optimizers.recipe(one).ignores for one in used):
            shown = forms.label(as_given(used[0]))
            warn(f"The optimizer {shown} has no {name}, so setting it changes nothing.")


def _warn_if_misread(train: Sequences, validation: Sequences) -> None:
    if train.arrays.dt is None and validation.arrays.dt is not None:
        warn("Only validation has dt, so the training sequences' steps are all 1 apart.")
    if (
        not train.has_target_at_each_step
        and train.loss == "mse"
        and train.output_size == train.length > 1
        and train.schema.targets is None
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
