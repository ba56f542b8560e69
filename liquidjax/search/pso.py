"""Particle swarm optimization in the unit cube, with the constriction coefficients:

v ← w v + c r₁ (personal best − x) + c r₂ (neighbourhood best − x)
x ← x + v
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from liquidjax.errors import ConfigError, check_choice, check_number
from liquidjax.search.space import MixedSpace, Point, decode, first_positions, moved_to

INERTIA = 0.72984
ATTRACTION = 1.49618
NEIGHBOURHOODS = ("star", "ring")

# Lower is better. A tuple's later entries break ties. None or NaN marks a failure.
Score = float | tuple[float, ...] | None
FAILED = (math.inf,)


class PSO:
    """Minimises by ask and tell. The same seed and scores give the same points.

    Args:
        space: A `Dimension` or a `Choice` for each name.
        particles: Points a generation.
        seed: Seeds every draw.
        start: Values for the first particle of the first generation, clipped into range.
        neighbourhood: With "star" each particle follows the whole swarm's best; with "ring",
            the best of itself and its two neighbours, which explores for longer.
    """

    def __init__(
        self,
        space: MixedSpace,
        particles: int,
        *,
        seed: int = 0,
        start: Mapping[str, Any] | None = None,
        neighbourhood: str = "star",
    ) -> None:
        check_number("particles", particles, whole=True, at_least=1)
        check_choice("neighbourhood", neighbourhood, NEIGHBOURHOODS)
        self._space = dict(space)
        self._neighbourhood = neighbourhood
        self._rng = np.random.default_rng(seed)
        self._position = first_positions(space, particles, self._rng, start)
        self._velocity = (self._rng.random(self._position.shape) - self._position) / 2
        self._best_position = self._position.copy()
        self._best_score: list[tuple[float, ...]] = [FAILED] * particles

    def ask(self) -> list[Point]:
        """Returns the points to score next: for each particle, a dictionary of values by name."""
        return decode(self._space, self._position)

    def tell(self, scores: Sequence[Score], points: Sequence[Point] | None = None) -> None:
        """Takes the scores of the points of `ask`, and moves the swarm.

        Args:
            scores: One for each point, in order. Lower is better, None or NaN marks a failure, and
                a tuple's later entries break ties.
            points: Those that were scored, if they are not the ones that `ask` gave, as when they
                come from an earlier search. A name that one lacks stays as it was asked.
        """
        check_told(len(self._position), scores, points)
        if points is not None:
            self._position = moved_to(self._space, self._position, points)
        for i, score in enumerate(map(comparable, scores)):
            if score < self._best_score[i]:
                self._best_score[i], self._best_position[i] = score, self._position[i]

        x = self._position
        has_best = np.array([score != FAILED for score in self._best_score])[:, None]
        followed = leaders(self._best_score, self._neighbourhood)
        r1, r2, fresh = self._rng.random((3, *x.shape))
        velocity = (
            INERTIA * self._velocity
            + ATTRACTION * r1 * (self._best_position - x) * has_best
            + ATTRACTION * r2 * (self._best_position[followed] - x)
        )
        moved = x + velocity
        outside = (moved < 0) | (moved > 1)
        reflected = np.where(outside, 1 - np.abs(1 - moved % 2), moved)
        # A particle whose whole neighbourhood has only ever failed has nothing to follow.
        self._position = np.where(has_best[followed], reflected, fresh)
        self._velocity = np.where(outside, 0, velocity)


class RandomSearch:
    """The control for `PSO`. It has the same interface and first generation, then draws uniformly.

    Args:
        space, particles, seed, start: As for `PSO`.
    """

    def __init__(
        self,
        space: MixedSpace,
        particles: int,
        *,
        seed: int = 0,
        start: Mapping[str, Any] | None = None,
    ) -> None:
        check_number("particles", particles, whole=True, at_least=1)
        self._space = dict(space)
        self._rng = np.random.default_rng(seed)
        self._position = first_positions(space, particles, self._rng, start)

    def ask(self) -> list[Point]:
        """Returns the points to score next: for each particle, a dictionary of values by name."""
        return decode(self._space, self._position)

    def tell(self, scores: Sequence[Score], points: Sequence[Point] | None = None) -> None:
        """Draws the next points, whatever the `scores` and the `points` are."""
        self._position = self._rng.random(self._position.shape)


def leaders(bests: Sequence[Any], neighbourhood: str) -> Int[np.ndarray, " particles"]:
    """For each particle, the one of its neighbourhood with the lowest of the `bests`."""
    count, score = len(bests), bests.__getitem__
    if neighbourhood == "star":
        return np.full(count, min(range(count), key=score))
    rings = [(i, (i - 1) % count, (i + 1) % count) for i in range(count)]
    return np.array([min(ring, key=score) for ring in rings])


def check_told(particles: int, scores: Sequence[Score], points: Sequence[Point] | None) -> None:
    for name, given in {"scores": scores, "points": points}.items():
        if given is not None and len(given) != particles:
            raise ConfigError(f"Expected {particles} {name}; got {len(given)}.")


def comparable(score: Score) -> tuple[float, ...]:
    values = np.atleast_1d(np.asarray(score, float))
    return tuple(values.tolist()) if np.isfinite(values).all() else FAILED
