"""A particle swarm that flies on a Gaussian process between its generations."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from liquidjax.errors import ConfigError, check_choice, check_number
from liquidjax.search.cube import Cube, Effective, Positions
from liquidjax.search.gaussian_process import GaussianProcess, Kernel, Values
from liquidjax.search.pso import ATTRACTION, INERTIA, NEIGHBOURHOODS, Score
from liquidjax.search.space import MixedSpace, Point, first_positions

_SCOUTS, _STEPS = 64, 8
_MOST_TRIALS = 256


class GuidedPSO:
    """Minimises by ask and tell, guided by a Gaussian process that is fitted to all the scores.

    Args:
        space, particles, seed, start, neighbourhood: As for `PSO`.
        effective: Gives a point without the names that have no effect on it.
    """

    def __init__(
        self,
        space: MixedSpace,
        particles: int,
        *,
        seed: int = 0,
        start: Mapping[str, Any] | None = None,
        neighbourhood: str = "star",
        effective: Effective | None = None,
    ) -> None:
        check_number("particles", particles, whole=True, at_least=1)
        check_choice("neighbourhood", neighbourhood, NEIGHBOURHOODS)
        self._cube, self._particles, self._seed = Cube(space, effective), particles, seed
        self._first = first_positions(space, particles, np.random.default_rng(seed), start)
        self._positions = np.empty((0, len(space)))
        self._scores: list[float] = []
        self._seen: set[Hashable] = set()
        self._asked: list[Point] = []

    def ask(self) -> list[Point]:
        """Returns the points to score next: for each particle, a dictionary of values by name."""
        self._asked = self._asked or self._next()
        return [dict(point) for point in self._asked]

    def tell(self, scores: Sequence[Score], points: Sequence[Point] | None = None) -> None:
        """Takes the scores of the points of `ask`.

        Args:
            scores, points: As for `PSO.tell`.
        """
        for name, given in {"scores": scores, "points": points}.items():
            if given is not None and len(given) != self._particles:
                raise ConfigError(f"Expected {self._particles} {name}; got {len(given)}.")
        points = self.ask() if points is None else points
        self._positions = np.vstack([self._positions, self._cube.positions(points)])
        self._scores += [np.atleast_1d(np.asarray(score, float))[0] for score in scores]
        self._seen |= set(map(self._cube.key, points))
        self._asked = []

    def _next(self) -> list[Point]:
        cube, seen, y = self._cube, set(self._seen), np.array(self._scores)
        rng = np.random.default_rng([self._seed, len(y)])

        def land(options: Positions) -> Point:
            for position in [*options, *rng.random((256, options.shape[1]))]:
                [point] = cube.points(position[None])
                if (key := cube.key(point)) not in seen:
                    seen.add(key)
                    return point
            return cube.points(options[:1])[0]

        ok = np.isfinite(y)
        if not len(cube.axes) or len(set(y[ok])) < 2:
            fresh = first_positions(cube.space, self._particles, rng, None)
            return [land(row[None]) for row in (fresh if len(y) else self._first)]
        y = np.where(ok, y, y[ok].max()) - y[ok].min()
        y = np.log(y + np.median(y[y > 0]) / 2)
        y = (y - y.mean()) / y.std()
        x, kept = cube.features(self._positions), np.argsort(y, kind="stable")[:_MOST_TRIALS]
        process = GaussianProcess(Kernel.fit(x[kept], y[kept], cube.axes), x[kept], y[kept])
        means = process.predict(x)[0]

        def promise(positions: Positions) -> Values:
            mean, doubt = process.predict(cube.features(positions))
            z = (means.min() - mean) / doubt
            return doubt * (z * special.ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))

        points = []
        for particle in range(self._particles):
            own = self._positions[particle :: self._particles]
            at = np.tile(own[-1], (_SCOUTS, 1))
            best = np.tile(own[means[particle :: self._particles].argmin()], (_SCOUTS, 1))
            leader, velocity = self._positions[means.argmin()], np.zeros(at.shape)
            found = np.full(_SCOUTS, -np.inf)
            for step in range(_STEPS + 1):
                r1, r2 = rng.random((2, *at.shape))
                velocity = INERTIA * velocity + ATTRACTION * (r1 * (best - at) + r2 * (leader - at))
                at = np.clip(at + velocity, 0, 1)
                if not step:
                    at[::4] = rng.random(at[::4].shape)
                now = promise(at)
                best[now > found], found = at[now > found], np.maximum(now, found)
                leader = best[found.argmax()]
            points.append(land(best[np.argsort(-found, kind="stable")]))
            process.believe(cube.features(cube.positions(points[-1:]))[0])
        return points
