"""The mean and spread by which each of a forecaster's inputs is scaled."""

import numpy as np
from jaxtyping import Float32

from liquidjax.errors import warn
from liquidjax.market.inputs import Inputs

CLIP = 6.0  # The most spreads from its mean that a scaled input may lie.
_WILD_SHARE = 0.005

Scale = Float32[np.ndarray, " features"]


def fit_scales(
    inputs: Inputs, features: Float32[np.ndarray, "rows features"]
) -> tuple[Scale, Scale]:
    """Each input's mean and spread over the training rows."""
    builtin, others = np.split(features, [inputs.builtin_count], axis=1)
    spread = np.array([column.std(dtype=np.float64) for column in builtin.T])
    scales = np.array(list(map(_robust_scale, others.T))).reshape(-1, 2)
    for name, (_, own_spread) in zip(inputs.columns, scales, strict=False):
        if np.isinf(own_spread):
            warn(f"The column {name!r} never varies in the training bars, so it is ignored.")
    return (
        np.r_[builtin.mean(axis=0, dtype=np.float64), scales[:, 0]].astype(np.float32),
        np.r_[np.where(spread > 1e-6, spread, 1), scales[:, 1]].astype(np.float32),
    )


def _robust_scale(column: Float32[np.ndarray, " rows"]) -> tuple[float, float]:
    """The mean and spread of a column in any units, with its wildest values drawn in.

    One that never varies gets an infinite spread, since no network has learnt what to make of it.
    """
    values = column.astype(np.float64)
    values = values[np.isfinite(values)]
    if not len(values) or values.min() == values.max():
        return 0.0, np.inf
    low, high = np.quantile(values, [_WILD_SHARE, 1 - _WILD_SHARE], method="nearest")
    values = values.clip(low, high) if low < high else values  # Else it marks a rare event.
    return values.mean(), values.std()
