"""What a forecaster predicts, and the scales on which a network learns it from its features."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import Bars, own_column
from liquidjax.market.inputs import BUILTIN, Inputs, known_values
from liquidjax.market.returns import Series, close_to_close, future_return, lead
from liquidjax.market.windows import EVERY_BAR, EveryBar, Value

KINDS = ("return", "volatility")
_RECENT_BARS = 66
CLIP = 6.0
_WILD_SHARE = 0.005


class Frame(NamedTuple):
    """At each bar, the forecast that an output of zero stands for, and the size of one unit."""

    origin: Series
    unit: Series

    def scale(self, values: Series) -> Series:
        return (values - self.origin) / self.unit

    def restore(self, outputs: Series, rows: slice | np.ndarray) -> Series:
        return self.origin[rows] + outputs * self.unit[rows]


class Column(NamedTuple):
    """A target of the user's own, with its mean and spread in training."""

    name: str
    mean: float
    spread: float

    @classmethod
    def fit(cls, bars: Bars, rows: slice, name: str) -> "Column":
        values = known_values(bars, name, rows)
        if values.min() == values.max():
            raise DataError(f"target.column, {name!r}, never varies in the training bars.")
        return cls(name, float(values.mean()), float(values.std()))


@dataclasses.dataclass(frozen=True)
class Target:
    """The return over `horizon` bars, in basis points; the log of those bars' volatility; or, of
    the kind "column", the user's own `column` as it stands.

    Thin markets often do not move at all, so no volatility counts as less than `floor_bps`.
    """

    kind: str
    horizon: int
    floor_bps: float
    column: Column | None = None

    @property
    def is_traded(self) -> bool:
        return self.kind == "return"

    def actual(self, bars: Bars) -> Series:
        """What came true after each bar; NaN where that is not yet known."""
        if self.column is not None:
            return own_column(bars, self.column.name)
        if self.is_traded:
            return future_return(bars, self.horizon)
        return lead(np.log(self.volatility(bars, self.horizon)), self.horizon)

    def check_known(self, bars: Bars, parts: Iterable[slice]) -> None:
        """Refuses an own target that leaves any of the `parts` nothing to learn from or score."""
        if self.column is not None:
            for rows in parts:
                known_values(bars, self.column.name, rows)

    def frame(self, bars: Bars) -> Frame:
        parts = self.origin_and_unit(self.volatility(bars))
        return Frame(*(np.broadcast_to(part, len(bars)) for part in parts))

    def origin_and_unit(self, recent: Value) -> tuple[Value, Value]:
        """Our two targets are learnt against `recent` volatility, which makes any market alike."""
        if self.column is not None:
            return self.column[1:]
        return (0.0, recent * math.sqrt(self.horizon)) if self.is_traded else (np.log(recent), 1.0)

    def volatility(self, bars: Bars, window: int = _RECENT_BARS, at: EveryBar = EVERY_BAR) -> Value:
        """The root mean square of the last `window` returns, in basis points."""
        mean_square = at.sum(close_to_close(bars) ** 2, window) / window
        return at.maximum(at.math.sqrt(mean_square), self.floor_bps)


@dataclasses.dataclass(frozen=True, eq=False)
class Scaler:
    """Each feature's mean and spread, and the least volatility that a target is divided by."""

    mean: Float32[np.ndarray, " features"]
    spread: Float32[np.ndarray, " features"]
    volatility_floor: float

    @classmethod
    def fit(
        cls,
        bars: Bars,
        features: Float32[np.ndarray, "bars features"],
        rows: slice,
        horizon: int,
        inputs: Inputs = BUILTIN,
    ) -> "Scaler":
        moves = np.abs(close_to_close(bars)[rows])
        if not moves.any():
            raise DataError(
                "The price never moves in the training bars: there is nothing to learn."
            )
        # Thin markets often do not move at all, so the floor comes from the moves they do make.
        smallest_typical = np.quantile(moves[moves > 0], 0.1)
        builtin, others = np.split(features[rows], [inputs.builtin_count], axis=1)
        spread = np.array([column.std(dtype=np.float64) for column in builtin.T])
        scales = np.array(list(map(_robust_scale, others.T))).reshape(-1, 2)
        for name, (_, own_spread) in zip(inputs.columns, scales, strict=False):
            if np.isinf(own_spread):
                warn(f"The column {name!r} never varies in the training bars, so it is ignored.")
        return cls(
            np.r_[builtin.mean(axis=0, dtype=np.float64), scales[:, 0]].astype(np.float32),
            np.r_[np.where(spread > 1e-6, spread, 1), scales[:, 1]].astype(np.float32),
            float(smallest_typical / 2 / np.sqrt(horizon)),
        )

    def apply_in_place(
        self, features: Float32[np.ndarray, "bars features"]
    ) -> Float32[np.ndarray, "bars features"]:
        """A gap becomes zero, which is the training mean."""
        with np.errstate(over="ignore", invalid="ignore"):
            features -= self.mean
            features /= self.spread
        features[np.isnan(features)] = 0
        return np.minimum(np.maximum(features, -CLIP, out=features), CLIP, out=features)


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
