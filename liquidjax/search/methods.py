"""A search's `method`: the searcher that it names, and what that is told of the trials."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from liquidjax.errors import PARTICLES, RunError, check_choice, check_number
from liquidjax.search.cube import Effective
from liquidjax.search.foreign import Foreign
from liquidjax.search.guided import GuidedPSO
from liquidjax.search.pruning import Curve, allowances
from liquidjax.search.pso import NEIGHBOURHOODS, PSO, RandomSearch
from liquidjax.search.space import Choice, MixedSpace, Point

METHODS = ("guided", "pso", "random")
_RECENT = 128  # The trials whose curves set a pruned one's allowance.


class Searcher(Protocol):
    """What a search's `method` may be, beside a name or an Optuna sampler.

    Give each call a new one. On resuming it is asked, and told of the stored trials, a generation
    at a time. So one that is seeded goes on as if it had never stopped.
    """

    def ask(self) -> list[Point]:
        """Returns a point for each particle: a dictionary with a value for each name searched."""

    def tell(self, scores: Sequence[float | None], points: Sequence[Point]) -> None:
        """Takes a generation's results.

        Args:
            scores: Lower is better, and None marks a failure. A pruned trial has its best so far.
            points: Those that were scored.
        """


class Outcome(NamedTuple):
    """What came of one trial. Its `score` is its objective and its loss, or None if it failed."""

    point: Point
    score: tuple[float, float] | None
    curve: Curve


def fair_scores(outcomes: Sequence[Outcome]) -> list[tuple[float, float] | None]:
    """The scores, with an allowance for the epochs that each pruned trial did not get.

    Otherwise the epoch at which a trial stopped would swamp what its hyperparameters did.
    """
    allowed = allowances([each.curve for each in outcomes]).tolist()
    return [
        score and (score[0] - allowance, score[1])
        for (_, score, _), allowance in zip(outcomes, allowed, strict=True)
    ]


class Method:
    """A searcher, kept up to date with a search's trials.

    Attributes:
        name: As a search's folder stores it. An object goes by its class.
    """

    def __init__(
        self,
        given: str | Searcher | None,
        space: MixedSpace,
        particles: int,
        *,
        seed: int,
        start: Mapping[str, Any],
        neighbourhood: str,
        effective: Effective,
    ) -> None:
        check_number("particles", particles, **PARTICLES)
        check_choice("neighbourhood", neighbourhood, NEIGHBOURHOODS)
        self._given, self._space, self._particles = given, space, particles
        self._keywords: dict[str, Any] = {"seed": seed, "start": start}
        self._neighbourhood, self._effective = neighbourhood, effective
        self._told: list[Outcome] = []
        self._searcher: Any = None
        if given is None or isinstance(given, str):
            self.name = METHODS[0] if given is None else given
            check_choice("method", self.name, METHODS)
        else:
            self.name = f"{type(given).__name__}()"
            self._searcher = Foreign(given, space, particles, effective)

    def default_to(self, name: str) -> None:
        """Takes the method of a stored search, unless one was given."""
        if self._given is None and name != self.name:
            self.name, self._searcher, self._told = name, None, []

    def ask(
        self, outcomes: Sequence[Outcome], from_first: Callable[[Callable[[], Any]], Any]
    ) -> list[Point]:
        """The generation after these `outcomes`. Hosts may round apart, so only the first asks."""

        def as_json() -> list[Point]:
            self.tell(outcomes)
            points = self._searcher.ask()
            return [p | {n: c.options.index(p[n]) for n, c in choices.items()} for p in points]

        choices = {name: each for name, each in self._space.items() if isinstance(each, Choice)}
        return [p | {n: c.options[p[n]] for n, c in choices.items()} for p in from_first(as_json)]

    def tell(self, outcomes: Sequence[Outcome]) -> None:
        """Of all the search's `outcomes`, tells the searcher those that it has not heard of."""
        heard = [each[:2] for each in self._told]
        if self._searcher is None or heard != [each[:2] for each in outcomes[: len(heard)]]:
            self._searcher, self._told = self._new_searcher(), []
        while len(self._told) < len(outcomes):
            latest = outcomes[len(self._told) :][: self._particles]
            scores: list[Any] = [each.score for each in latest]
            if isinstance(self._searcher, Foreign):
                scores = [score and score[0] for score in scores]
            elif isinstance(self._searcher, GuidedPSO):
                scores = fair_scores([*self._told[-_RECENT:], *latest])[-len(latest) :]
            self._searcher.tell(scores, [each.point for each in latest])
            self._told += latest

    def _new_searcher(self) -> GuidedPSO | PSO | RandomSearch:
        if self.name not in METHODS:
            raise RunError(
                f"This search's method is {self.name}. To go on with it, give a new one as method=."
            )
        given, keywords = (self._space, self._particles), self._keywords
        if self.name == "random":
            return RandomSearch(*given, **keywords)
        keywords = keywords | {"neighbourhood": self._neighbourhood}
        if self.name == "pso":
            return PSO(*given, **keywords)
        return GuidedPSO(*given, **keywords, effective=self._effective)
