"""A particle swarm that flies on a Gaussian process between its generations."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from liquidjax.errors import check_choice, check_number
from liquidjax.search import pso
from liquidjax.search.cube import Cube, Effective, Positions
from liquidjax.search.gaussian_process import Features, Values
from liquidjax.search.pso import Score
from liquidjax.search.scores import tamed
from liquidjax.search.space import MixedSpace, Point, first_positions
from liquidjax.search.surrogate import Surrogate

_SCOUTS, _FEWEST_SCOUTS = 384, 12  # In all, and for each particle.
_MOST_STEPS = 7
_MUTATION = 0.15  # The chance that a scout which copies its leader draws a dimension afresh.
_SHORTLIST = 512


class GuidedPSO:
    """Minimises by ask and tell, guided by a Gaussian process that is fitted to the scores so far.

    Each particle sends out scouts, which fly by PSO's rule on the process's expected improvement.
    The particles then land on the most promising places that any scout passed. No point is asked
    for twice until the space has no others, and then the best are asked for again.

    The points depend only on the seed and on what was told, and `tell` does no fitting. So to
    resume, tell a new one of each earlier generation, with its points.

    Args:
        space, particles, seed, start, neighbourhood: As for `PSO`, whose first generation it has.
        effective: For names that only some points use: gives a point without those that have no
            effect on it. Which they are may depend on its options, and on which of its integers
            are at their least.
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
        check_choice("neighbourhood", neighbourhood, pso.NEIGHBOURHOODS)
        self._cube, self._particles = Cube(space, effective), particles
        self._seed: Any = np.random.SeedSequence(seed).entropy
        self._neighbourhood = neighbourhood
        self._first = first_positions(space, particles, np.random.default_rng(seed), start)
        self._positions: Positions = np.empty((0, len(space)))
        self._scores: list[tuple[float, ...]] = []
        self._tried: set[Hashable] = set()
        self._asked: list[Point] = []

    def ask(self) -> list[Point]:
        """Returns the points to score next: for each particle, a dictionary of values by name."""
        self._asked = self._asked or self._next()
        return [dict(point) for point in self._asked]

    def tell(self, scores: Sequence[Score], points: Sequence[Point] | None = None) -> None:
        """Takes the scores of the points of `ask`.

        Args:
            scores: As for `PSO.tell`. They may have any scale, and wild ones do no harm.
            points: Those that were scored, if they are not the ones that `ask` gave, as when they
                come from an earlier search. A name that one lacks is taken to have had no effect.
        """
        pso.check_told(self._particles, scores, points)
        points = self.ask() if points is None else points
        ranked, positions = list(map(pso.comparable, scores)), self._cube.positions(points)
        self._tried |= {self._cube.key(p, is_coarse) for p in points for is_coarse in (False, True)}
        self._scores += ranked
        self._positions = np.vstack([self._positions, positions])
        self._asked = []

    def _next(self) -> list[Point]:
        cube, count = self._cube, self._particles
        rng = np.random.default_rng([self._seed, len(self._scores)])
        values = tamed(self._scores) if len(cube.axes) else None
        tried = set(self._tried)

        def is_new(point: Point, is_coarse: bool = True) -> bool:
            if found := cube.key(point, is_coarse) not in tried:
                tried.update([cube.key(point), cube.key(point, is_coarse=True)])
            return found

        # Only where little else is left does a point come very near to an earlier one.
        spares = itertools.chain(
            filter(is_new, cube.anywhere(rng)),
            (point for point in cube.anywhere(rng, count) if is_new(point, is_coarse=False)),
        )
        if values is None:  # There is nothing to learn from yet.
            spread = first_positions(cube.space, count, rng, None) if self._scores else self._first
            return [p if is_new(p) else next(spares, p) for p in map(cube.point, spread)]

        surrogate = Surrogate(cube, self._positions, values)
        places, features = self._shortlist(surrogate, rng)
        batch, points = surrogate.batch(features, count, rng), []
        for _ in range(count):
            new = (i for i in batch.candidates() if is_new(cube.point(places[i])))
            if (chosen := next(new, None)) is not None:
                batch.add(chosen)
                points.append(cube.point(places[chosen]))
        others = itertools.chain(spares, self._best_again(surrogate))
        return [*points, *itertools.islice(others, count - len(points))]

    def _shortlist(
        self, surrogate: Surrogate, rng: np.random.Generator
    ) -> tuple[Positions, Features]:
        """Distinct places that the scouts passed: most of the best, and ever fewer of the rest."""
        steps = list(self._fly(surrogate, rng))
        places, features, promise = map(np.concatenate, zip(*steps, strict=True))
        fingerprints = np.sum(features * rng.random(features.shape[1]), axis=1)
        distinct = np.unique(fingerprints, return_index=True)[1]
        ranked = distinct[np.argsort(-promise[distinct], kind="stable")]
        size = max(_SHORTLIST, min(32 * self._particles, 4 * _SHORTLIST), 2 * self._particles)
        if len(ranked) > size:
            ranks = np.arange(size)
            ranked = ranked[ranks + (len(ranked) - size) * ranks**2 // size**2]
        return places[ranked], features[ranked]

    def _fly(
        self, surrogate: Surrogate, rng: np.random.Generator
    ) -> Iterator[tuple[Positions, Features, Values]]:
        """At each step, where the scouts are and how promising that is.

        A particle's scouts start from it, drawn to its best trial and its neighbourhood's, and
        then follow their own best finds. A third copy their leader but for a few dimensions, which
        reaches options that no flight leads to. A quarter start from anywhere.
        """
        count, size = self._particles, max(_SCOUTS // self._particles, _FEWEST_SCOUTS)
        particles, copying, strays = np.arange(count), slice(size // 3), slice(-(size // 4), None)
        bests = surrogate.means.reshape(-1, count).argmin(axis=0) * count + particles
        leaders = bests[pso.leaders(surrogate.means[bests].tolist(), self._neighbourhood)]
        x, own, leader = (
            np.repeat(self._positions[trials, None], size, axis=1)
            for trials in (particles - count, bests, leaders)
        )
        velocity, found = np.zeros(x.shape), np.full((count, size), -np.inf)
        for step in range(self._steps):
            r1, r2, chance, fresh = rng.random((4, *x.shape))
            pull = r1 * (own - x) + r2 * (leader - x)
            velocity = pso.INERTIA * velocity + pso.ATTRACTION * pull
            x = _moved(x, velocity, chance)
            x[:, copying] = np.where(chance < _MUTATION, fresh, leader)[:, copying]
            if not step:
                x[:, strays] = fresh[:, strays]
            places = x.reshape(count * size, -1)
            features = self._cube.features(places)
            promise = surrogate.promise(features)
            yield places, features, promise

            is_better = promise.reshape(count, size) > found
            own[is_better], found[is_better] = x[is_better], promise[is_better.ravel()]
            leader = own[particles, found.argmax(axis=1), None]

    @property
    def _steps(self) -> int:
        """Few trials for each axis would lead to the cube's corners, so flights start short."""
        per_axis = len(self._scores) / (self._cube.axes.max() + 1)
        return int(np.clip(round(2 * per_axis - 1), 1, _MOST_STEPS))

    def _best_again(self, surrogate: Surrogate) -> Iterator[Point]:
        """For a space that is used up: its points without end, the best first."""
        order = np.argsort(surrogate.means, kind="stable")
        points = map(self._cube.point, self._positions[order])
        yield from itertools.cycle({self._cube.key(point): point for point in points}.values())


def _moved(
    x: Float[np.ndarray, "*shape"],
    velocity: Float[np.ndarray, "*shape"],
    share: Float[np.ndarray, "*shape"],
) -> Float[np.ndarray, "*shape"]:
    """A move that would leave the cube goes only a `share` of the way to its wall."""
    inside = np.clip(x + velocity, 0, 1)
    return np.where(inside == x + velocity, inside, x + share * (inside - x))
