"""The one search loop, which touches no files."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from liquidjax.errors import PARTICLES, check_choice, check_number
from liquidjax.search.pso import PSO, RandomSearch, Score
from liquidjax.search.space import MixedSpace, Point

METHODS = ("pso", "random")

Record = dict[str, Any]  # One trial's. Only one whose "status" is "ok" can lead.


class Searcher(Protocol):
    """Its draws must not depend on whether it was asked, since a resumed search only tells."""

    def ask(self) -> list[Point]: ...

    def tell(self, scores: Sequence[Score]) -> None: ...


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


def run(
    searcher: Searcher,
    earlier: Sequence[Record],
    *,
    particles: int,
    generations: int,
    keep: int,
    evaluate: Callable[[list[Point], list[Record]], list[Record]],
    score: Callable[[Record], Score],
    commit: Callable[[list[Record], list[int]], None],
) -> list[Record]:
    """Replays the `earlier` generations to the searcher, runs the rest, and returns every trial.

    Args:
        keep: How many of the best trials lead.
        evaluate: From a generation's points, and the trials before it, to a trial for each point.
        score: What the searcher is told of a trial, even of one that was pruned.
        commit: Takes all the trials after each new generation, and which of them lead.
    """
    trials, best = list(earlier), leaders(earlier, keep, score)
    for first in range(0, generations * particles, particles):
        if first == len(trials):
            trials += evaluate(searcher.ask(), trials)
            rivals = [*best, *range(first, len(trials))]
            best = [rivals[i] for i in leaders([trials[n] for n in rivals], keep, score)]
            commit(trials, best)
        searcher.tell([score(trial) for trial in trials[first : first + particles]])
    return trials


def leaders(trials: Sequence[Record], keep: int, score: Callable[[Record], Any]) -> list[int]:
    """The places of the best finished trials, best first. Among equals, the earliest leads."""
    finished = (i for i, trial in enumerate(trials) if trial["status"] == "ok")
    return sorted(finished, key=lambda i: score(trials[i]))[:keep]
