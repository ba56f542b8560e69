"""How long a member may train, and the record of how it did."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float, PyTree
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, check_number
from liquidjax.optim import Logbook
from liquidjax.optim.monitoring.flags import FLAGS
from liquidjax.optim.monitoring.reports import Convergence
from liquidjax.optim.monitoring.tracker import Tracking
from liquidjax.swarm.metrics import Metric
from liquidjax.swarm.training import loop


@dataclasses.dataclass(frozen=True)
class Budget:
    """How long a member may train.

    Attributes:
        epochs: The most epochs.
        patience: Stop after this many in a row without a better validation loss.
        windows_per_epoch: Caps an epoch with a seeded sample; None takes every sequence.
        prune_above: For each fold and epoch, the best validation loss above which a member stops.
        schedule: From the epochs done, as an array of fractions, to factors on the learning rate.
        metric: Takes the validation loss's place in all of the above, and picks the best epoch.
        stop_after: Ends training after this epoch, with the schedule of all the `epochs`.
    """

    epochs: int
    patience: int
    windows_per_epoch: int | None = None
    prune_above: tuple[tuple[float, ...], ...] = ()
    schedule: Callable[[np.ndarray], ArrayLike] | None = None
    metric: Metric | None = None
    stop_after: int | None = None

    def __post_init__(self) -> None:
        check_number("epochs", self.epochs, whole=True, at_least=1)
        check_number("patience", self.patience, whole=True, at_least=1)
        if self.windows_per_epoch is not None:
            check_number("windows_per_epoch", self.windows_per_epoch, whole=True, at_least=1)
        if self.schedule is not None:
            self.factors(0, 2)

    def rank(self, result: Any) -> tuple[float, ...]:
        """Of a trial. Lower is better, and the loss breaks a metric's ties."""
        if result.val_loss is None:
            return (math.inf,)
        first = self.metric.to_minimize(result.val_metric) if self.metric else result.val_loss
        return first, result.val_loss

    def factors(self, epoch: int, steps: int, anneal: Any = 0.0) -> Float[np.ndarray, " steps"]:
        """The factor on the learning rate at each of an epoch's steps."""
        done = epoch + np.arange(steps) / steps
        annealed = 1 - anneal * (1 - np.cos(np.pi * done / self.epochs)) / 2
        if self.schedule is None:
            return annealed
        if not callable(self.schedule):
            raise ConfigError(f"schedule is a function of the epochs done; got {self.schedule!r}.")
        try:
            factors = np.broadcast_to(np.asarray(self.schedule(done), float), steps)
        except (TypeError, ValueError):  # It is written for one number at a time.
            factors = np.array([self.schedule(fraction) for fraction in done], float)
        if not (is_valid := np.isfinite(factors) & (factors >= 0)).all():
            at = is_valid.argmin()
            raise ConfigError(
                f"schedule must give finite factors, at least 0; got {factors[at]} at {done[at]:g}."
            )
        return annealed * factors


@dataclasses.dataclass
class History:
    """One member's training so far.

    `steps`, `sequences` and `positions` are counted by the loop as it trains: optimizer steps,
    sequences taken, and targets scored. `params`, `convergence` and `sensitivity` are set when the
    member's group ends.
    """

    train_losses: list[float] = dataclasses.field(default_factory=list)
    val_losses: list[float] = dataclasses.field(default_factory=list)
    val_metrics: list[float] = dataclasses.field(default_factory=list)
    best_epoch: int = 0  # Counted from 1; 0 until a validation loss is finite.
    stopped: bool = False
    stopped_early: bool = False
    pruned: bool = False
    seconds: float = 0.0
    outputs: np.ndarray | None = None
    params: PyTree = None
    steps: int = 0
    sequences: int = 0
    positions: int = 0
    logbook: Logbook = dataclasses.field(default_factory=Logbook, repr=False, compare=False)
    convergence: Convergence | None = None
    sensitivity: Tracking | None = None

    def record(self, info: loop.Info, seconds: float, budget: Budget, fold: int) -> None:
        self.train_losses.append(float(info.train_loss))
        self.val_losses.append(float(info.val_loss))
        self.seconds += seconds
        self.steps += int(info.counts.steps)
        self.sequences += int(info.counts.sequences)
        self.positions += int(info.counts.positions)
        epochs = len(self.val_losses)
        if info.improved if budget.metric is None else self._leads(budget.metric, info, fold):
            self.best_epoch = epochs
            self.outputs = None if info.outputs is None else np.array(info.outputs)
        self.stopped = (
            epochs >= (budget.stop_after or budget.epochs)
            or epochs - self.best_epoch >= budget.patience
            or math.isnan(info.val_loss)  # Weights that are NaN stay NaN.
        )
        limits = budget.prune_above[fold] if fold < len(budget.prune_above) else ()
        if limits and self.best_epoch and not self.stopped:
            best, *_ = self._rank(self.best_epoch, budget.metric)
            self.stopped = self.pruned = best > limits[epochs - 1]
        self.stopped_early = self.stopped and epochs < budget.epochs

    def _leads(self, metric: Metric, info: loop.Info, fold: int) -> bool:
        """Measures the latest epoch, and says whether it is the best yet."""
        self.val_metrics.append(metric.in_fold(fold)(np.asarray(info.outputs)))
        rank = self._rank(len(self.val_losses), metric)
        is_finite = all(map(math.isfinite, rank))
        return is_finite and (not self.best_epoch or rank < self._rank(self.best_epoch, metric))

    def _rank(self, epoch: int, metric: Metric | None) -> tuple[float, ...]:
        """Lower is better. The loss breaks a metric's ties."""
        loss = self.val_losses[epoch - 1]
        return (
            (loss,) if metric is None else (metric.to_minimize(self.val_metrics[epoch - 1]), loss)
        )

    @property
    def status(self) -> str:
        return "pruned" if self.pruned else "ok" if self.best_epoch else "diverged"

    @property
    def standing(self) -> str:
        """The first that fits of "diverged", "stopped" (early), "flagged" and "healthy"."""
        if self.val_losses and not math.isfinite(self.val_losses[-1]):
            return "diverged"
        if self.stopped_early:
            return "stopped"
        return "flagged" if self.logbook.faults else "healthy"

    def report(self) -> Convergence:
        """The logbook's report, with what validation adds to its flags or takes from them."""
        report = self.logbook.report()
        raised = set(report.flags)
        if not all(map(math.isfinite, self.val_losses)):
            raised.add("non_finite")  # The very last step can be the one that breaks.
        if self._is_improving():
            # Batches can differ by far more than a window of steps gains, and so hide progress.
            raised.discard("plateaued")
        return dataclasses.replace(report, flags=tuple(name for name in FLAGS if name in raised))

    def _is_improving(self) -> bool:
        """Whether the best validation loss is recent, and more than negligibly below the first."""
        if self.best_epoch <= 0.75 * len(self.val_losses):
            return False
        first, best = self.val_losses[0], self.val_losses[self.best_epoch - 1]
        negligible = self.logbook.monitor.thresholds.plateau * abs(best)
        return self.best_epoch == 1 or first - best > negligible
