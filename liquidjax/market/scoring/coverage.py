"""Whether returns fell below a quantile as often as its level says, and independently."""

from typing import Any

import numpy as np
from scipy import special

from liquidjax.market.returns import Series
from liquidjax.market.scoring.backtest import Flags
from liquidjax.market.universe.layout import Layout

FEWEST_EXPECTED = 5  # With fewer returns expected in a tail, the tests' χ² does not hold.
TESTS = ("kupiec_p_value", "independence_p_value", "christoffersen_p_value")


def apart(layout: Layout, is_judged: Flags, horizon: int) -> Flags:
    """Of the judged rows, those of times so far apart that their outcomes do not overlap."""
    moments, reach = layout.moment[is_judged], layout.reach(horizon) if horizon > 1 else 1
    is_kept, free = np.zeros(len(layout.times), bool), 0
    for moment in np.unique(moments).tolist():
        if moment >= free:
            is_kept[moment], free = True, moment + reach
    return is_kept[moments]


def of_level(is_below: Flags, level: float, layout: Layout, is_apart: Flags) -> dict[str, Any]:
    """The share of returns below, and the `TESTS` of the rows `apart`, or None for too few.

    Instruments breach together, so each statistic is divided by how much that widens its variance
    (Rao and Scott 1981). For one instrument that is 1.
    """
    found = {"level": level, "below": float(is_below.mean())} | dict.fromkeys(TESTS)
    is_below, layout = is_below[is_apart], layout[is_apart]
    centred = is_below - is_below.mean()
    widening = _design_effect(centred, layout)
    if len(is_below) / widening * min(level, 1 - level) < FEWEST_EXPECTED:
        return found
    follows = ~layout.is_first
    before = np.roll(is_below, 1)[follows]
    unconditional = kupiec(is_below, level) / widening
    independence = christoffersen(before, is_below[follows])
    independence /= _design_effect(layout.previous(centred) * centred, layout)
    tails = special.chdtrc([1, 1, 2], [unconditional, independence, unconditional + independence])
    return found | dict(zip(TESTS, tails.tolist(), strict=True))


def kupiec(is_below: Flags, level: float) -> float:
    """The likelihood ratio of the share that was below, against `level` (Kupiec 1995)."""
    return max(0.0, 2 * (_log_likelihood(is_below) - _log_likelihood(is_below, level)))


def christoffersen(before: Flags, after: Flags) -> float:
    """That of a chance that depends on the outcome before, against one that does not (1998)."""
    apart = _log_likelihood(after[before]) + _log_likelihood(after[~before])
    return max(0.0, 2 * (apart - _log_likelihood(after)))


def _log_likelihood(events: Flags, chance: float | None = None) -> float:
    """By default, at the chance that fits them best."""
    count, hits = len(events), np.count_nonzero(events)
    chance = hits / max(1, count) if chance is None else chance
    return float(special.xlogy(hits, chance) + special.xlogy(count - hits, 1 - chance))


def _design_effect(terms: Series, layout: Layout) -> float:
    if not terms.any():  # Nothing shows that the instruments differ.
        return float(layout.counts.mean())
    return max(1.0, float(np.sum(layout.total(terms) ** 2) / (terms @ terms)))
