"""How much of the best trial's result is luck, given how many were tried."""

import itertools

import numpy as np
from jaxtyping import Float64
from scipy import special

ByBlock = Float64[np.ndarray, "blocks trials"]


def luckiest_sharpe(variance: float, tries: int) -> float:
    """The best Sharpe ratio expected of `tries` worthless ones (Bailey and López de Prado 2014)."""
    if tries < 2:
        return 0.0
    usual, extreme = special.ndtri(1 - 1 / (tries * np.array([1, np.e])))
    return float(np.sqrt(variance) * ((1 - np.euler_gamma) * usual + np.euler_gamma * extreme))


def overfitting_probability(
    counts: ByBlock, sums: ByBlock, squares: ByBlock | None = None
) -> float:
    """How often the best trial on half of the blocks is in the worse half of trials on the rest.

    Trials are ranked by their Sharpe ratio or, without sums of `squares`, by their mean.
    """
    blocks, trials = sums.shape
    chosen = np.array(list(itertools.combinations(range(blocks), blocks // 2)))
    halves = np.zeros((len(chosen), blocks))
    np.put_along_axis(halves, chosen, 1, axis=1)

    def merit(half: Float64[np.ndarray, "halves blocks"]) -> Float64[np.ndarray, "halves trials"]:
        count = half @ counts
        mean = half @ sums / count
        if squares is None:
            return mean
        spread = np.sqrt(np.maximum(half @ squares / count - mean**2, 0))
        return np.divide(mean, spread, out=np.zeros_like(mean), where=spread > 0)

    later = merit(1 - halves)
    picked = np.take_along_axis(later, merit(halves).argmax(axis=1, keepdims=True), axis=1)
    rank = (later < picked).sum(axis=1) + ((later == picked).sum(axis=1) + 1) / 2
    return float(np.mean(rank / (trials + 1) <= 0.5))
