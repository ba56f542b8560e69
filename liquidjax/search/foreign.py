"""Searchers that are not ours: a user's object with `ask` and `tell`, or an Optuna sampler."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

from liquidjax.errors import ConfigError, RunError, check_number, warn
from liquidjax.search.cube import Effective
from liquidjax.search.space import Choice, Dimension, MixedSpace, Point


class Foreign:
    """A user's searcher, whose points are checked, and which is always asked before it is told.

    So on resuming it lives through the stored generations again, and a seeded one goes on as if
    it had never stopped.
    """

    def __init__(
        self, searcher: Any, space: MixedSpace, particles: int, effective: Effective = dict
    ) -> None:
        if _is_optunas(searcher, "Study"):
            raise ConfigError("method takes an Optuna sampler, not a study. Give study.sampler.")
        if _is_optunas(searcher, "BaseSampler"):
            searcher = _Optuna(searcher, space, particles)
        has_both = all(callable(getattr(searcher, name, None)) for name in ("ask", "tell"))
        if isinstance(searcher, type) or not has_both:
            raise ConfigError(
                "method is a name, an Optuna sampler, or an object with ask() and"
                f" tell(scores, points); got {searcher!r}."
            )
        self._takes_points = _takes_points(searcher)
        self._searcher, self._space, self._particles = searcher, space, particles
        self._effective = effective
        self._asked: list[Point] = []

    def ask(self) -> list[Point]:
        self._asked = self._asked or self._checked(self._searcher.ask())
        return self._asked

    def tell(self, scores: Sequence[float | None], points: Sequence[Point]) -> None:
        """The searcher gets its own points back, unless they are not those that were tried."""
        asked, self._asked = self.ask(), []
        tried = [
            own if self._effective(own) == self._effective(point) else own | point
            for own, point in zip(asked, points, strict=True)
        ]
        if self._takes_points:
            self._searcher.tell(scores, **{self._takes_points: tried})
        elif tried == asked:
            self._searcher.tell(scores)
        else:
            raise RunError(
                "The trials are not at the points that the method asked for, and its tell cannot be"
                " told so. Seed it as before, or let it take tell(scores, points)."
            )

    def _checked(self, points: Any) -> list[Point]:
        if not isinstance(points, Sequence) or not all(isinstance(p, Mapping) for p in points):
            raise ConfigError(
                f"The method's ask() must give a list of dictionaries; got {points!r}."
            )
        if len(points) != self._particles:
            raise ConfigError(
                f"The method's ask() gave {len(points)} points, but particles is {self._particles}."
            )
        if others := sorted({str(name) for point in points for name in point} - self._space.keys()):
            warn(f"The method asks for {', '.join(others)}, which the search's space leaves out.")
        return [{n: _value(n, each, point) for n, each in self._space.items()} for point in points]


def _value(name: str, dimension: Dimension | Choice, point: Mapping[str, Any]) -> Any:
    if name not in point:
        if dimension.is_fixed:
            return dimension.decode(0)
        raise ConfigError(f"The method's ask() gave a point without {name}: {point}.")
    value = point[name]
    if isinstance(dimension, Choice):
        is_inside = value in dimension.options
    else:
        check_number(f"The method's {name}", value, whole=dimension.scale == "integer")
        is_inside = math.isclose(value, dimension.clip(value))  # It may be rounded past an end.
    if not is_inside:
        raise ConfigError(f"The method asks for {name}={value!r}, which is outside {dimension}.")
    return value if isinstance(dimension, Choice) else dimension.clip(value)


def _takes_points(searcher: Any) -> str | None:
    """The name under which its `tell` takes the points, if it does. It refuses other signatures."""
    ask, tell = inspect.signature(searcher.ask), inspect.signature(searcher.tell)
    later = list(tell.parameters.values())[1:]
    required = [p.name for p in later if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    name = "points" if "points" in tell.parameters else next(iter(required), None)
    try:
        ask.bind()
        tell.bind([], **{name: []} if name else {})
        if name == "scores":
            raise TypeError("the scores come first")
    except TypeError as error:
        raise ConfigError(
            f"The method must have ask() and tell(scores, points), and has ask{ask} and tell{tell}."
        ) from error
    return name


def _is_optunas(given: Any, name: str) -> bool:
    """By name, so that Optuna is imported only by those who use it."""
    kinds = type(given).__mro__
    return any(kind.__name__ == name and kind.__module__.startswith("optuna.") for kind in kinds)


class _Optuna:
    """An Optuna sampler, in a study of its own. It is asked for a whole generation at once."""

    def __init__(self, sampler: Any, space: MixedSpace, particles: int) -> None:
        import optuna

        self._study, self._particles = optuna.create_study(sampler=sampler), particles
        self._study.stop = lambda: None  # type: ignore[method-assign]  # A used-up grid calls it.
        self._space = {name: each for name, each in space.items() if not each.is_fixed}
        self._distributions = {name: _distribution(each) for name, each in self._space.items()}

    def ask(self) -> list[Point]:
        self._running = [self._study.ask(self._distributions) for _ in range(self._particles)]
        return [self._point(trial.params) for trial in self._running]

    def tell(self, scores: Sequence[float | None], points: Sequence[Point]) -> None:
        from optuna.trial import TrialState

        for trial, score, point in zip(self._running, scores, points, strict=True):
            if (params := self._params(point)) != trial.params:  # Another sampler drew it.
                self._study.tell(trial, state=TrialState.FAIL)
                self._study.enqueue_trial(params)
                trial = self._study.ask(self._distributions)
            self._study.tell(trial, score, TrialState.FAIL if score is None else None)

    def _point(self, params: Point) -> Point:
        return {
            name: each.options[_labels(each).index(params[name])]
            if isinstance(each, Choice)
            else params[name]
            for name, each in self._space.items()
        }

    def _params(self, point: Point) -> Point:
        return {
            name: _labels(each)[int(each.encode(point[name]) * len(each.options))]
            if isinstance(each, Choice)
            else each.clip(point[name])
            for name, each in self._space.items()
        }


def _labels(choice: Choice) -> list[Any]:
    """Optuna stores only plain options, so any other goes by its place."""
    return [
        option if isinstance(option, str | int | float | None) else f"option {place}"
        for place, option in enumerate(choice.options)
    ]


def _distribution(dimension: Dimension | Choice) -> Any:
    from optuna import distributions

    if isinstance(dimension, Choice):
        return distributions.CategoricalDistribution(_labels(dimension))
    if dimension.scale == "integer":
        return distributions.IntDistribution(int(dimension.low), int(dimension.high))
    return distributions.FloatDistribution(dimension.low, dimension.high, dimension.scale == "log")
