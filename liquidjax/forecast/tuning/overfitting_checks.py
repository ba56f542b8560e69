"""The overfitting checks, from a run's own record of its trials."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from liquidjax.market.returns import Series
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.scorecard import NOT_TRADED
from liquidjax.store.records import Json, TrialRecord

_BLOCKS = 16
_POWERS = ("bars", "sum", "sum_of_squares", "sum_of_cubes", "sum_of_fourths")


class Check(NamedTuple):
    """A figure, or why there is none."""

    value: float | None
    reason: str | None = None


def blocks(values: Series) -> Json:
    """Sums of powers by consecutive block: enough for a Sharpe ratio on any set of blocks."""
    parts = np.array_split(values, _BLOCKS)
    sums = {name: [float(np.sum(p**k)) for p in parts] for k, name in enumerate(_POWERS) if k}
    return {"bars": [len(part) for part in parts], **sums}


def deflated_sharpe(trials: Sequence[TrialRecord], best: TrialRecord) -> Check:
    """The chance that the winner's validation Sharpe ratio is above the best that luck gives."""
    if best["trades"] is None:
        return Check(None, NOT_TRADED)
    if best["sharpe"] is None:
        return Check(None, "the winner made no trades on validation")
    if _POWERS[-1] not in (own := best["blocks"] or {}):
        return Check(None, "the winner was recorded without its skew and kurtosis")
    ratios = [_ratio(t["blocks"]) for t in trials if t["blocks"] and t["sharpe"] is not None]
    count, *sums = (sum(own[name]) for name in _POWERS)
    # Each ratio is the best of its trial's thresholds, so they agree more than all the variants do.
    # Those differ by at least a worthless ratio's own error.
    variance = max(float(np.var(ratios, ddof=1)) if len(ratios) > 1 else 0.0, 1 / (count - 1))
    luck = statistics.luckiest_sharpe(variance, sum(trial["variants"] for trial in trials))

    m1, m2, m3, m4 = (total / count for total in sums)
    spread = np.sqrt(m2 - m1**2)
    skewness = (m3 - 3 * m1 * m2 + 2 * m1**3) / spread**3
    kurtosis = (m4 - 4 * m1 * m3 + 6 * m1**2 * m2 - 3 * m1**4) / spread**4
    ratio = _ratio(own)
    return Check(statistics.probabilistic_sharpe(ratio, count, skewness, kurtosis, luck))


def overfitting_probability(trials: Sequence[TrialRecord]) -> Check:
    """By the Sharpe ratio; for a target whose blocks hold losses, by their mean."""
    scored = [trial["blocks"] for trial in trials if trial["blocks"] is not None]
    if len(scored) < 2:
        return Check(None, "it takes at least two trials")
    counts, sums, squares = (np.array([own[name] for own in scored]).T for name in _POWERS[:3])
    if not counts.all():
        return Check(None, f"it takes at least {_BLOCKS} validation bars with a known target")
    if all(trial["trades"] is None for trial in trials):
        return Check(statistics.overfitting_probability(counts, -sums))
    if not squares.any():
        return Check(None, "no trial traded on validation")
    return Check(statistics.overfitting_probability(counts, sums, squares))


def _ratio(sums: Json) -> float:
    count, total, squares = (sum(sums[name]) for name in _POWERS[:3])
    return float(total / count / np.sqrt((squares - total**2 / count) / (count - 1)))
