"""What a search's trials show of each hyperparameter's effect."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from liquidjax.search.cube import Cube
from liquidjax.search.pso import FAILED, Score, comparable
from liquidjax.search.scores import tamed
from liquidjax.search.space import Choice, MixedSpace, Point
from liquidjax.search.surrogate import Surrogate

_MOST_VALUES, _MOST_TRIALS = 16, 128
# Fitted to n scores of pure noise, a process seldom explains more of them than this over √n.
_CHANCE = 2.8


class Effect(NamedTuple):
    """The typical score, were all the trials given each of a hyperparameter's `values` in turn."""

    values: list[Any]
    scores: Float[np.ndarray, " values"]

    @property
    def size(self) -> float:
        return float(np.ptp(self.scores))


class Effects(NamedTuple):
    """The effects by name, largest first, and the share of the scores' variance that they explain.

    There are none where that share could be chance.
    """

    by_name: dict[str, Effect]
    explained: float


def effects(space: MixedSpace, points: Sequence[Point], scores: Sequence[Score]) -> Effects:
    """The partial dependence (Friedman, 2001) of a Gaussian process fitted to the trials."""
    cube, ranked = Cube(space), list(map(comparable, scores))
    if not len(cube.axes) or (values := tamed(ranked)) is None:
        return Effects({}, 0.0)
    positions = cube.positions(points)
    surrogate = Surrogate(cube, positions, values)
    if (explained := surrogate.explained()) < _CHANCE / np.sqrt(len(points)):
        return Effects({}, explained)
    finished = sorted((v, s[0]) for v, s in zip(values, ranked, strict=True) if s != FAILED)
    known_values, known_scores = np.transpose(finished)

    def effect(column: int, name: str) -> Effect:
        having = [number for number, point in enumerate(points) if name in point]
        dimension, sample = space[name], positions[_thinned(having, _MOST_TRIALS)]
        tried = {dimension.encode(points[number][name]): points[number][name] for number in having}
        places = sorted(tried)
        places = places if isinstance(dimension, Choice) else _thinned(places, _MOST_VALUES)
        means = []
        for place in places:
            sample[:, column] = place
            means.append(surrogate.mean(sample).mean())
        return Effect([tried[p] for p in places], np.interp(means, known_values, known_scores))

    found = {name: effect(column, name) for column, name in enumerate(space)}
    return Effects(dict(sorted(found.items(), key=lambda item: -item[1].size)), explained)


def _thinned(items: list[Any], most: int) -> list[Any]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items)), dtype=int)]
