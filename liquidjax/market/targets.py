"""What a forecaster predicts, and the scales on which a network learns it from its features."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from liquidjax.errors import DataError
from liquidjax.market.bars import Bars
from liquidjax.market.returns import Series, close_to_close, future_return, lead, root_mean_square

KINDS = ("return", "volatility")
_RECENT_BARS = 66
_CLIP = 6.0


class Frame(NamedTuple):
    """At each bar, the forecast that an output of zero stands for, and the size of one unit."""

    origin: Series
    unit: Series

    def scale(self, values: Series) -> Series:
        return (values - self.origin) / self.unit

    def restore(self, outputs: Series, rows: slice | np.ndarray) -> Series:
        return self.origin[rows] + outputs * self.unit[rows]


@dataclasses.dataclass(frozen=True)
class Target:
    """The return over `horizon` bars, in basis points, or the log of those bars' volatility.

    Thin markets often do not move at all, so no volatility counts as less than `floor_bps`.
    """

    kind: str
    horizon: int
    floor_bps: float

    @property
    def is_traded(self) -> bool:
        return self.kind == "return"

    def actual(self, bars: Bars) -> Series:
        """What came true after each bar; NaN where that is not yet known."""
        if self.is_traded:
            return future_return(bars, self.horizon)
        return lead(np.log(self.volatility(bars, self.horizon)), self.horizon)

    def frame(self, bars: Bars) -> Frame:
        """Both targets are learnt against recent volatility, which makes any market alike."""
        recent = self.volatility(bars, _RECENT_BARS)
        if self.is_traded:
            return Frame(np.broadcast_to(0.0, len(bars)), recent * np.sqrt(self.horizon))
        return Frame(np.log(recent), np.broadcast_to(1.0, len(bars)))

    def volatility(self, bars: Bars, window: int) -> Series:
        """The root mean square of the last `window` returns, in basis points."""
        return np.maximum(root_mean_square(close_to_close(bars), window), self.floor_bps)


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
