"""One particle's result."""

import dataclasses
import math

import jax
import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from liquidjax import cfc
from liquidjax.cfc import batches, parameters
from liquidjax.errors import DataError, RunError
from liquidjax.optim.monitoring.reports import Convergence
from liquidjax.optim.monitoring.tracker import Tracking
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import as_floats
from liquidjax.swarm.training.history import History

_STEPS_AT_ONCE = 2**15
_run = jax.jit(batches.run, static_argnums=0)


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
    spec: cfc.Spec = dataclasses.field(repr=False)
    params: parameters.Params | None = dataclasses.field(repr=False)
    # The best epoch's validation outputs, where a `Swarm` was asked to keep them.
    outputs: Float[np.ndarray, "n labels outputs"] | None = dataclasses.field(repr=False)
    health: list[str] = dataclasses.field(default_factory=list)
    convergence: Convergence | None = dataclasses.field(default=None, repr=False)
    # Sensitivity during training, where a `MonitorOptions` asked for it.
    sensitivity: Tracking | None = dataclasses.field(default=None, repr=False)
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
        if dt is not None and np.any(dt < 0, where=True if mask is None else mask != 0):
            raise DataError("dt is negative at a visible step. It is the time since the last one.")
        given = [x, dt, mask]
        size = max(1, _STEPS_AT_ONCE // x.shape[1])
        chunks = (
            [a if a is None else a[i : i + size] for a in given] for i in range(0, len(x), size)
        )
        return np.concatenate([_run(self.spec, self.params, *chunk)[0] for chunk in chunks])


def _per_step(name: str, values: ArrayLike | None, x: np.ndarray) -> np.ndarray | None:
    if values is not None and np.shape(values) != x.shape[:2]:
        raise DataError(f"{name} must have shape {x.shape[:2]}; got {np.shape(values)}.")
    return None if values is None else np.asarray(values)


def as_trial(particle: Particle, spec: cfc.Spec, history: History | None) -> Trial:
    """`history` is None for a particle that could not be trained for want of memory."""
    status = "too_large" if history is None else history.status
    history = history or History()
    best = history.best_epoch

    def at_best(losses: list[float]) -> float | None:
        return losses[best - 1] if best and math.isfinite(losses[best - 1]) else None

    return Trial(
        hyperparameters=particle.values(),
        status=status,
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
        health=list(history.convergence.flags) if history.convergence else [],
        convergence=history.convergence,
        sensitivity=history.sensitivity,
    )
