"""What a search's records show of its hyperparameters."""

from collections.abc import Sequence
from typing import Any

from liquidjax import hyperparameters
from liquidjax.search import Choice, Dimension
from liquidjax.search.effects import Effects, effects
from liquidjax.search.methods import Outcome, fair_scores
from liquidjax.search.pruning import Curve
from liquidjax.store.records import TrialRecord


def of(trials: Sequence[TrialRecord], space: dict[str, Choice | Dimension]) -> Effects:
    outcomes = list(map(_outcome, trials))
    return effects(space, [each.point for each in outcomes], fair_scores(outcomes))


def tried_space(trials: Sequence[TrialRecord]) -> dict[str, Choice | Dimension]:
    """The range or the options of each hyperparameter that the search varied."""
    unsearched = {"seed"}
    if all(trial["objective"] in (None, trial["val_loss"]) for trial in trials):
        unsearched |= set(hyperparameters.of("trading"))  # Each trial took the best of a sweep.
    tried: dict[str, list[Any]] = {}
    for trial in trials:
        for name, value in trial["hyperparameters"].items():
            tried.setdefault(name, []).append(value)

    def is_varied(name: str) -> bool:
        """Not only because the cells' defaults differ."""
        having = (t["hyperparameters"] for t in trials if name in t["hyperparameters"])
        pairs = {(own.get("cell") if name != "cell" else None, own[name]) for own in having}
        return len(pairs) > len({cell for cell, _ in pairs})

    varied = (name for name in tried if name not in unsearched and is_varied(name))
    return {name: _dimension(name, tried[name]) for name in varied}


def ranking(found: Effects) -> list[tuple[str, str, float]]:
    """Each name, the size of its effect, and that as a share of the largest."""
    largest = max((effect.size for effect in found.by_name.values()), default=0) or 1
    return [(name, f"{e.size:.2g}", e.size / largest) for name, e in found.by_name.items()]


def _dimension(name: str, values: list[Any]) -> Choice | Dimension:
    if any(isinstance(value, str | bool | None) for value in values):
        return Choice(*sorted(set(values), key=str))
    low, high, row = min(values), max(values), hyperparameters.HYPERPARAMETERS.get(name)
    if high > 10 * low > 0 and (row is None or row.scale == "log"):
        return Dimension(low, high, "log")
    return Dimension(low, high, "integer" if all(isinstance(v, int) for v in values) else "linear")


def _outcome(trial: TrialRecord) -> Outcome:
    """Its curve is that of the figure which the objective is, or is minus."""
    objective, curve = trial["objective"], []
    figures: Any = trial
    for name, sign in (("val_loss", 1), ("val_metric", 1), ("val_metric", -1)):
        if objective is not None and sign * objective == figures.get(name):
            curve = [value and sign * value for value in figures["curves"][name]]
    score = None if objective is None else (objective, trial["val_loss"] or 0)
    return Outcome(trial["hyperparameters"], score, Curve(trial["status"], curve))
