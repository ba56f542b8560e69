"""What is fitted on the training rows to bring features and targets to unit scale."""

import dataclasses

import numpy as np
from jaxtyping import Float32

from liquidjax.errors import DataError
from liquidjax.market.bars import Bars
from liquidjax.market.returns import close_to_close

_CLIP = 6.0


@dataclasses.dataclass(frozen=True, eq=False)
class Scaler:
    """Each feature's mean and spread, and the least volatility that a target is divided by."""

    mean: Float32[np.ndarray, " features"]
    spread: Float32[np.ndarray, " features"]
    volatility_floor: float

    @classmethod
    def fit(
        cls, bars: Bars, features: Float32[np.ndarray, "bars features"], rows: slice, horizon: int
    ) -> "Scaler":
        moves = np.abs(close_to_close(bars)[rows])
        if not moves.any():
            raise DataError(
                "The price never moves in the training bars: there is nothing to learn."
            )
        # Thin markets often do not move at all, so the floor comes from the moves they do make.
        smallest_typical = np.quantile(moves[moves > 0], 0.1)
        mean = features[rows].mean(axis=0, dtype=np.float64)
        spread = np.array([column.std(dtype=np.float64) for column in features[rows].T])
        return cls(
            mean.astype(np.float32),
            np.where(spread > 1e-6, spread, 1).astype(np.float32),
            float(smallest_typical / 2 / np.sqrt(horizon)),
        )

    def apply_in_place(
        self, features: Float32[np.ndarray, "bars features"]
    ) -> Float32[np.ndarray, "bars features"]:
        features -= self.mean
        features /= self.spread
        return np.clip(features, -_CLIP, _CLIP, out=features)
