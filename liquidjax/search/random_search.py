"""Random search: the control against which PSO is measured."""

from collections.abc import Mapping, Sequence

import numpy as np

from liquidjax.errors import check_number
from liquidjax.search.pso import Score
from liquidjax.search.space import Point, Space, decode, first_positions


class RandomSearch:
    """Has `PSO`'s interface and its first generation, then draws uniformly, ignoring scores."""

    def __init__(
        self,
        space: Space,
        particles: int,
        *,
        seed: int = 0,
        start: Mapping[str, float] | None = None,
    ) -> None:
        check_number("particles", particles, whole=True, at_least=1)
        self._space = dict(space)
        self._rng = np.random.default_rng(seed)
        self._position = first_positions(space, particles, self._rng, start)

    def ask(self) -> list[Point]:
        return decode(self._space, self._position)

    def tell(self, scores: Sequence[Score]) -> None:
        self._position = self._rng.random(self._position.shape)
