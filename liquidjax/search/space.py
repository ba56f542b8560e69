"""Search spaces: named ranges and choices, and their map to and from the unit cube."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from liquidjax.errors import ConfigError, check_choice, check_number

Point = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Dimension:
    """A range to search.

    Attributes:
        low, high: Its ends, which are included. Equal ends fix it.
        scale: "linear", "log" or "integer".
    """

    low: float
    high: float
    scale: str = "linear"

    def __post_init__(self) -> None:
        check_choice("scale", self.scale, ("linear", "log", "integer"))
        for end in (self.low, self.high):
            check_number(
                f"An end of a {self.scale} range",
                end,
                whole=self.scale == "integer",
                above=0 if self.scale == "log" else None,
            )
        if self.low > self.high:
            raise ConfigError(f"The range ({self.low}, {self.high}) ends below where it starts.")

    @property
    def is_fixed(self) -> bool:
        """Whether its ends are equal."""
        return self.low == self.high

    def clip(self, value: float) -> float:
        """Returns the nearest number to `value` in the range; on the integer scale, as an `int`."""
        kind = int if self.scale == "integer" else float
        return kind(min(max(value, self.low), self.high))

    def decode(self, unit: float) -> float:
        """Returns the value at `unit`, from 0 to 1, along the range. Integers have equal shares."""
        if self.scale == "integer":
            return self.clip(self.low + math.floor(unit * (self.high - self.low + 1)))
        if self.scale == "log":
            value = self.low * (self.high / self.low) ** unit
        else:
            value = self.low + unit * (self.high - self.low)
        # Twelve digits: 0.001 comes back from `encode` as 0.001.
        return self.clip(float(f"{value:.12g}"))

    def encode(self, value: float) -> float:
        """Returns where `value`, clipped into the range, lies along it, from 0 to 1."""
        value = self.clip(value)
        if self.scale == "integer":
            return (value - self.low + 0.5) / (self.high - self.low + 1)
        if self.is_fixed:
            return 0.5
        if self.scale == "log":
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclasses.dataclass(frozen=True, init=False)
class Choice:
    """One of several options, of any type. Each has an equal share of the dimension.

    PSO moves along the options in the order given, so put like ones side by side.

    Attributes:
        options: The values to choose among, given one by one.
    """

    options: tuple[Any, ...]

    def __init__(self, *options: Any) -> None:
        if not options or (len(options) == 1 and isinstance(options[0], list | tuple | set)):
            raise ConfigError(
                f'Give a Choice its options one by one, as in Choice("cfc", "gru"); got {options}.'
            )
        object.__setattr__(self, "options", options)

    @property
    def is_fixed(self) -> bool:
        """Whether it has only one option."""
        return len(self.options) == 1

    def decode(self, unit: float) -> Any:
        """Returns the option at `unit`, from 0 to 1."""
        return self.options[int(self._places.decode(unit))]

    def encode(self, value: Any) -> float:
        """Returns the middle of `value`'s share, or of the first option's if it is none of them."""
        places = [place for place, option in enumerate(self.options) if option is value]
        if not places and value in self.options:
            places = [self.options.index(value)]
        return self._places.encode(places[0] if places else 0)

    @property
    def _places(self) -> Dimension:
        return Dimension(0, len(self.options) - 1, "integer")


Space = Mapping[str, Dimension]
MixedSpace = Mapping[str, Dimension | Choice]


def decode(space: MixedSpace, positions: Float[np.ndarray, "points dimensions"]) -> list[Point]:
    return [
        {name: space[name].decode(unit) for name, unit in zip(space, position, strict=True)}
        for position in positions.tolist()
    ]


def moved_to(
    space: MixedSpace, positions: Float[np.ndarray, "points dimensions"], points: Sequence[Point]
) -> Float[np.ndarray, "points dimensions"]:
    """The positions of `points`. One that already gives its point's value stays exactly there."""
    moved = positions.copy()
    for row, (asked, point) in enumerate(zip(decode(space, positions), points, strict=True)):
        for column, name in enumerate(space):
            if point.get(name, asked[name]) != asked[name]:
                moved[row, column] = space[name].encode(point[name])
    return moved


def first_positions(
    space: MixedSpace, count: int, rng: np.random.Generator, start: Mapping[str, Any] | None
) -> Float[np.ndarray, "count dimensions"]:
    """A Latin hypercube whose first point takes the values that `start` gives."""
    shape = (count, len(space))
    positions = (rng.random(shape).argsort(axis=0) + rng.random(shape)) / count
    for column, (name, dimension) in enumerate(space.items()):
        if start is not None and name in start:
            positions[0, column] = dimension.encode(start[name])
    return positions
