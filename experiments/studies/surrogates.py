"""Bars in which there is, by construction, nothing to find."""

import dataclasses

import numpy as np
from scipy.special import expit

from liquidjax.market import Bars


def without_signal(bars: Bars, kind: str, seed: int) -> Bars:
    """Turns each bar's gap and body upside down or not by chance, so no trade can expect a gain.

    Times, volumes and the size of each move stay, and so volatility still clusters. For the `kind`
    "volatility", the moves are shuffled in time as well.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(bars)) if kind == "volatility" else np.arange(len(bars))
    candles = np.log([bars.high, bars.low, bars.close]) - np.log(bars.open)
    gaps = np.r_[0, np.log(bars.open[1:] / bars.close[:-1])] * ~bars.is_roll
    return _fair_game(bars, gaps[order], candles[:, order], rng)


def volatile_fair_game(bars: Bars, seed: int) -> Bars:
    """At the times of `bars`, calm spells of 1% a bar and wild ones of 15%.

    Its log price falls in the wild spells, as is easy to foresee, though no position gains by it.
    """
    rng = np.random.default_rng(seed)
    is_wild = np.cumsum(rng.random(len(bars)) < 0.005) % 2 == 1
    body, upper, lower = np.where(is_wild, 0.15, 0.01) * np.abs(rng.normal(size=(3, len(bars))))
    candles = np.array([body + upper / 2, -lower / 2, body])
    return _fair_game(bars, np.zeros(len(bars)), candles, rng)


def _fair_game(bars: Bars, gaps: np.ndarray, candles: np.ndarray, rng: np.random.Generator) -> Bars:
    """`candles` has the log moves from each open to its high, its low and its close."""

    def signs(moves: np.ndarray) -> np.ndarray:
        """A rise gains more than a fall of the same log size loses, so it must be less likely."""
        return np.where(rng.random(len(moves)) < expit(-moves), 1, -1)

    gaps, (high, low, close) = gaps * signs(gaps), candles * signs(candles[-1])
    opens = bars.open[0] * np.exp(np.cumsum(gaps + close) - close)
    return dataclasses.replace(
        bars,
        open=opens,
        high=opens * np.exp(np.maximum(high, low)),
        low=opens * np.exp(np.minimum(high, low)),
        close=opens * np.exp(close),
        source=None,
    )
