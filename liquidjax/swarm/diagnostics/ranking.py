"""From a race's measurements to a ranking for what the user needs."""

import dataclasses
from collections.abc import Mapping, Sequence

from liquidjax.errors import ConfigError, check_number, unknown_name
from liquidjax.optim.monitoring.reports import Plain

NEEDS = ("time", "memory", "convergence", "robustness", "adaptive")
_USUAL_NEEDS = {"time": 1.0, "memory": 1.0, "convergence": 1.0, "robustness": 1.0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entrant(Plain):
    """One optimizer's showing, at its own best learning rate.

    Attributes:
        score: The mean of `scores`, weighted by the needs.
        scores: For each need, from 0 to 1: its figure as a share of the best entrant's.
        learning_rate: The rate with the lowest validation loss; None if all diverged.
        val_loss: That loss.
        step_seconds: The time of one training step, gradient included.
        relative_step_time: That, over Adam's.
        state_bytes: The size of its state for this network.
        steps_to_target: Steps until the validation loss reached the target; None if it never did.
        working_rates: The learning rates at which it reached the target.
        adapts: What it adjusts by itself as it trains.
        good_for: When to choose it.
    """

    name: str
    score: float = 0.0
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    learning_rate: float | None
    val_loss: float | None
    step_seconds: float
    relative_step_time: float
    state_bytes: int
    steps_to_target: float | None
    working_rates: tuple[float, ...]
    adapts: tuple[str, ...]
    good_for: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Race(Plain):
    """The five optimizers on one network.

    Attributes:
        ranking: Best first.
        needs: The weight that each need was given.
        hyperparameters: The network's; the learning rate among them was not used.
        weights: How many weights it has.
        steps: How long each entrant trained.
        learning_rates: Those that each was tried at.
        untrained_loss: The validation loss before any training.
        target_loss: Nine tenths of the way from there to the lowest loss of any entrant.
    """

    ranking: tuple[Entrant, ...]
    needs: dict[str, float]
    hyperparameters: dict[str, float]
    weights: int
    steps: int
    learning_rates: tuple[float, ...]
    untrained_loss: float
    target_loss: float

    def for_needs(self, needs: Mapping[str, float] | None) -> "Race":
        """The same measurements, ranked for other needs."""
        weights = parse_needs(needs)
        return dataclasses.replace(self, ranking=rank(self.ranking, weights), needs=weights)


def parse_needs(needs: Mapping[str, float] | None) -> dict[str, float]:
    """A weight for each of `NEEDS`: zero for one that is not named."""
    needs = _USUAL_NEEDS if needs is None else needs
    if not isinstance(needs, Mapping):
        raise ConfigError(f'needs maps names to weights, as in {{"memory": 1}}; got {needs!r}.')
    for name, weight in needs.items():
        if name not in NEEDS:
            raise unknown_name("need", name, NEEDS)
        check_number(f"The weight of {name}", weight, at_least=0)
    if not any(needs.values()):
        raise ConfigError(f"Give a weight above zero to at least one of: {', '.join(NEEDS)}.")
    return {name: float(needs.get(name, 0)) for name in NEEDS}


def rank(entrants: Sequence[Entrant], needs: Mapping[str, float]) -> tuple[Entrant, ...]:
    """Best first. Among equal scores, the lower validation loss wins."""
    merits = [_merits(entrant) for entrant in entrants]
    best = {need: max(merit[need] for merit in merits) or 1.0 for need in NEEDS}

    def scored(entrant: Entrant, merit: Mapping[str, float]) -> Entrant:
        scores = {need: merit[need] / best[need] for need in NEEDS}
        score = sum(needs[need] * scores[need] for need in NEEDS) / sum(needs.values())
        return dataclasses.replace(entrant, score=score, scores=scores)

    every = map(scored, entrants, merits)
    return tuple(sorted(every, key=lambda e: (-e.score, e.val_loss is None, e.val_loss)))


def _merits(entrant: Entrant) -> dict[str, float]:
    """For each need, a figure of which more is better."""
    steps = entrant.steps_to_target
    return {
        "time": 1 / entrant.step_seconds,
        "memory": 1 / entrant.state_bytes,
        "convergence": 0.0 if steps is None else 1 / max(steps, 1),
        "robustness": len(entrant.working_rates),
        "adaptive": len(entrant.adapts),
    }
