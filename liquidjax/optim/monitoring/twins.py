"""The two values of a hyperparameter between which a central difference is taken."""

import math
from typing import NamedTuple

CAREFUL, UNSTABLE, SAFE = "tune with care", "unstable", "safe to leave"

# Differences below this share of the loss are float32's rounding.
ROUNDING = 1e-6


class Twins(NamedTuple):
    """A hyperparameter a little lower and a little higher.

    Attributes:
        scale: What makes a derivative comparable with another hyperparameter's: the value itself,
            or for momentum its distance from 1.
    """

    low: float
    high: float
    scale: float

    @classmethod
    def around(cls, name: str, value: float, change: float, whole: bool = False) -> "Twins":
        """Moves by the share `change`. At a lower limit the difference is one-sided."""
        if whole:
            units = max(1, round(change * abs(value)))
            return cls(max(value - units, min(value, 1)), value + units, value)
        if name == "momentum":  # What matters is the memory's length, 1 / (1 − β).
            step = change * (1 - value)
            return cls(max(0.0, value - step), value + step, 1 - value)
        if value == 0:
            return cls(0.0, change, 0.0)
        return cls(value - change * abs(value), value + change * abs(value), value)

    def derivative(self, low_loss: float | None, high_loss: float | None) -> float:
        """Δloss/Δh, or NaN if it cannot be told."""
        if low_loss is None or high_loss is None or self.low == self.high:
            return math.nan
        return (high_loss - low_loss) / (self.high - self.low)
