"""Figures of a whole set of outputs, such as accuracy, which rank trials in place of the loss."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from liquidjax.errors import ConfigError, DataError, check_choice, warn
from liquidjax.swarm import losses
from liquidjax.swarm.sequences import Sequences, scored_targets

Outputs = Float[np.ndarray, "targets outputs"]
PerTarget = Float[np.ndarray, " targets"]
Function = Callable[[Any, Any], Any]  # Of the outputs and the targets, both `Outputs`.


def accuracy(logits: Outputs, y: Outputs, weight: PerTarget) -> float:
    return float(np.average(_both(logits).argmax(axis=1) == _classes(y), weights=weight))


def auroc(logits: Outputs, y: Outputs, weight: PerTarget) -> float:
    """With more than two classes, the mean over each that occurs against all the others."""
    logits, classes = _both(logits), _classes(y)

    def area(k: int) -> float:
        # Log-odds rank as probabilities do, but do not round to 1 and tie.
        odds = logits[:, k] - np.logaddexp.reduce(np.delete(logits, k, axis=1), axis=1)
        return _area(odds, classes == k, weight)

    return float(np.mean([area(k) for k in np.unique(classes)]))


def _area(scores: PerTarget, is_positive: Bool[np.ndarray, " targets"], weight: PerTarget) -> float:
    """The chance that a positive outscores a negative, counting a tie as half."""
    ranks = np.unique(scores, return_inverse=True)[1]
    positive, negative = (np.bincount(ranks, weight * own) for own in (is_positive, ~is_positive))
    return positive @ (negative.cumsum() - negative / 2) / (positive.sum() * negative.sum())


def _both(logits: Outputs) -> Outputs:
    """One output is the logit of the class 1."""
    return logits if logits.shape[1] > 1 else np.hstack([np.zeros_like(logits), logits])


def _classes(y: Outputs) -> np.ndarray:
    return _both(y - 0.5).argmax(axis=1)


_OF_CLASSES = {"accuracy": accuracy, "auroc": auroc}


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """A metric of outputs for one set of sequences."""

    name: str
    maximize: bool
    function: Callable[[Outputs, Outputs, PerTarget], float]
    y: Float[np.ndarray, "n labels outputs"]
    weight: Float[np.ndarray, "n labels"]
    folds: Sequence[range] = ()  # The sequences that each fold validates on, if there are any.

    def __call__(self, outputs: Float[np.ndarray, "n labels outputs"]) -> float:
        counts = self.weight > 0
        outputs = np.asarray(outputs)[counts].astype(float)
        if not np.isfinite(outputs).all():
            return math.nan
        return self.function(
            outputs, self.y[counts].astype(float), self.weight[counts].astype(float)
        )

    def of_fold(self, fold: int, outputs: Float[np.ndarray, "n labels outputs"]) -> float:
        """From the outputs for that fold's sequences, which padding may follow."""
        if not self.folds:
            return self(outputs)
        own = self.folds[fold]
        return dataclasses.replace(self, y=self.y[own], weight=self.weight[own])(
            outputs[: len(own)]
        )

    def to_minimize(self, value: float) -> float:
        """Lower is better."""
        return -value if self.maximize else value

    def sample(self) -> float:
        """Its value for fixed outputs: what tells one function from another."""
        return self(np.nan_to_num(self.y) + np.random.RandomState(0).normal(size=self.y.shape))


def to_rank(
    metric: str | Function | None,
    maximize: bool | None,
    data: Sequences,
    loss: Any,
    folds: Sequence[range] = (),
) -> Metric | None:
    """What `evaluate`'s arguments ask trials to be ranked by. It is tried once, to fail early."""
    if maximize not in (None, True, False):
        raise ConfigError(f"maximize must be True or False; got {maximize!r}.")
    if metric is None:
        if maximize:
            raise ConfigError("maximize=True needs a metric=. The loss is always minimized.")
        return None
    chosen = dataclasses.replace(choose(metric, data, loss), folds=folds)
    chosen.sample()
    for own in folds if metric in tuple(_OF_CLASSES) else ():
        _check_classes(str(metric), chosen.y[own][chosen.weight[own] > 0], loss)
    if callable(metric):
        if maximize is None:
            warn(f"A lower {chosen.name} is taken to be better. Say so with maximize=False.")
        return dataclasses.replace(chosen, maximize=bool(maximize))
    if maximize not in (None, chosen.maximize):
        raise ConfigError(f"maximize={maximize} would pick the worst {metric}. Leave it out.")
    return chosen


def choose(metric: str | Function, data: Sequences, loss: Any) -> Metric:
    """The metric that `metric` names, for a network that was trained under `loss`."""
    y, weight = scored_targets(data)
    if callable(metric):
        return Metric(getattr(metric, "__name__", "metric"), False, _mean_of(metric), y, weight)
    check_choice("metric", metric, [*_OF_CLASSES, *losses.NAMES])
    if metric in losses.NAMES:
        return Metric(metric, False, _mean_of(losses.choose(metric, data)), y, weight)
    _check_classes(metric, y[weight > 0], loss)
    return Metric(metric, True, _OF_CLASSES[metric], y, weight)


def _mean_of(function: Function) -> Callable[[Outputs, Outputs, PerTarget], float]:
    def mean(outputs: Outputs, y: Outputs, weight: PerTarget) -> float:
        try:
            values = np.asarray(function(outputs, y), float)
        except (TypeError, ValueError, IndexError) as error:
            raise ConfigError(
                "metric(outputs, y) takes two NumPy arrays [targets, outputs]; for classes, logits"
                f" and one-hot rows. It raised: {error}"
            ) from error
        if values.shape not in ((), weight.shape):
            raise ConfigError(
                "metric(outputs, y) must return one number, or one for each target. Given shape"
                f" {outputs.shape}, it returned {values.shape}."
            )
        return float(np.average(values, weights=weight) if values.ndim else values)

    return mean


def _check_classes(name: str, y: Outputs, loss: Any) -> None:
    is_one_hot = np.isin(y, (0, 1)).all() and (y.shape[1] == 1 or (y.sum(axis=1) == 1).all())
    if not is_one_hot or (name == "accuracy" and y.shape[1] == 1 and loss == "mse"):
        raise DataError(f"{name} is for classes. Make the data with Sequences.classes(x, labels).")
    if name == "auroc" and len(np.unique(_classes(y))) < 2:
        raise DataError("auroc needs two classes among the targets, and these are all of one.")
