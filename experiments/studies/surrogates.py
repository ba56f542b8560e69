"""Copies of real bars in which there is, by construction, nothing to find."""

import dataclasses

import numpy as np

from liquidjax.market import Bars


def without_signal(bars: Bars, kind: str, seed: int) -> Bars:
    """Turns each bar upside down or not at the toss of a coin, so no direction can be foreseen.

    Times, volumes and the size of each move stay, and so volatility still clusters. For the `kind`
    "volatility", the moves are shuffled in time as well.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(bars)) if kind == "volatility" else np.arange(len(bars))
    prices = np.log([bars.high, bars.low, bars.close]) - np.log(bars.open)
    gaps = np.r_[0, np.log(bars.open[1:] / bars.close[:-1])] * ~bars.is_roll
    gap, high, low, close = np.vstack([gaps, prices])[:, order] * rng.choice([-1, 1], len(bars))
    opens = bars.open[0] * np.exp(np.cumsum(gap + close) - close)
    return dataclasses.replace(
        bars,
        open=opens,
        high=opens * np.exp(np.maximum(high, low)),
        low=opens * np.exp(np.minimum(high, low)),
        close=opens * np.exp(close),
        source=None,
    )
