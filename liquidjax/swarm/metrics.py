"""Figures of a whole set of outputs, such as accuracy, which rank trials in place of the loss."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Float

from liquidjax import machine
from liquidjax.errors import ConfigError, DataError, check_choice, warn
from liquidjax.swarm import losses
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.quantiles import Pinball

Outputs = Float[np.ndarray, "targets outputs"]
PerTarget = Float[np.ndarray, " targets"]
Truth = Bool[np.ndarray, " targets"]
Function = Callable[[Any, Any], Any]  # Of the outputs and the targets, both `Outputs`.


def auroc(scores: PerTarget, is_positive: Truth) -> float:
    """The chance that a positive outscores a negative, counting a tie as half."""
    positive, negative = _by_score(scores, is_positive)
    return positive @ (negative.cumsum() - negative / 2) / (positive.sum() * negative.sum())


def auprc(scores: PerTarget, is_positive: Truth) -> float:
    """The average precision: the mean, over the positives, of the precision down to each."""
    positive, negative = (counts[::-1] for counts in _by_score(scores, is_positive))
    return positive @ (positive.cumsum() / (positive + negative).cumsum()) / positive.sum()


def _by_score(scores: PerTarget, is_positive: Truth) -> tuple[np.ndarray, np.ndarray]:
    """How many positives, and negatives, have each score, from the lowest up."""
    ranks = np.unique(scores, return_inverse=True)[1]
    return np.bincount(ranks, is_positive), np.bincount(ranks, ~is_positive)


_BLOCKS, _TARGETS_AT_ONCE = 20, 4096


def _accuracy(are_apart: bool, logits: Outputs, y: Outputs) -> float:
    if are_apart:
        return float(((logits > 0) == y)[~np.isnan(y)].mean())
    return float(np.mean(logits.argmax(axis=1) == y.argmax(axis=1)))


_OF_CHOICES = {"accuracy": _accuracy}
_AREAS = {"auroc": auroc, "auprc": auprc}
OF_CLASSES = (*_OF_CHOICES, *_AREAS)


def _mean_area(
    name: str, are_apart: bool, counted: Sequence[int], logits: Outputs, y: Outputs
) -> float:
    """Over each of the `counted` classes or labels that has both positives and negatives."""

    def area(k: int) -> float:
        scores, is_known = logits[:, k], ~np.isnan(y[:, k])
        if not are_apart:  # Log-odds rank as probabilities do, but do not round to 1 and tie.
            scores = scores - np.logaddexp.reduce(np.delete(logits, k, axis=1), axis=1)
        return _AREAS[name](scores[is_known], y[is_known, k] == 1)

    areas = [area(k) for k in _mixed(y) if k in counted]
    return float(np.mean(areas)) if areas else math.nan


def _mixed(y: Outputs) -> list[int]:
    """The columns that have both a 0 and a 1."""
    return np.flatnonzero((y == 0).any(axis=0) & (y == 1).any(axis=0)).tolist()


@dataclasses.dataclass(frozen=True, eq=False)
class Metric:
    """A metric of outputs for one set of sequences, with a row for each of their targets.

    Attributes:
        function: Gives one figure, or one for each target.
        weight: A target counts where this is above zero. Only a loss is weighted by it.
        folds: The targets that each fold validates on, if there are any.
    """

    name: str
    maximize: bool
    function: Function
    y: Float[np.ndarray, "targets columns"]
    weight: Float[np.ndarray, " targets"]
    is_loss: bool = False
    folds: Sequence[slice] = ()

    def __call__(self, outputs: Outputs) -> float:
        """Padding may follow the outputs."""
        counts = self.weight > 0
        outputs = np.asarray(outputs)[: len(counts)][counts].astype(float)
        if not np.isfinite(outputs).all():
            return math.nan
        try:
            values = np.asarray(self.function(outputs, self.y[counts].astype(float)), float)
        except (TypeError, ValueError, IndexError) as error:
            raise ConfigError(
                "metric(outputs, y) takes two NumPy arrays [targets, outputs]; for classes, logits"
                f" and one-hot rows. It raised: {error}"
            ) from error
        if values.shape not in ((), (len(outputs),)):
            raise ConfigError(
                "metric(outputs, y) must return one number, or one for each target. Given shape"
                f" {outputs.shape}, it returned {values.shape}."
            )
        weight = self.weight[counts] if self.is_loss and values.ndim else None
        return float(np.average(values, weights=weight))

    def in_fold(self, fold: int) -> "Metric":
        """The metric of that fold's targets."""
        if not self.folds:
            return self
        own = self.folds[fold]
        return dataclasses.replace(self, y=self.y[own], weight=self.weight[own], folds=())

    def to_minimize(self, value: float) -> float:
        """Lower is better."""
        return -value if self.maximize else value

    def jackknife(self, outputs: Outputs) -> list[float]:
        """The figure to minimize: of all the targets, and then without each of some blocks."""
        counting = np.flatnonzero(self.weight > 0)
        blocks = np.array_split(counting, min(_BLOCKS, len(counting))) if len(counting) > 1 else []
        figures = [self(outputs)]
        for block in blocks:
            weight = self.weight.copy()
            weight[block] = 0
            figures.append(dataclasses.replace(self, weight=weight)(outputs))
        return list(map(self.to_minimize, figures))

    def sample(self, width: int) -> float:
        """Its value for fixed outputs: what tells one function from another."""
        noise = np.random.RandomState(0).normal(size=(len(self.y), width))
        outputs = noise + (np.nan_to_num(self.y) if width == self.y.shape[1] else 0)
        return dataclasses.replace(self, is_loss=True)(outputs)


def last_as_good(figures: Float[np.ndarray, "candidates 1+blocks"]) -> int:
    """From each candidate's `jackknife`, the place of the last that the best does not plainly beat.

    The first candidates were picked by these very targets, and so look better than they are. The
    best of many is about two standard errors up by luck alone, so a lead must be of three.
    """
    lags = figures - figures[np.nan_to_num(figures[:, 0], nan=np.inf).argmin()]
    whole, parts = lags[:, 0], np.nan_to_num(lags[:, 1:])
    errors = parts.std(axis=1) * np.sqrt(parts.shape[1] - 1) if parts.size else 0
    return int(np.flatnonzero(whole <= 3 * errors).max(initial=0))


def to_rank(
    metric: str | Function | None,
    maximize: bool | None,
    data: Sequences,
    loss: Any,
    outputs: int,
    folds: Sequence[range] = (),
) -> Metric | None:
    """What `evaluate`'s arguments ask trials to be ranked by. It is tried once, to fail early."""
    if maximize not in (None, True, False):
        raise ConfigError(f"maximize must be True or False; got {maximize!r}.")
    if metric is None:
        if maximize:
            raise ConfigError("maximize=True needs a metric=. The loss is always minimized.")
        return None
    chosen = with_folds(choose(metric, data, loss, outputs), data, folds)
    chosen.sample(outputs)
    for fold in map(chosen.in_fold, range(len(folds))) if metric in tuple(_AREAS) else ():
        _check_mixed(str(metric), fold.y[fold.weight > 0], "in each fold. Use fewer folds")
    if callable(metric):
        if maximize is None:
            warn(f"A lower {chosen.name} is taken to be better. Say so with maximize=False.")
        return dataclasses.replace(chosen, maximize=bool(maximize))
    if maximize not in (None, chosen.maximize):
        raise ConfigError(f"maximize={maximize} would pick the worst {metric}. Leave it out.")
    return chosen


def with_folds(metric: Metric, data: Sequences, folds: Sequence[range]) -> Metric:
    """For folds that validate on these of the sequences."""
    places = data.arrays.places
    return dataclasses.replace(
        metric, folds=[slice(places[f.start], places[f.stop]) for f in folds]
    )


def of_loss(loss: losses.Loss, data: Sequences, name: str = "loss") -> Metric:
    # The plain `mse` needs no JAX, and a user's function may read values that change.
    is_of_logits = any(loss is losses.NAMES[each] for each in losses.OF_LOGITS)
    is_compiled = is_of_logits or isinstance(loss, losses.ByOutput | Pinball)

    def precise(outputs: Any, y: Any) -> Any:
        with machine.in_precision(np.dtype(float)):
            return _in_one_program(loss, outputs, y) if is_compiled else loss(outputs, y)

    return Metric(name, False, precise, *data.arrays.scored_targets(), is_loss=True)


def _in_one_program(loss: losses.Loss, outputs: Outputs, y: Outputs) -> PerTarget:
    """Called by itself, a loss compiles each of its operations, and for each count of targets."""
    each = np.empty(len(y))
    for first in range(0, len(y), _TARGETS_AT_ONCE):
        rows = np.arange(first, first + _TARGETS_AT_ONCE).clip(max=len(y) - 1)
        each[rows] = _compiled(loss, outputs[rows], y[rows])
    return each


@functools.partial(jax.jit, static_argnums=0)
def _compiled(loss: losses.Loss, outputs: jax.Array, y: jax.Array) -> jax.Array:
    return loss(outputs, y)


def choose(metric: str | Function, data: Sequences, loss: Any, outputs: int) -> Metric:
    """The metric that `metric` names, for so many `outputs` that were trained under `loss`."""
    if callable(metric):
        name = getattr(metric, "__name__", "metric")
        if metric is loss:
            return of_loss(metric, data, name)
        return Metric(name, False, metric, *data.arrays.scored_targets())
    check_choice("metric", metric, [*OF_CLASSES, *losses.NAMES])
    if metric in losses.NAMES:
        return of_loss(losses.choose(metric, data, outputs=outputs), data, metric)
    function = _of_classes(metric, data, loss, outputs)
    return Metric(metric, True, function, *data.arrays.scored_targets())


def _of_classes(name: str, data: Sequences, loss: Any, outputs: int) -> Function:
    y = data.targets()
    are_apart = y.shape[1] == 1 or "binary_cross_entropy" in (loss, data.loss)
    is_of_classes = np.isin(y[~np.isnan(y)], (0, 1)).all() and (are_apart or (y.sum(1) == 1).all())
    are_logits = not (name in _OF_CHOICES and are_apart and loss == "mse")
    if not (is_of_classes and are_logits and outputs == y.shape[1]):
        raise DataError(f"{name} is for classes. Make the data with Sequences.classes(x, labels).")
    if name in _OF_CHOICES:
        return functools.partial(_OF_CHOICES[name], are_apart)
    _check_mixed(name, y)
    counted: Sequence[int] = range(outputs)
    if outputs == 2 and not are_apart:  # Text does not say which is positive, so the rarer is.
        is_text = any(isinstance(column.category, str) for column in data.schema.targets or ())
        counted = [0 if is_text and y[:, 0].sum() < y[:, 1].sum() else 1]
    return functools.partial(_mean_area, name, are_apart, counted)


def _check_mixed(
    name: str, y: Outputs, where: str = "among the targets, and these have one"
) -> None:
    if not _mixed(y):
        raise DataError(f"{name} needs two classes {where}.")
