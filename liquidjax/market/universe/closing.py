"""Finds daily bars that share their dates, but close at different times of the day.

Paris closes while New York still trades, so it follows the rest of New York's day a date later,
while New York does not follow Paris. A market that merely trends or reverts does so alike in both
directions.
"""

import numpy as np
import pandas as pd
from jaxtyping import Float64

from liquidjax.market.returns import close_to_close
from liquidjax.market.times import DAY
from liquidjax.market.universe.members import Universe

_LEAST_LEAD, _LEAST_ERRORS = 0.1, 4.0
_FEWEST_DATES, _DATES_IN_A_BLOCK = 100, 20

Moves = Float64[np.ndarray, "dates members"]


def sign_of_unlike_closes(universe: Universe) -> str | None:
    """Names an instrument on each side, if some plainly lead the others by a bar.

    Half of the dates sort the instruments into the two sides, and the other half test them.
    """
    if universe.interval < DAY or len(universe) < 2:
        return None
    moves = np.zeros((len(universe.time), len(universe)))
    for own, bars in zip(moves.T, universe, strict=True):
        ranks = pd.Series(close_to_close(bars)).rank().to_numpy()
        own[universe.time.searchsorted(bars.time)] = (ranks - ranks.mean()) / len(ranks)
    moves = moves[np.count_nonzero(moves, axis=1) > 1]  # Bars that start apart are honest.
    if len(moves) < _FEWEST_DATES:
        return None
    each = _leads(moves, moves.sum(axis=1, keepdims=True))
    is_even = np.arange(len(each)) // _DATES_IN_A_BLOCK % 2 == 0
    follows, terms = np.zeros((2, len(each)))
    for sorts in (is_even, ~is_even):
        scores = each[sorts].sum(axis=0)
        late, early = (_side(moves, np.maximum(side, 0) ** 2) for side in (scores, -scores))
        follows[~sorts] = (late[:-1] * early[1:])[~sorts]
        terms[~sorts] = _leads(late, early)[~sorts]
    error = terms.std() / np.sqrt(len(terms))
    if follows.mean() < _LEAST_LEAD or terms.mean() < max(_LEAST_LEAD, _LEAST_ERRORS * error):
        return None
    first, last = (universe.symbols[place] for place in each.sum(axis=0).argsort()[[0, -1]])
    return f"some, such as {first}, follow others, such as {last}, as if they closed earlier"


def _leads(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """At each date, how far they follow us a date later, less how far we follow them."""
    return ours[:-1] * theirs[1:] - ours[1:] * theirs[:-1]


def _side(moves: Moves, weights: Float64[np.ndarray, " members"]) -> Float64[np.ndarray, " dates"]:
    total = moves @ weights
    return total / (np.sqrt(np.mean(total**2)) if total.any() else 1)
