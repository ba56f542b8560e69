"""The searchers, by the names that a search's `method` gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from liquidjax.errors import PARTICLES, check_choice, check_number
from liquidjax.search.pso import PSO, RandomSearch, Score
from liquidjax.search.space import MixedSpace, Point

METHODS = ("pso", "random")


class Searcher(Protocol):
    """What proposes each generation's points. A resumed search tells it of the earlier ones."""

    def ask(self) -> list[Point]: ...

    def tell(self, scores: Sequence[Score], points: Sequence[Point] | None = None) -> None: ...


def searcher(
    method: str,
    space: MixedSpace,
    particles: int,
    seed: int,
    start: Mapping[str, Any],
    neighbourhood: str = "star",
) -> Searcher:
    check_choice("method", method, METHODS)
    check_number("particles", particles, **PARTICLES)
    if method == "random":
        return RandomSearch(space, particles, seed=seed, start=start)
    return PSO(space, particles, seed=seed, start=start, neighbourhood=neighbourhood)
