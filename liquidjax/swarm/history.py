"""How long a member may train, and the record of how it did."""

import dataclasses
import math

import numpy as np
from jaxtyping import PyTree

from liquidjax.errors import check_number
from liquidjax.optim import Logbook
from liquidjax.optim.flags import FLAGS
from liquidjax.optim.reports import Convergence
from liquidjax.optim.tracker import Tracking
from liquidjax.swarm import loop


@dataclasses.dataclass(frozen=True)
class Budget:
    """How long a member may train.

    Attributes:
        epochs: The most epochs.
        patience: Stop after this many in a row without a better validation loss.
        windows_per_epoch: Caps an epoch with a seeded sample; None takes every sequence.
        prune_above: For each fold and epoch, the best validation loss above which a member stops.
    """

    epochs: int
    patience: int
    windows_per_epoch: int | None = None
    prune_above: tuple[tuple[float, ...], ...] = ()

    def __post_init__(self) -> None:
        check_number("epochs", self.epochs, whole=True, at_least=1)
        check_number("patience", self.patience, whole=True, at_least=1)
        if self.windows_per_epoch is not None:
            check_number("windows_per_epoch", self.windows_per_epoch, whole=True, at_least=1)


@dataclasses.dataclass
class History:
    """One member's training so far.

    `steps`, `sequences` and `positions` are counted by the loop as it trains: optimizer steps,
    sequences taken, and targets scored. `params`, `convergence` and `sensitivity` are set when the
    member's group ends.
    """

    train_losses: list[float] = dataclasses.field(default_factory=list)
    val_losses: list[float] = dataclasses.field(default_factory=list)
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
        if info.improved:
            self.best_epoch = epochs
            self.outputs = None if info.outputs is None else np.array(info.outputs)
        self.stopped = (
            epochs >= budget.epochs
            or epochs - self.best_epoch >= budget.patience
            or math.isnan(info.val_loss)  # Weights that are NaN stay NaN.
        )
        bar = budget.prune_above[fold] if budget.prune_above else ()
        if bar and self.best_epoch and not self.stopped:
            best = self.val_losses[self.best_epoch - 1]
            self.stopped = self.pruned = best > bar[epochs - 1]
        self.stopped_early = self.stopped and epochs < budget.epochs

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
        report = self.logbook.report()
        if all(map(math.isfinite, self.val_losses)):
            return report
        # The logbook sees only training, and the very last step can be the one that breaks.
        raised = {*report.flags, "non_finite"}
        return dataclasses.replace(report, flags=tuple(name for name in FLAGS if name in raised))
