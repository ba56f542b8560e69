"""Particles in, trials out."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from liquidjax import cfc
from liquidjax.cfc import parameters
from liquidjax.errors import ConfigError, DataError, warn
from liquidjax.swarm import loop
from liquidjax.swarm.group import Budget, History
from liquidjax.swarm.network import PaddedNetwork, Settings
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.plan import Demand, Plan
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.trainer import Job, Observer, Trainer


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """One particle's result. What a diverged trial lacks is None.

    Attributes:
        hyperparameters: The particle, with defaults filled in.
        status: "ok", or "diverged" if no validation loss was ever finite.
        val_loss: The best epoch's validation loss.
        train_loss: That epoch's mean training loss, dropout included.
        epochs: Epochs trained.
        best_epoch: The epoch whose weights were kept, counted from 1.
        train_losses: Each epoch's training loss.
        val_losses: Each epoch's validation loss.
        seconds: This trial's share of its batch's training time.
        spec: The network, at its true size.
        params: The best epoch's weights, at that size.
    """

    hyperparameters: dict[str, float]
    status: str
    val_loss: float | None
    train_loss: float | None
    epochs: int
    best_epoch: int | None
    train_losses: tuple[float, ...] = dataclasses.field(repr=False)
    val_losses: tuple[float, ...] = dataclasses.field(repr=False)
    seconds: float
    spec: cfc.Spec = dataclasses.field(repr=False)
    params: parameters.Params | None = dataclasses.field(repr=False)
    # The best epoch's validation outputs, where a `Swarm` was asked to keep them.
    outputs: Float[np.ndarray, "n labels outputs"] | None = dataclasses.field(repr=False)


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

    Returns:
        A trial for each particle, in the order given.
    """
    if not (isinstance(train, Sequences) and isinstance(validation, Sequences)):
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")
    if isinstance(particles, Mapping):
        raise ConfigError("particles is a list of dictionaries; put a single one in a list.")
    parsed = [Particle.parse(values, seed) for values in particles]
    budget = Budget(epochs, patience, windows_per_epoch)
    swarm = Swarm(train, validation, mode, Plan.for_this_machine(layout))
    if mode == "tau" and parsed:
        warn_if_forgetful(train, min(particle.tau_max for particle in parsed))
    return swarm.evaluate(parsed, budget)


class Swarm:
    """`evaluate` for a whole search: the data goes to the device once."""

    def __init__(
        self,
        train: Sequences,
        validation: Sequences | None,
        mode: str,
        plan: Plan,
        keeps_outputs: bool = False,
    ) -> None:
        self._base = cfc.Spec(train.input_size, 1, train.output_size, mode)
        self._plan, self._keeps_outputs = plan, keeps_outputs
        self._trainer = Trainer(train, validation)

    def evaluate(
        self, particles: Sequence[Particle], budget: Budget, observe: Observer | None = None
    ) -> list[Trial]:
        if not particles:
            return []
        specs = [particle.spec(self._base) for particle in particles]
        demands = [Demand(s, p.batch_size) for s, p in zip(specs, particles, strict=True)]
        groups = self._plan.groups(demands)
        jobs = [
            Job(
                PaddedNetwork(shape.envelope, self._keeps_outputs),
                shape.tile,
                [as_member(particles[i], Settings.of(specs[i])) for i in indices],
            )
            for indices, shape in groups
        ]
        trials = {
            i: _trial(particles[i], specs[i], history)
            for group, histories in zip(
                groups, self._trainer.run(jobs, budget, observe), strict=True
            )
            for i, history in zip(group.indices, histories, strict=True)
        }
        return [trials[i] for i in range(len(particles))]


def as_member(particle: Particle, settings: Any) -> loop.Member:
    rates = ("learning_rate", "gradient_clip", "weight_decay", "momentum", "epsilon")
    values: dict[str, Any] = {name: float(getattr(particle, name)) for name in rates}
    values |= {name: np.int32(getattr(particle, name)) for name in ("seed", "batch_size")}
    return loop.Member(settings=settings, **values)


def _trial(particle: Particle, spec: cfc.Spec, history: History) -> Trial:
    best = history.best_epoch

    def at_best(losses: list[float]) -> float | None:
        return losses[best - 1] if best and math.isfinite(losses[best - 1]) else None

    return Trial(
        hyperparameters=dataclasses.asdict(particle),
        status="ok" if best else "diverged",
        val_loss=at_best(history.val_losses),
        train_loss=at_best(history.train_losses),
        epochs=len(history.val_losses),
        best_epoch=best or None,
        train_losses=tuple(history.train_losses),
        val_losses=tuple(history.val_losses),
        seconds=history.seconds,
        spec=spec,
        params=parameters.trim(history.params, spec) if best else None,
        outputs=history.outputs,
    )


def warn_if_forgetful(train: Sequences, tau_max: float) -> None:
    dt, mask = train.table.dt, train.table.mask
    typical = 1.0 if dt is None else float(np.median(dt if mask is None else dt[mask]))
    if typical > 10 * tau_max:
        warn(
            f"The median dt is {typical:g}, far above tau_max ({tau_max:g}), so the time constants"
            " have no effect. Raise tau_max, or make dt about 1 (for bars, use longer ones)."
        )
