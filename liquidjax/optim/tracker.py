"""Sensitivity as training goes: what a small change of each hyperparameter would do right now."""

import collections
import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from liquidjax.errors import ConfigError, check_number
from liquidjax.optim.reports import Plain, finite
from liquidjax.optim.twins import CAREFUL, SAFE, UNSTABLE, Twins

# Under this share of the total, a hyperparameter is not worth the user's attention.
_NEGLIGIBLE = 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tracked(Plain):
    """One hyperparameter, over the window. A figure is None if no measurement was finite.

    Attributes:
        sensitivity: The mean of `h · Δloss/Δh`. Negative means that a higher value would help.
        spread: Its standard deviation.
        derivative: The mean of `Δloss/Δh`.
        importance: Its mean absolute sensitivity, as a share of all the hyperparameters'.
        advice: "tune with care", "unstable" or "safe to leave".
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
    """The hyperparameters, most important first; none before the first measurement."""

    dimensions: tuple[Tracked, ...]


class SensitivityTracker:
    """Keeps a window of central differences, for any model.

    Args:
        hyperparameters: The values in use, by name. An `int` moves by whole steps, and
            "momentum" through 1 − β.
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
            name: Twins.around(name, value, change, whole=isinstance(value, numbers.Integral))
            for name, value in hyperparameters.items()
        }
        self._derivatives: collections.deque[list[float]] = collections.deque(maxlen=window)

    def is_due(self, step: int) -> bool:
        return step >= self._warm_up and step % self._every == 0

    def twins(self) -> list[dict[str, float]]:
        """The hyperparameters to try: each name in turn, lowered and then raised."""
        pairs = self._twins.items()
        return [self.hyperparameters | {name: end} for name, pair in pairs for end in pair[:2]]

    def record(self, losses: Sequence[float]) -> None:
        """Takes one measurement: the loss under each of `twins()`, in their order."""
        if np.shape(losses) != (2 * len(self._twins),):
            raise ConfigError(
                f"Give one loss for each of the {2 * len(self._twins)} twins;"
                f" got shape {np.shape(losses)}."
            )
        ends = np.asarray(losses, float).reshape(-1, 2).tolist()
        pairs = zip(self._twins.values(), ends, strict=True)
        self._derivatives.append([twins.derivative(*pair) for twins, pair in pairs])

    def update(self, step: int, loss_with: Callable[[dict[str, float]], float]) -> None:
        """Measures if `step` is due. `loss_with` tries hyperparameters on a copy of the model."""
        if self.is_due(step):
            self.record([loss_with(twin) for twin in self.twins()])

    def reset(self) -> None:
        self._derivatives.clear()

    def report(self) -> Tracking:
        if not self._derivatives:
            return Tracking(())
        columns = dict(zip(self._twins, np.array(self._derivatives).T, strict=True))
        known = {name: column[np.isfinite(column)] for name, column in columns.items()}
        sizes = {
            name: float(np.abs(self._twins[name].scale * values).mean()) if len(values) else 0.0
            for name, values in known.items()
        }
        total = sum(sizes.values()) or 1.0
        tracked = (self._tracked(name, known[name], sizes[name] / total) for name in known)
        return Tracking(tuple(sorted(tracked, key=lambda dimension: -dimension.importance)))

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
