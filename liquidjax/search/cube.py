"""A space as a Gaussian process sees it."""

import itertools
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from liquidjax.search.gaussian_process import Features
from liquidjax.search.space import Choice, Dimension, MixedSpace, Point, decode

Positions = Float[np.ndarray, "points dimensions"]
Effective = Callable[[Point], Point]

_DRAWS = 64
_GRID = 200  # Real values that are nearer than their range over this train much the same network.


class Cube:
    """The unit cube of a space, in which positions that give the same trial look the same.

    Attributes:
        axes: For each feature, which of the dimensions that are not fixed it describes.
    """

    def __init__(self, space: MixedSpace, effective: Effective | None = None) -> None:
        self.space, self._effective = dict(space), effective
        dimensions = list(self.space.values())
        self._free = [i for i, each in enumerate(dimensions) if not each.is_fixed]
        self._tables = {i: _table(d) for i, d in enumerate(dimensions) if isinstance(d, Choice)}
        self._levels = np.array([_levels(each) for each in dimensions])
        self._is_choice = np.array([isinstance(each, Choice) for each in dimensions])
        widths = [self._tables[i].shape[1] if i in self._tables else 1 for i in self._free]
        self.axes = np.repeat(np.arange(len(widths)), widths)
        self._unused: dict[bytes, list[bool]] = {}

    def point(self, position: Float[np.ndarray, " dimensions"]) -> Point:
        return decode(self.space, position[None])[0]

    def positions(self, points: Sequence[Point]) -> Positions:
        """A name that a point lacks is put in the middle."""
        rows = [
            [each.encode(point[n]) if n in point else 0.5 for n, each in self.space.items()]
            for point in points
        ]
        return np.reshape(rows, (len(points), len(self.space)))

    def key(self, point: Point, is_coarse: bool = False) -> Hashable:
        """What is equal for two points just when they give the same trial, or if coarse, nearly."""

        def part(dimension: Dimension | Choice, value: Any) -> Any:
            if isinstance(dimension, Choice):
                return value if isinstance(value, numbers.Real) else dimension.encode(value)
            is_exact = dimension.scale == "integer" or not is_coarse
            return value if is_exact else round(_GRID * dimension.encode(value))

        point = point if self._effective is None else self._effective(point)
        free = {name: each for name, each in self.space.items() if not each.is_fixed}
        return is_coarse, *((n, part(each, point[n])) for n, each in free.items() if n in point)

    def anywhere(self, rng: np.random.Generator, count: int = 0) -> Iterator[Point]:
        """Some random points, and then one for every combination of integers and options."""
        yield from map(self.point, rng.random((max(count, _DRAWS), len(self.space))))
        counts = np.maximum(self._levels, 1).tolist()
        for number in itertools.count():
            position = rng.random(len(counts))
            for column in np.flatnonzero(self._levels):
                number, place = divmod(number, counts[column])
                position[column] = (place + 0.5) / counts[column]
            if number:
                return
            yield self.point(position)

    def features(self, positions: Positions) -> Features:
        """An integer is the same all over its share, and an unused dimension is zero."""
        last = np.maximum(self._levels - 1, 0)
        places = np.minimum(positions * self._levels, last).astype(int)
        centred = np.where(self._levels, places / np.maximum(last, 1), positions) - 0.5
        columns = [
            self._tables[i][places[:, i]] if i in self._tables else centred[:, i, None]
            for i in self._free
        ]
        features = np.concatenate(columns, axis=1)
        if self._effective is not None:
            features[self._are_unused(self._effective, positions, places)[:, self.axes]] = 0
        return features

    def _are_unused(
        self,
        effective: Effective,
        positions: Positions,
        places: Int[np.ndarray, "points dimensions"],
    ) -> Bool[np.ndarray, "points free"]:
        """That depends only on the options, and on which integers are at their least."""
        switches = [row.tobytes() for row in np.where(self._is_choice, places, places > 0)]
        names = list(self.space)
        for switch, position in zip(switches, positions, strict=True):
            if switch not in self._unused:
                used = effective(self.point(position))
                self._unused[switch] = [names[i] not in used for i in self._free]
        return np.array([self._unused[switch] for switch in switches])


def _levels(dimension: Dimension | Choice) -> int:
    """How many integers or options it has, or 0 for a range of real numbers."""
    if isinstance(dimension, Choice):
        return len(dimension.options)
    return int(dimension.high - dimension.low + 1) if dimension.scale == "integer" else 0


def _table(choice: Choice) -> Float[np.ndarray, "options features"]:
    """Numbers stand in their order. Other options are all as far from each other."""
    count = len(choice.options)
    if all(isinstance(option, numbers.Real) for option in choice.options):
        return np.argsort(np.argsort(choice.options))[:, None] / max(count - 1, 1) - 0.5
    return (np.eye(count) - 1 / count) / np.sqrt(2)
