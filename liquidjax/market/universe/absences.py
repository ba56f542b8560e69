"""When a member has left its universe, for good or for a time."""

import numpy as np
from jaxtyping import Bool

from liquidjax.market.bars import Bars, longest_pause
from liquidjax.market.returns import Series, lead, rolling
from liquidjax.market.universe.members import Universe


def leaves(universe: Universe, bars: Bars) -> Bool[np.ndarray, " bars"]:
    """Whether each of a member's bars is its last, or others trade after its pause has run out."""
    over = universe.time.searchsorted(bars.time[:-1] + longest_pause(bars), "right")
    return np.r_[universe.time[over.clip(max=len(universe.time) - 1)] < bars.time[1:], True]


def unless_left(universe: Universe, bars: Bars, outcomes: Series, horizon: int) -> Series:
    """A member's outcomes over `horizon` bars, but NaN for any that spans an absence."""
    if not (is_away := leaves(universe, bars)[:-1]).any():
        return outcomes
    return np.where(lead(rolling(np.r_[is_away, 0.0], horizon), horizon - 1), np.nan, outcomes)
