"""From the losses of twins and sweeps to how much each hyperparameter matters."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from liquidjax.optim.monitoring.reports import Plain, finite
from liquidjax.optim.monitoring.tracker import CAREFUL, ROUNDING, SAFE, UNSTABLE


@dataclasses.dataclass(frozen=True, kw_only=True)
class Influence(Plain):
    """One hyperparameter's influence on the loss. A figure that could not be measured is None.

    Attributes:
        name, value: The hyperparameter, and the particle's own value of it.
        sensitivity: `h · Δloss/Δh` between its twins; for momentum, `(1 − β) · Δloss/Δβ`.
        derivative: `Δloss/Δh` itself.
        importance: Its `effect`, as a share of all the effects and the seeds' noise together.
        interval: The 95% interval of the importance, over seeds.
        effect: The mean loss at the worst swept value, less that at the best.
        best_value: The swept value with the lowest mean loss.
        advice: "tune with care", "unstable" or "safe to leave".
        recommendation: The advice with its reason, as a sentence.
        values: The swept values.
        losses: The mean loss at each; None where a seed diverged.
    """

    name: str
    value: float
    sensitivity: float | None
    derivative: float | None
    importance: float
    interval: tuple[float, float] | None
    effect: float
    best_value: float
    advice: str
    recommendation: str
    values: tuple[float, ...]
    losses: tuple[float | None, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sensitivity(Plain):
    """Which hyperparameters matter around one particle.

    Attributes:
        dimensions: Most important first.
        loss: The particle's own validation loss, averaged over the seeds.
        seed_noise: Twice that loss's standard deviation.
        noise_floor: The same on the scale of importance. Below it, a dimension is as good as luck.
        seeds: The seeds that every sweep shared.
        trials: How many networks were trained.
        figure: What "loss" stands for throughout, if a run's objective was something else.
    """

    dimensions: tuple[Influence, ...]
    loss: float
    seed_noise: float
    noise_floor: float
    seeds: tuple[int, ...]
    trials: int
    figure: str = "loss"


class Sweep(NamedTuple):
    """One dimension's measurements. A loss is NaN where training diverged."""

    name: str
    value: float
    derivative: float
    scale: float
    values: Sequence[float]
    losses: Float[np.ndarray, "values seeds"]

    @property
    def means(self) -> Float[np.ndarray, " values"]:
        return self.losses.mean(axis=1)

    @property
    def gaps(self) -> Float[np.ndarray, " seeds"]:
        """The worst value's loss less the best's, seed by seed, so that shared luck cancels."""
        return self.losses[np.nanargmax(self.means)] - self.losses[np.nanargmin(self.means)]

    @property
    def diverges_at(self) -> list[float]:
        return [v for v, mean in zip(self.values, self.means, strict=True) if math.isnan(mean)]


def weigh(
    sweeps: Sequence[Sweep],
    own: Float[np.ndarray, " seeds"],
    seeds: Sequence[int],
    trials: int,
    figure: str,
) -> Sensitivity:
    """`own` holds the particle's own losses, which are finite and are a row of every sweep."""
    noise = float(max(2 * own.std(ddof=1), ROUNDING * abs(own.mean())))
    effects = [float(sweep.gaps.mean()) for sweep in sweeps]
    # Divergence has no size, but nothing matters more, so it weighs as much as the largest.
    most = max([noise, *effects])
    weights = [most if s.diverges_at else e for s, e in zip(sweeps, effects, strict=True)]
    total = noise + sum(weights) or 1.0
    pairs = sorted(
        zip(sweeps, weights, strict=True), key=lambda pair: (-pair[1], not pair[0].diverges_at)
    )
    return Sensitivity(
        dimensions=tuple(
            _influence(sweep, weight, total, noise, figure) for sweep, weight in pairs
        ),
        loss=float(own.mean()),
        seed_noise=noise,
        noise_floor=noise / total,
        seeds=tuple(seeds),
        trials=trials,
        figure=figure,
    )


def _influence(sweep: Sweep, weight: float, total: float, noise: float, figure: str) -> Influence:
    from scipy import special  # Slow to import, and most users of the swarm never need it.

    gaps, best = sweep.gaps, sweep.values[int(np.nanargmin(sweep.means))]
    margin = special.stdtrit(len(gaps) - 1, 0.975) * gaps.std(ddof=1) / math.sqrt(len(gaps))
    low, high = np.clip([(weight - margin) / total, (weight + margin) / total], 0, 1).tolist()
    advice, reason = _advice(sweep, best, noise, figure)
    return Influence(
        name=sweep.name,
        value=sweep.value,
        sensitivity=finite(sweep.scale * sweep.derivative),
        derivative=finite(sweep.derivative),
        importance=weight / total,
        interval=None if sweep.diverges_at else (low, high),
        effect=float(gaps.mean()),
        best_value=best,
        advice=advice,
        recommendation=f"{advice.capitalize()}: {reason}.",
        values=tuple(sweep.values),
        losses=tuple(map(finite, sweep.means)),
    )


def _advice(sweep: Sweep, best: float, noise: float, figure: str) -> tuple[str, str]:
    gaps, least, most = sweep.gaps, sweep.values[0], sweep.values[-1]
    moves = f"from {least:.3g} to {most:.3g} it moves the {figure}"
    if sweep.diverges_at:
        where = ", ".join(f"{value:.3g}" for value in sweep.diverges_at)
        return UNSTABLE, f"training diverged at {where}, and {best:.3g} did best"
    if gaps.mean() <= noise:
        return SAFE, f"{moves} no more than a change of seed does"
    if gaps.std(ddof=1) > gaps.mean():
        return UNSTABLE, f"{moves} by {gaps.mean():.2g}, but the seeds disagree"
    return CAREFUL, f"{moves} by {gaps.mean():.2g}, and {best:.3g} did best"
