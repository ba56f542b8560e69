"""A user's search space, checked, and the particle at each of its points."""

import itertools
from collections.abc import Mapping
from typing import Any

import optax

from liquidjax.errors import COUNT, ConfigError, check_number, warn
from liquidjax.hyperparameters import (
    HYPERPARAMETERS,
    Catalogue,
    Hyperparameter,
    in_order,
    ordered_pairs,
)
from liquidjax.search.space import Choice, Dimension, Point
from liquidjax.swarm.forms import FORM, Parser, label
from liquidjax.swarm.particle import Particle, as_mapping, check_name, plain

_LAYERS = Hyperparameter(1, "integer", COUNT)


class SearchSpace:
    """A user's search space, checked.

    A name need suit only some of the cells to choose from. The others go without it.

    Attributes:
        dimensions: In the order of `HYPERPARAMETERS`, and then of their names.
        start: The first particle's values.
        least, greatest: Those particles of each form.
    """

    def __init__(
        self, given: Mapping[str, Any], parser: Parser, start: Mapping[str, Any], judged: Catalogue
    ) -> None:
        """`start` has values for the first particle. The `judged` names are an objective's."""
        if not (given := as_mapping(given, "space")):
            raise ConfigError(
                f'space is a dictionary, such as {{"dropout": (0, 0.5)}}; got {given}.'
            )
        self._parser, self._judged = parser, judged
        parser.base |= {name: start[name] for name in start if name not in judged}
        choices = {n: _choice(n, given[n]) for n in given if n in FORM and n != "layers"}
        if "cell" in choices:
            _check_named_apart(choices["cell"])
        forms = [
            dict(zip(choices, options, strict=True))
            for options in itertools.product(*(choice.options for choice in choices.values()))
        ]
        catalogue = {"layers": _LAYERS, **judged}
        for form in reversed(forms):
            catalogue |= {name: row for name, row in parser.catalogue(form).items() if row.scale}
        known = {name for form in forms for name in (*parser.names(form), *judged)} - {"seed"}
        for name in given:
            check_name(name, sorted(known))
        ranges = {n: _range(n, given[n], catalogue[n]) for n in given if n not in choices}
        lows, highs = ({n: end(_ends(d)) for n, d in ranges.items()} for end in (min, max))
        self.least = [self.particle(form | lows) for form in forms]
        self.greatest = [self.particle(form | highs) for form in forms]

        examples = self.least + self.greatest
        used = {name for p in examples for name in p.values if name not in p.family.unused({})}
        if idle := sorted(ranges.keys() - used - {"layers", *judged}):
            warn(f"This network has no use for {' or '.join(idle)}, so the search leaves it out.")
        else:
            own = {name: row for name, row in catalogue.items() if name not in judged}
            _check_order(own, parser.base | lows, parser.base | highs)
        every: dict[str, Dimension | Choice] = {**choices, **ranges}
        names = (name for name in (*HYPERPARAMETERS, *sorted(every)) if name in every)
        self.dimensions = {name: every[name] for name in names if name not in idle}
        self.start = {n: row.default for n, row in catalogue.items() if row.default is not None}
        self.start |= parser.base | dict(start)

    def point(self, values: Mapping[str, Any]) -> Point:
        """The point that gives a particle these values.

        Where only one of an ordered pair is searched, its value may have gone to the other.
        """
        point = {name: values[name] for name in self.dimensions if name in values}
        for pair in ordered_pairs(HYPERPARAMETERS):
            for own, other in (pair, pair[::-1]):
                is_alone = own in point and other in values and other not in point
                if is_alone and values[own] == self.start.get(other) != values[other]:
                    point[own] = values[other]
        return point

    def effective(self, point: Point) -> Point:
        """The point as it takes effect, without the names that its network has no use for."""
        particle, judged = self.particle(point), self._judged
        unused = particle.family.unused(particle.values)
        values = {n: value for n, value in particle.hyperparameters.items() if n not in unused}
        return self.point(values | in_order({n: point[n] for n in point if n in judged}, judged))

    def particle(self, point: Point) -> Particle:
        names = self._parser.names(point)
        own = self._parser.base | {name: point[name] for name in point if name in names}
        return self._parser.particle(in_order(own, self._parser.catalogue(point)))


def _choice(name: str, given: Any) -> Choice:
    is_list = isinstance(given, tuple | list) and not isinstance(
        given, optax.GradientTransformation
    )
    if is_list or isinstance(given, Dimension):
        raise ConfigError(
            f"{name} takes one value, or several as search.Choice(a, b); got {given}."
        )
    return given if isinstance(given, Choice) else Choice(given)


def _check_named_apart(cells: Choice) -> None:
    """A search's table would count two cells of one name as one."""
    for one, other in itertools.combinations(cells.options, 2):
        if label(one) == label(other):
            raise ConfigError(f"Two of the cells are called {label(one)!r}. Rename one.")


def _range(name: str, given: Any, row: Hyperparameter) -> Dimension | Choice:
    if isinstance(given, Choice):
        for option in given.options:
            check_number(name, plain(name, option), **row.limits)
        return given
    if isinstance(given, Dimension):
        if row.scale == "integer" != given.scale:
            raise ConfigError(f'{name} is a whole number, so its scale must be "integer".')
        return given
    ends = given if isinstance(given, tuple | list) else (given, given)
    if len(ends) != 2:
        raise ConfigError(
            f"{name} takes a range (low, high), a search.Choice or one value; got {given!r}."
        )
    try:
        check_number("Its low end", plain(name, ends[0]))
        return Dimension(*row.on_scale(*ends))
    except ConfigError as error:
        raise ConfigError(f"In the range of {name}: {error}") from error


def _ends(dimension: Dimension | Choice) -> tuple[float, ...]:
    return dimension.options if isinstance(dimension, Choice) else (dimension.low, dimension.high)


def _check_order(catalogue: Catalogue, lows: Point, highs: Point) -> None:
    for low, high in ordered_pairs(catalogue):
        least, most = (
            lows.get(low, catalogue[low].default),
            highs.get(high, catalogue[high].default),
        )
        if least > most:
            raise ConfigError(f"{low} ({least:g}) must not exceed {high} ({most:g}). Give both.")
