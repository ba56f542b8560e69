"""A space as a Gaussian process sees it."""

import numbers
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jaxtyping import Bool, Float

from liquidjax.search.gaussian_process import Features
from liquidjax.search.space import Choice, Dimension, MixedSpace, Point, decode

Positions = Float[np.ndarray, "points dimensions"]
Effective = Callable[[Point], Point]


class Cube:
    """The unit cube of a space, in which positions that give the same trial look the same.

    Attributes:
        axes: For each feature, the number of the free dimension that it describes.
    """

    def __init__(self, space: MixedSpace, effective: Effective | None = None) -> None:
        self.space, self._effective = dict(space), effective
        dimensions = list(self.space.values())
        self._free = [i for i, each in enumerate(dimensions) if not each.is_fixed]
        self._tables = {i: _table(d) for i, d in enumerate(dimensions) if isinstance(d, Choice)}
        self._levels = np.array([_levels(each) for each in dimensions])
        widths = [self._tables[i].shape[1] if i in self._tables else 1 for i in self._free]
        self.axes = np.repeat(np.arange(len(self._free)), widths)
        self._unused: dict[bytes, list[bool]] = {}

    def points(self, positions: Positions) -> list[Point]:
        return decode(self.space, positions)

    def positions(self, points: Sequence[Point]) -> Positions:
        """A name that a point lacks is put in the middle."""
        rows = [
            [
                each.encode(point[name]) if name in point else 0.5
                for name, each in self.space.items()
            ]
            for point in points
        ]
        return np.reshape(rows, (len(points), len(self.space)))

    def effective(self, point: Point) -> Point:
        return point if self._effective is None else self._effective(point)

    def key(self, point: Point) -> Hashable:
        """What is equal for two points just when they give the same trial."""
        point = self.effective(point)
        return tuple(
            (name, each.encode(point[name]) if isinstance(each, Choice) else point[name])
            for name, each in self.space.items()
            if name in point
        )

    def features(self, positions: Positions) -> Features:
        levels = self._levels
        places = np.minimum(positions * levels, np.maximum(levels - 1, 0)).astype(int)
        snapped = np.where(levels, places / np.maximum(levels - 1, 1), positions) - 0.5
        columns = [
            self._tables[i][places[:, i]] if i in self._tables else snapped[:, i, None]
            for i in self._free
        ]
        features = np.concatenate(columns, axis=1)
        if self._effective is not None:
            features[self._are_unused(positions, places)[:, self.axes]] = 0
        return features

    def _are_unused(
        self, positions: Positions, places: np.ndarray
    ) -> Bool[np.ndarray, "points free"]:
        is_choice = [i in self._tables for i in range(len(self.space))]
        switches = np.where(is_choice, places, places > 0)
        names = list(self.space)
        found = []
        for row, switch in enumerate(map(np.ndarray.tobytes, switches)):
            if switch not in self._unused:
                point = self.effective(*self.points(positions[row : row + 1]))
                self._unused[switch] = [names[i] not in point for i in self._free]
            found.append(self._unused[switch])
        return np.array(found)


def _levels(dimension: Dimension | Choice) -> int:
    """How many values it has, or 0 if there is no end of them."""
    if isinstance(dimension, Choice):
        return len(dimension.options)
    return int(dimension.high - dimension.low + 1) if dimension.scale == "integer" else 0


def _table(choice: Choice) -> Float[np.ndarray, "options features"]:
    """Numbers stand in their order. Other options are all as far from each other."""
    count = len(choice.options)
    if all(isinstance(option, numbers.Real) for option in choice.options):
        return np.argsort(np.argsort(choice.options))[:, None] / max(count - 1, 1) - 0.5
    return (np.eye(count) - 1 / count) / np.sqrt(2)
