"""Finds daily bars that share their dates, but close at different times of the day.

Tokyo closes before New York opens, so it follows New York's move a date later, while New York does
not follow Tokyo's. A market that merely trends or reverts does so alike in both directions.
"""

import numpy as np
import pandas as pd

from liquidjax.market.returns import close_to_close
from liquidjax.market.times import DAY
from liquidjax.market.universe.members import Universe

_LEAST_LEAD, _LEAST_ERRORS, _FEWEST_DATES = 0.12, 4.5, 30
# On one exchange, a share can trail the others by a fifth of its correlation with them.
_LEAST_SHARE = 1 / 3


def sign_of_unlike_closes(universe: Universe) -> str | None:
    """Names the instrument that most plainly leads or trails the others by a bar, if any does."""
    if universe.interval < DAY or len(universe) < 2:
        return None
    places = [universe.time.searchsorted(bars.time) for bars in universe]
    moves = [pd.Series(close_to_close(bars)).rank(pct=True).to_numpy() - 0.5 for bars in universe]
    every = np.concatenate(places)
    totals, counts = np.bincount(every, np.concatenate(moves)), np.bincount(every)
    leads = {}
    for symbol, at, own in zip(universe.symbols, places, moves, strict=True):
        has_others = counts[at] > 1
        own, others = own[has_others], (totals[at] - own)[has_others] / (counts[at] - 1)[has_others]
        if len(own) < _FEWEST_DATES or not (scale := own.std() * others.std()):
            continue
        terms = (own[:-1] * others[1:] - own[1:] * others[:-1]) / scale
        together, error = np.mean(own * others) / scale, terms.std() / np.sqrt(len(terms))
        if abs(terms.mean()) > max(_LEAST_LEAD, _LEAST_SHARE * together, _LEAST_ERRORS * error):
            leads[symbol] = terms.mean()
    if not leads:
        return None
    symbol = max(leads, key=lambda name: abs(leads[name]))
    order, closes = ("before", "later") if leads[symbol] > 0 else ("after", "earlier")
    return f"{symbol} moves a bar {order} the others, as if its market closed {closes} in the day"
