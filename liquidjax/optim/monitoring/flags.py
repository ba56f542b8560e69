"""The five ways in which training goes wrong, judged from windows of its loss and gradient norm."""

import dataclasses
import math
from typing import Any

import numpy as np

from liquidjax.errors import check_number
from liquidjax.optim.monitoring.window import Line, Window

FLAGS = ("non_finite", "exploding", "vanishing", "plateaued", "oscillating")

# A swing may take up to this many steps each way.
_SLOWEST_SWING = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Thresholds:
    """When each flag is raised.

    Attributes:
        exploding: A gradient norm above this explodes.
        vanishing: A gradient norm below this vanishes.
        plateau: A metric is flat if over the window it moves by less than this share of itself.
        sigmas: It is also flat if its slope is within this many standard errors of zero.
        oscillation: The loss oscillates if, detrended, its correlation with itself a few steps
            earlier is clearly below minus this. Noise reaches 0.5 at two batches an epoch.
        swing: Swings smaller than this share of the loss do not count.
        min_samples: Fewer losses than this neither plateau nor oscillate.
    """

    exploding: float = 100.0
    vanishing: float = 1e-8
    plateau: float = 1e-3
    sigmas: float = 2.0
    oscillation: float = 0.5
    swing: float = 1e-3
    min_samples: int = 10

    def __post_init__(self) -> None:
        for name in ("vanishing", "plateau", "sigmas", "swing"):
            check_number(name, getattr(self, name), at_least=0)
        check_number("exploding", self.exploding, above=self.vanishing)
        check_number("oscillation", self.oscillation, at_least=0, below=1)
        check_number("min_samples", self.min_samples, whole=True, at_least=4)


def judge(loss: Window, gradient_norm: Window, thresholds: Thresholds) -> dict[str, Any]:
    """Whether each of `FLAGS` is raised."""
    flags = of_steps(loss, gradient_norm, thresholds) | of_curve(loss, thresholds)
    return {name: flags[name] for name in FLAGS}


def of_steps(loss: Window, gradient_norm: Window, thresholds: Thresholds) -> dict[str, Any]:
    """The flags that any one step can raise."""

    def is_broken(window: Window) -> Any:
        return (window.filled & ~window.xp.isfinite(window.values)).any()

    norms, filled = gradient_norm
    return {
        "non_finite": is_broken(loss) | is_broken(gradient_norm),
        "exploding": (filled & (norms > thresholds.exploding)).any(),
        "vanishing": (filled & (norms < thresholds.vanishing)).any(),
    }


@np.errstate(all="ignore")
def of_curve(loss: Window, thresholds: Thresholds) -> dict[str, Any]:
    """The flags that only the shape of the loss over many steps can raise."""
    line = Line.through(loss)
    is_judged = (line.samples >= thresholds.min_samples) & loss.xp.isfinite(line.slope_error)
    is_wide = (line.residuals**2).sum() > line.samples * (thresholds.swing * line.mean) ** 2
    return {
        "plateaued": is_judged & line.is_flat(thresholds.plateau, thresholds.sigmas),
        "oscillating": is_judged & is_wide & _swings(loss, line, thresholds.oscillation),
    }


def _swings(loss: Window, line: Line, correlation: float) -> Any:
    xp, residuals = loss.xp, line.residuals
    # Three standard errors beyond the threshold, on Fisher's scale: a short window needs more.
    limit = -xp.tanh(math.atanh(correlation) + 3 / xp.sqrt(line.samples - 3))
    found = xp.zeros((), bool)
    for lag in range(1, min(_SLOWEST_SWING, len(residuals) - 1) + 1):
        before, after = residuals[:-lag], residuals[lag:] * loss.filled[:-lag]
        # A smooth bend leaves the line and comes back too, so a slow swing must repeat.
        repeats = lag == 1 or line.samples >= 10 * lag
        found |= repeats & (before @ after < limit * xp.sqrt((before @ before) * (after @ after)))
    return found
