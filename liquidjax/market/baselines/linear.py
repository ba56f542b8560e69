"""Ridge regression, which a network has to beat."""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Float64

from liquidjax.market.returns import Series

_ROWS_AT_ONCE = 2**16

Features = Float[np.ndarray, "rows features"]
Weights = Float64[np.ndarray, "features+1 *fits"]  # The intercept comes first.


def fit_ridge(x: Features, y: Series, penalties: Sequence[float]) -> Weights:
    """For each penalty, minimises `Σ(y − b − x w)² + penalty · Σw²`."""
    size = x.shape[1] + 1
    gram, moments = np.zeros((size, size)), np.zeros(size)
    for rows, design in _designs(x):
        gram += design.T @ design
        moments += design.T @ y[rows]
    penalised = np.diag(np.arange(size) > 0)
    fits = [np.linalg.lstsq(gram + penalty * penalised, moments)[0] for penalty in penalties]
    return np.stack(fits, axis=1)


def predict(x: Features, weights: Weights) -> Float64[np.ndarray, "rows *fits"]:
    return np.concatenate([design @ weights for _, design in _designs(x)])


def _designs(x: Features) -> Iterator[tuple[slice, Float64[np.ndarray, "chunk features+1"]]]:
    """In chunks, since a float64 copy of every feature would treble a long history's memory."""
    for start in range(0, len(x), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        yield rows, np.column_stack([np.ones(len(x[rows])), x[rows]])
