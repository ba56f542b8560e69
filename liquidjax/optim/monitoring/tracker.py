"""Sensitivity as training goes: what a small change of each hyperparameter would do right now."""

import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from liquidjax.errors import ConfigError, check_number
from liquidjax.optim.monitoring.reports import Plain, finite
from liquidjax.optim.optimizers import DIMENSIONS

CAREFUL, UNSTABLE, SAFE = "tune with care", "unstable", "safe to leave"

# Differences below this share of the loss are float32's rounding.
ROUNDING = 1e-6
# Under this share of the total, a hyperparameter is not worth the user's attention.
_NEGLIGIBLE = 0.05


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tracked(Plain):
    """One hyperparameter, over the window. A figure is None if no measurement was finite.

    Attributes:
        name, value: The hyperparameter, and its value in use.
        sensitivity: The mean of `h · Δloss/Δh`. Negative means that a higher value would help.
        spread: Its standard deviation.
        derivative: The mean of `Δloss/Δh`.
        importance: Its mean absolute sensitivity, as a share of all the hyperparameters'. A zero
            has no sensitivity, so its derivative stands in.
        advice: "tune with care", "unstable" or "safe to leave".
        recommendation: The advice with its reason, as a sentence.
        samples: Measurements in the window.
    """

    name: str
    value: float
    sensitivity: float | None
    spread: float | None
    derivative: float | None
    importance: float
    advice: str
    recommendation: str
    samples: int


@dataclasses.dataclass(frozen=True)
class Tracking(Plain):
    """Sensitivity during training.

    Attributes:
        dimensions: The hyperparameters, most important first; none before the first measurement.
    """

    dimensions: tuple[Tracked, ...]


class SensitivityTracker:
    """Keeps a window of central differences, for any model.

    Args:
        hyperparameters: The values in use, by name. "momentum" moves through 1 − β, and an `int`
            by whole steps, unless it is one of an optimizer's own dimensions or "dropout".
        every: Steps from one measurement to the next.
        warm_up: The first step that may be measured.
        window: How many measurements are kept.
        change: The share by which a twin differs.
    """

    def __init__(
        self,
        hyperparameters: Mapping[str, float],
        *,
        every: int = 25,
        warm_up: int = 10,
        window: int = 50,
        change: float = 0.01,
    ) -> None:
        if not isinstance(hyperparameters, Mapping) or not hyperparameters:
            raise ConfigError(f"hyperparameters must map names to values; got {hyperparameters!r}.")
        for name, value in hyperparameters.items():
            check_number(name, value, below=1 if name == "momentum" else None)
        check_number("every", every, whole=True, at_least=1)
        check_number("warm_up", warm_up, whole=True, at_least=0)
        check_number("window", window, whole=True, at_least=1)
        check_number("change", change, above=0, below=1)
        self.hyperparameters, self._every, self._warm_up = dict(hyperparameters), every, warm_up
        self._twins = {
            name: Twins.around(name, value, change, whole=_is_whole(name, value))
            for name, value in hyperparameters.items()
        }
        self._derivatives: collections.deque[list[float]] = collections.deque(maxlen=window)
        self._moved: collections.deque[list[bool]] = collections.deque(maxlen=window)

    def is_due(self, step: int) -> bool:
        """Returns whether a measurement should be taken at `step`."""
        return step >= self._warm_up and step % self._every == 0

    def twins(self) -> list[dict[str, float]]:
        """Returns the hyperparameters to try: each name in turn, lowered and then raised."""
        pairs = self._twins.items()
        return [self.hyperparameters | {name: end} for name, pair in pairs for end in pair[:2]]

    def record(self, losses: Sequence[float]) -> None:
        """Takes one measurement. `losses` has the loss under each of `twins()`, in their order."""
        if np.shape(losses) != (2 * len(self._twins),):
            raise ConfigError(
                f"Give one loss for each of the {2 * len(self._twins)} twins;"
                f" got shape {np.shape(losses)}."
            )
        try:
            ends = np.reshape(list(map(float, losses)), (-1, 2)).tolist()
        except (TypeError, ValueError):
            raise ConfigError(f"Each twin's loss must be a number; got {losses!r}.") from None
        if not np.isfinite(ends).any():
            return  # The model itself is broken, which tells nothing of any one hyperparameter.
        pairs = zip(self._twins.values(), ends, strict=True)
        self._derivatives.append([twins.derivative(*pair) for twins, pair in pairs])
        self._moved.append([not math.isclose(*pair, rel_tol=ROUNDING) for pair in ends])

    def update(self, step: int, loss_with: Callable[[dict[str, float]], float]) -> None:
        """Measures if `step` is due. `loss_with` tries hyperparameters on a copy of the model."""
        if self.is_due(step):
            self.record([loss_with(twin) for twin in self.twins()])

    def reset(self) -> None:
        """Forgets every measurement."""
        self._derivatives.clear()
        self._moved.clear()

    def report(self) -> Tracking:
        """Returns each hyperparameter's sensitivity over the window, most important first."""
        if not self._derivatives:
            return Tracking(())
        columns = dict(zip(self._twins, np.array(self._derivatives).T, strict=True))
        known = {name: column[np.isfinite(column)] for name, column in columns.items()}
        # Shares always add up to one, so what only rounding has moved must get none.
        moved = dict(zip(self._twins, np.any(self._moved, axis=0), strict=True))
        sizes = {name: self._size(name, known[name]) if moved[name] else 0.0 for name in known}
        total = sum(sizes.values()) or 1.0
        tracked = (self._tracked(name, known[name], sizes[name] / total) for name in known)
        return Tracking(tuple(sorted(tracked, key=lambda dimension: -dimension.importance)))

    def _size(self, name: str, derivatives: np.ndarray) -> float:
        # A zero's twin is `change` away, as that of a value of 1 would be.
        scale = abs(self._twins[name].scale) or 1.0
        return scale * float(np.abs(derivatives).mean()) if len(derivatives) else 0.0

    def _tracked(self, name: str, derivatives: np.ndarray, importance: float) -> Tracked:
        scale, samples = self._twins[name].scale, len(self._derivatives)
        mean, spread = (
            (derivatives.mean(), derivatives.std()) if len(derivatives) else (math.nan,) * 2
        )
        if len(derivatives) < samples:
            advice, reason = UNSTABLE, "a small change gave a loss that is not finite"
        elif importance < _NEGLIGIBLE:
            advice, reason = SAFE, "a small change does next to nothing"
        elif spread > 2 * abs(mean):
            advice, reason = UNSTABLE, "a small change helps at some steps and harms at others"
        else:
            way = "higher" if mean < 0 else "lower"
            advice, reason = CAREFUL, f"a {way} value would lower the loss over the next steps"
        return Tracked(
            name=name,
            value=self.hyperparameters[name],
            sensitivity=finite(scale * mean),
            spread=finite(abs(scale) * spread),
            derivative=finite(mean),
            importance=importance,
            advice=advice,
            recommendation=f"{advice.capitalize()}: {reason}.",
            samples=samples,
        )


def _is_whole(name: str, value: float) -> bool:
    """`weight_decay=0` is an `int` only by the way it was typed."""
    return isinstance(value, numbers.Integral) and name not in (*DIMENSIONS, "dropout")
