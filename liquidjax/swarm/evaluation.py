"""Particles in, trials out."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from liquidjax import cfc
from liquidjax.errors import ConfigError, DataError, warn
from liquidjax.swarm import loop, memory
from liquidjax.swarm.folds import Fold, pool, portions
from liquidjax.swarm.group import Budget, History
from liquidjax.swarm.hosts import Hosts
from liquidjax.swarm.network import PaddedNetwork, Settings
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.plan import Demand, Group, Plan, Planner, deal
from liquidjax.swarm.pruning import median_bar
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.trainer import Job, Observer, Trainer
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
) -> list[Trial]:
    """Trains a CfC for each particle under mean squared error, with clipping and AdamW.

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

    Returns:
        A trial for each particle, in the order given.
    """
    if not (isinstance(train, Sequences) and isinstance(validation, Sequences)):
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")
    if isinstance(particles, Mapping):
        raise ConfigError("particles is a list of dictionaries; put a single one in a list.")
    parsed = [Particle.parse(values, seed) for values in particles]
    budget = Budget(epochs, patience, windows_per_epoch)
    curves = [trial.val_losses for trial in prune_against if trial.status == "ok"]
    budget = dataclasses.replace(budget, prune_above=(median_bar(curves, epochs),))
    swarm = Swarm(train, validation, mode, Plan.for_this_machine(layout, memory_mb, precision))
    if mode == "tau" and parsed:
        warn_if_forgetful(train, min(particle.tau_max for particle in parsed))
    return list(swarm.evaluate(parsed, budget).values())


class Swarm:
    """`evaluate` for a whole search: the data goes to the device once.

    With several `folds`, a particle is that many members, pooled into one trial.
    """

    def __init__(
        self,
        train: Sequences,
        validation: Sequences | None,
        mode: str,
        plan: Plan,
        keeps_outputs: bool = False,
        folds: Sequence[Fold] = (),
    ) -> None:
        self._folds, self._portions, self._validation = folds, portions(folds), validation
        self._base = cfc.Spec(train.input_size, 1, train.output_size, mode)
        self._plan, self._length = plan, train.length
        self._trainer = Trainer(train, validation)
        self._keeps_outputs, self._output_bytes = keeps_outputs, 0
        if keeps_outputs and validation is not None:
            self._output_bytes = 3 * memory.tree_bytes(validation.table.y)

    def planner(self, particles: Sequence[Particle]) -> Planner:
        demands = [
            Demand(p.spec(self._base), p.batch_size) for p in particles for _ in self._portions
        ]
        room = self._plan.memory_mb * 10**6 - self._trainer.shared_bytes
        return Planner(self._plan, demands, self._length, room, self._output_bytes)

    def evaluate(
        self,
        particles: Sequence[Particle],
        budget: Budget,
        observe: Observer | None = None,
        hosts: Hosts | None = None,
    ) -> dict[int, Trial]:
        """Trials by their particle's index, in order: all of them, or this host's share."""
        if (count := len(self._portions)) == 1:
            return self._evaluate_members(particles, budget, observe, hosts)
        assert self._validation is not None
        # A particle's folds stay on one host, to be pooled there.
        mine = range(len(particles))[
            slice(hosts.index, None, hosts.count) if hosts else slice(None)
        ]
        members = self._evaluate_members([particles[i] for i in mine], budget, observe, None)
        return {
            i: pool([members[n * count + k] for k in range(count)], self._folds, self._validation)
            for n, i in enumerate(mine)
        }

    def _evaluate_members(
        self,
        particles: Sequence[Particle],
        budget: Budget,
        observe: Observer | None,
        hosts: Hosts | None,
    ) -> dict[int, Trial]:
        planner = self.planner(particles)
        particles = [particle for particle in particles for _ in self._portions]
        index, count = (hosts.index, hosts.count) if hosts else (0, 1)
        dealt = deal(
            planner.groups(), count, jax.device_count() if hosts else jax.local_device_count()
        )
        elsewhere = {i for h in range(count) if h != index for g in dealt[h] for i in g.indices}
        with contextlib.ExitStack() as stack:
            if self._plan.precision != "default":
                stack.enter_context(jax.default_matmul_precision(self._plan.precision))
            histories = self._train(dealt[index], particles, planner, budget, observe)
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
    ) -> dict[int, History]:
        """A group that runs out of memory is retried smaller, until nothing smaller is left."""

        def job(group: Group) -> Job:
            specs = {i: planner.demands[i].spec for i in group.indices}
            skips = min(s.backbone_depth for s in specs.values()) < group.envelope.backbone_depth
            members = [
                as_member(particles[i], Settings.of(specs[i], skips))._replace(
                    portion=self._portions[i % len(self._portions)]
                )
                for i in specs
            ]
            model = PaddedNetwork(group.envelope, self._keeps_outputs)
            return Job(model, group.tile, members, planner.bytes(group))

        histories: dict[int, History] = {}
        rounds = collections.deque([groups])
        while rounds:
            groups = rounds.popleft()
            results = self._trainer.run(list(map(job, groups)), budget, observe, planner.room)
            for group, result in zip(groups, results, strict=True):
                if result is not None:
                    histories.update(zip(group.indices, result, strict=True))
                elif smaller := planner.smaller(group):
                    rounds.append(smaller)
                elif len(groups) > 1:  # It may have been crowded out by another group.
                    rounds.append([group])
        return histories


def as_member(particle: Particle, settings: Any) -> loop.Member:
    rates = ("learning_rate", "gradient_clip", "weight_decay", "momentum", "epsilon")
    values: dict[str, Any] = {name: float(getattr(particle, name)) for name in rates}
    values |= {name: np.int32(getattr(particle, name)) for name in ("seed", "batch_size")}
    return loop.Member(settings=settings, **values)


def warn_if_forgetful(train: Sequences, tau_max: float) -> None:
    dt, mask = train.table.dt, train.table.mask
    typical = 1.0 if dt is None else float(np.median(dt if mask is None else dt[mask]))
    if typical > 10 * tau_max:
        warn(
            f"The median dt is {typical:g}, far above tau_max ({tau_max:g}), so the time constants"
            " have no effect. Raise tau_max, or make dt about 1 (for bars, use longer ones)."
        )
