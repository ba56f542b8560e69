"""The swarm behind scikit-learn's interface: `LiquidClassifier` and `LiquidRegressor`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import sparse

from liquidjax import swarm
from liquidjax.cells import Cell
from liquidjax.errors import DataError, check_number

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d
except ImportError as error:
    raise ImportError(
        'The estimators need the extra `sklearn`. Run: pip install "scikit-learn>=1.6"'
    ) from error

__all__ = ["LiquidClassifier", "LiquidRegressor"]

Inputs = ArrayLike | Sequence[ArrayLike] | swarm.Sequences
Maker = Callable[..., swarm.Sequences]


class _Estimator(BaseEstimator):
    """What the classifier and the regressor share: their arguments, and the search."""

    model_: swarm.Model
    trials_: pd.DataFrame

    def __init__(
        self,
        cell: str | Cell = "cfc",
        *,
        space: Mapping[str, Any] | None = None,
        particles: int = 4,
        generations: int = 2,
        epochs: int | None = None,
        metric: str | None = None,
        validation_fraction: float = 0.2,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.cell = cell
        self.space = space
        self.particles = particles
        self.generations = generations
        self.epochs = epochs
        self.metric = metric
        self.validation_fraction = validation_fraction
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        return tags

    def _to_predict_on(self, X: Inputs) -> swarm.Sequences:
        check_is_fitted(self)
        if isinstance(X, pd.DataFrame) and self._steps not in (None, list(X.columns)):
            raise DataError(
                "The columns of X are its steps, and they are not those of fit in order."
            )
        return _sequences(X)

    def _search(self, X: Inputs, data: swarm.Sequences) -> None:
        self._steps = list(X.columns) if isinstance(X, pd.DataFrame) else None
        check_number("validation_fraction", self.validation_fraction, above=0, below=1)
        seed = int(check_random_state(self.random_state).randint(2**30))
        train, validation = data.split(self.validation_fraction, seed)
        result = swarm.tune(
            swarm.default_space(train, self.cell) | dict(self.space or {}),
            train,
            validation,
            particles=self.particles,
            generations=self.generations,
            epochs=self.epochs,
            metric=self.metric,
            seed=seed,
            progress=False,
        )
        self.model_, self.trials_ = result.model, result.table


class LiquidClassifier(ClassifierMixin, _Estimator):
    """A classifier of whole sequences. `fit` runs a small search, and keeps its averaged model.

    Args:
        cell: The name of a built-in cell, or your own.
        space: Ranges or values that take the place of those in `swarm.default_space`.
        particles, generations, epochs, metric: As for `swarm.tune`.
        validation_fraction: The share of the sequences that picks the epochs and ranks the trials.
        random_state: Seeds that split and the search.

    Attributes:
        classes_: The labels, sorted. For several labels at once, their columns' numbers.
        model_: The `swarm.Model`, whose outputs are the logits of `classes_`.
        trials_: The search's table.
    """

    classes_: np.ndarray

    def fit(self, X: Inputs, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Searches for a model.

        Args:
            X: `[n, time, channels]`, `[n, time]` for one channel, a list of sequences of unlike
                lengths, or `swarm.Sequences`, whose own targets are ignored. NaN marks a gap.
            y: A label for each sequence; or for several at once, `[n, labels]` of 0 and 1.
            sample_weight: Each sequence's weight in the loss.

        Returns:
            This estimator.
        """
        labels = _checked_targets(X, y)
        check_classification_targets(labels)
        is_multilabel = labels.ndim == 2 and labels.shape[1] > 1
        make: Maker = swarm.Sequences.multilabel
        if is_multilabel:
            classes = np.arange(labels.shape[1])
        else:
            classes, labels = np.unique(column_or_1d(labels, warn=True), return_inverse=True)
            if len(classes) < 2:
                raise DataError(f"y has only one class, {classes[0]}. There must be two or more.")
            make = functools.partial(swarm.Sequences.classes, count=len(classes))
        self._search(X, _sequences(X, labels, sample_weight, make))
        self.classes_, self._is_multilabel = classes, is_multilabel
        return self

    def predict_proba(self, X: Inputs) -> Float[np.ndarray, "n classes"]:
        """Returns the probability of each of `classes_`, for each sequence of `X`."""
        data = self._to_predict_on(X)
        return self.model_.predict_proba(data)

    def predict(self, X: Inputs) -> np.ndarray:
        """Returns the likeliest label of each sequence of `X`; or for several, 0 or 1 for each."""
        chances = self.predict_proba(X)
        if self._is_multilabel:
            return (chances > 0.5).astype(int)
        return self.classes_[chances.argmax(axis=1)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class LiquidRegressor(RegressorMixin, _Estimator):
    """A regressor of whole sequences.

    Args:
        cell, space, particles, generations, epochs, metric: As for `LiquidClassifier`.
        validation_fraction, random_state: Likewise.

    Attributes:
        model_: The `swarm.Model`.
        trials_: The search's table.
    """

    def fit(self, X: Inputs, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Searches for a model.

        Args:
            X, sample_weight: As for `LiquidClassifier.fit`.
            y: The targets, `[n]` or `[n, outputs]`, in any units. NaN marks a missing one.

        Returns:
            This estimator.
        """
        targets = _checked_targets(X, y)
        self._search(X, _sequences(X, targets, sample_weight))
        self._target_shape = targets.shape[1:]
        return self

    def predict(self, X: Inputs) -> Float[np.ndarray, " n *outputs"]:
        """Returns a target for each sequence of `X`, shaped as those of `fit` were."""
        data = self._to_predict_on(X)
        return self.model_.predict(data).astype(float).reshape(-1, *self._target_shape)


def _checked_targets(X: Inputs, y: Any) -> np.ndarray:
    """`y` as an array, if it has a target for each sequence and is not plainly out of order."""
    if y is None:
        raise DataError("fit requires y to be passed, but the target y is None.")
    y = np.where(y.mask, np.nan, y.data) if np.ma.is_masked(y) else y
    if (targets := np.asarray(y)).ndim not in (1, 2) or not targets.size:
        raise DataError(
            f"y must have shape [n] or [n, outputs], none zero; got {targets.shape}. For a target"
            " at each step, use swarm.tune."
        )
    if isinstance(y, pd.Series | pd.DataFrame) and (parts := _parts(X)):
        ids = parts[0].ids.append([part.ids for part in parts[1:]])
        if ids.name is not None and y.index.name == ids.name and not y.index.equals(ids):
            raise DataError(
                f"y is indexed by {ids.name!r}, but not in the order of the sequences, and"
                " scikit-learn pairs them by place. Give y.loc[X.ids]."
            )
    return targets


def _sequences(
    X: Inputs, y: np.ndarray | None = None, weight: Any = None, make: Maker = swarm.Sequences
) -> swarm.Sequences:
    """The inputs `X`, in any of their forms, with these targets."""
    if not (parts := _parts(X)):
        return make(_with_channels(X), y, weight=weight)
    schema = parts[0].schema
    if any(part.schema != schema for part in parts):
        raise DataError("The Sequences in a list must all be taken from one.")
    x, dt, mask = (_each_sequence(parts, name) for name in ("x", "dt", "mask"))
    data = make(x, y, dt, mask, weight)
    of_targets = ("targets", "negatives", "repeats", "target_size", "has_step_targets", "loss")
    data.schema = schema.replace(**{name: getattr(data.schema, name) for name in of_targets})
    return data


def _parts(X: Any) -> list[swarm.Sequences]:
    """The `Sequences` that `X` is made of, if any. A splitter hands them on as a list of ones."""
    parts = X if isinstance(X, list) else [X]
    return parts if all(isinstance(part, swarm.Sequences) for part in parts) else []


def _each_sequence(parts: Sequence[swarm.Sequences], name: str) -> list[np.ndarray] | None:
    """Each sequence's rows of one of the arrays, if they have it."""
    if getattr(parts[0].arrays, name) is None:
        return None
    return [
        getattr(part.arrays, name)[start : start + length]
        for part in parts
        for start, length in zip(part.arrays.starts, part.arrays.each_length, strict=True)
    ]


def _with_channels(X: Any) -> Any:
    """A sequence of plain numbers is one channel."""
    if sparse.issparse(X):
        raise DataError("X is sparse. Give X.toarray(), with NaN where a channel was not read.")
    if isinstance(X, pd.DataFrame):
        X = X.to_numpy(na_value=np.nan)
    if not isinstance(X, list | tuple):
        X = np.asanyarray(X)
        if X.ndim != 1 or X.dtype != object:
            return X[..., None] if X.ndim == 2 else X
    return [np.asanyarray(own)[:, None] if np.ndim(own) == 1 else own for own in X]
