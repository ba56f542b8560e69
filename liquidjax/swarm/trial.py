"""One particle's result, and its pooling over folds."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from liquidjax.errors import DataError, RunError
from liquidjax.optim.monitoring.flags import FLAGS
from liquidjax.optim.monitoring.reports import Convergence
from liquidjax.optim.monitoring.tracker import Tracking
from liquidjax.swarm.models import CfC, Family, Spec
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences, as_floats, scored_steps
from liquidjax.swarm.training import History, loop

_STEPS_AT_ONCE = 2**15
_predict = jax.jit(lambda family, *rest: family.predict(*rest), static_argnums=(0, 1))
_WORST_FIRST = ("too_large", "diverged", "pruned", "ok")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """One particle's result. What a failed trial lacks is None.

    Attributes:
        hyperparameters: The particle, with defaults filled in.
        status: "ok"; "pruned" if it was stopped for trailing earlier trials; "diverged" if no
            validation loss was ever finite; "too_large" if it cannot fit in memory even alone.
        val_loss: The best epoch's validation loss.
        train_loss: That epoch's mean training loss, dropout included.
        epochs: Epochs trained.
        best_epoch: The epoch whose weights were kept, counted from 1.
        train_losses: Each epoch's training loss.
        val_losses: Each epoch's validation loss.
        seconds: This trial's share of its batch's training time.
        spec: The network, at its true size.
        params: The best epoch's weights, at that size.
        health: The monitor's flags that training raised.
        convergence: The monitor's report on the training loss and the gradients, step by step.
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
    spec: Spec = dataclasses.field(repr=False)
    params: PyTree | None = dataclasses.field(repr=False)
    # The best epoch's validation outputs, where a `Swarm` was asked to keep them.
    outputs: Float[np.ndarray, "n labels outputs"] | None = dataclasses.field(repr=False)
    health: list[str] = dataclasses.field(default_factory=list)
    convergence: Convergence | None = dataclasses.field(default=None, repr=False)
    # Sensitivity during training, where a `MonitorOptions` asked for it.
    sensitivity: Tracking | None = dataclasses.field(default=None, repr=False)
    family: Family = dataclasses.field(default=CfC(), repr=False)
    # Each fold's own trial, where a `Swarm` was given several.
    folds: tuple["Trial", ...] = dataclasses.field(default=(), repr=False)

    def predict(
        self, x: ArrayLike, dt: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> Float[np.ndarray, "n time outputs"]:
        """The outputs at every step of `x [n, time, features]`; for classes, their logits.

        A hidden step repeats the output before it, so `[:, -1]` is the last visible step's.
        """
        if self.params is None:
            why = "a search keeps only its best's" if self.best_epoch else f"it is {self.status}"
            raise RunError(f"This trial has no weights: {why}.")
        x = as_floats("x", x)
        if x.ndim != 3 or not x.size:
            raise DataError(f"x must have shape [n, time, features], none zero; got {x.shape}.")
        dt, mask = _per_step("dt", dt, x), _per_step("mask", mask, x)
        visible = True if mask is None else mask != 0
        for name, values in {"x": x, "dt": None if dt is None else dt[..., None]}.items():
            if values is not None and (bad := visible & ~np.isfinite(values).all(axis=2)).any():
                sequence, step = np.argwhere(bad)[0]
                raise DataError(
                    f"{name} is not finite at step {step} of sequence {sequence}, which would spoil"
                    " every output from there on. Fill it in, or hide the step with mask=."
                )
        if dt is not None and np.any(dt < 0, where=visible):
            raise DataError("dt is negative at a visible step. It is the time since the last one.")
        given = [x, dt, mask]
        size = max(1, _STEPS_AT_ONCE // x.shape[1])
        chunks = (
            [a if a is None else a[i : i + size] for a in given] for i in range(0, len(x), size)
        )
        return np.concatenate([_predict(self.family, self.spec, self.params, *c) for c in chunks])


def _per_step(name: str, values: ArrayLike | None, x: np.ndarray) -> np.ndarray | None:
    if values is not None and np.shape(values) != x.shape[:2]:
        raise DataError(f"{name} must have shape {x.shape[:2]}; got {np.shape(values)}.")
    return None if values is None else as_floats(name, values)


def as_trial(particle: Particle, spec: Spec, history: History | None) -> Trial:
    """`history` is None for a particle that could not be trained for want of memory."""
    status = "too_large" if history is None else history.status
    history = history or History()
    best = history.best_epoch

    def at_best(losses: list[float]) -> float | None:
        return losses[best - 1] if best and math.isfinite(losses[best - 1]) else None

    return Trial(
        hyperparameters=dict(particle.values),
        status=status,
        val_loss=at_best(history.val_losses),
        train_loss=at_best(history.train_losses),
        epochs=len(history.val_losses),
        best_epoch=best or None,
        train_losses=tuple(history.train_losses),
        val_losses=tuple(history.val_losses),
        seconds=history.seconds,
        family=particle.family,
        spec=spec,
        params=particle.family.trim(history.params, spec) if best else None,
        outputs=history.outputs,
        health=list(history.convergence.flags) if history.convergence else [],
        convergence=history.convergence,
        sensitivity=history.sensitivity,
    )


class Fold(NamedTuple):
    """Which of the training windows, and which of the validation windows, a fold takes."""

    train: range
    validation: range


def portions(folds: Sequence[Fold]) -> list[loop.Portion | None]:
    """The folds as the loop takes them, all of one shape. A lone fold has all the data."""
    if len(folds) < 2:
        return [None]
    most = max(len(fold.validation) for fold in folds)

    def portion(number: int, fold: Fold) -> loop.Portion:
        held_out = np.full(most, -1, np.int32)
        held_out[: len(fold.validation)] = fold.validation
        return loop.Portion._make(
            [*np.array([number, fold.train.start, len(fold.train)], np.int32), held_out]
        )

    return [portion(number, fold) for number, fold in enumerate(folds)]


def pool(trials: Sequence[Trial], folds: Sequence[Fold], validation: Sequences) -> Trial:
    """One trial from a particle's folds: their joint loss, and the last one's weights."""
    whole = dataclasses.replace(
        trials[-1],
        status=min((trial.status for trial in trials), key=_WORST_FIRST.index),
        seconds=sum(trial.seconds for trial in trials),
        health=[name for name in FLAGS if any(name in trial.health for trial in trials)],
        folds=tuple(trials),
    )
    losses = [trial.val_loss for trial in trials if trial.val_loss is not None]
    if len(losses) < len(trials):
        lacking = ("val_loss", "train_loss", "best_epoch", "params", "outputs")
        return dataclasses.replace(whole, **dict.fromkeys(lacking))  # type: ignore[arg-type]
    targets = [scored_steps(validation)[fold.validation].sum() for fold in folds]
    outputs = [
        trial.outputs[: len(fold.validation)]
        for trial, fold in zip(trials, folds, strict=True)
        if trial.outputs is not None
    ]
    return dataclasses.replace(
        whole,
        val_loss=float(np.average(losses, weights=targets)),
        outputs=np.concatenate(outputs) if outputs else None,
    )
