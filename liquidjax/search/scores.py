"""From the scores of trials to values that a Gaussian process can learn."""

from collections.abc import Sequence

import numpy as np

from liquidjax.search.gaussian_process import Values
from liquidjax.search.pso import FAILED

_CEILING = 6.0  # A score counts as at most this many times the best one's lead above the median.
_FLOOR = 4.0  # In interquartile ranges below the median.


def tamed(scores: Sequence[tuple[float, ...]]) -> Values | None:
    """Values in the order of the `scores`, with mean 0 and variance 1, or None if all are equal.

    The extremes are drawn in, so that a few wild ones do not hide the differences among the good.
    A failure counts as the worst.
    """
    if len(set(scores)) < 2:
        return None
    finished = sorted(set(scores) - {FAILED})
    if len(finished) < 2:
        values = np.array([score == FAILED for score in scores], float)
    else:
        ranks = {score: rank for rank, score in enumerate(finished)} | {FAILED: -1}
        values = _spaced(finished)[[ranks[score] for score in scores]]
    return (values - values.mean()) / values.std()


def _spaced(scores: Sequence[tuple[float, ...]]) -> Values:
    """For distinct scores in order. Where a later entry breaks a tie, it makes an average step."""
    entries = zip(*scores, strict=False)
    y = np.array(next((entry for entry in entries if len(set(entry)) > 1), [0] * len(scores)))
    if y.min() > 0:  # As losses are, which differ by factors.
        y = np.log(y)
    low, middle, high = np.quantile(y, [0.25, 0.5, 0.75])
    if high > low:  # A score that is too good to be true would hide the others' differences too.
        floor = middle - _FLOOR * (high - low)
        y = np.where(y < floor, floor - (high - low) * np.tanh((floor - y) / (high - low)), y)
    gaps = y - y.min()
    if gaps.any():
        gaps = gaps / (np.median(gaps) or gaps[gaps > 0].min())
        excess = np.maximum(gaps - 1, 0)
        gaps = np.minimum(gaps, 1) + _CEILING * (1 - 1 / (1 + excess / _CEILING))
    ties = np.cumsum(np.diff(gaps, prepend=-1) == 0)
    return gaps + ties * (gaps.max() or 1) / len(gaps)
