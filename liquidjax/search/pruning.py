"""Rules that stop a trial early, judged against the trials of earlier generations.

Each gives a limit for every epoch. A trial whose best validation loss so far is above the limit
stops, and any other goes on from where it is. A limit depends on recorded curves alone, so a
resumed search draws the same one, and trials need not wait for each other.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

_FEWEST_TRIALS = 4
_REDUCTION = 3  # Each rung has this many times the epochs of the one before, and fewer trials.
_RUNGS = 2
_RIVALS = 11


class Curve(NamedTuple):
    """A trial's status, and its validation loss after each epoch that it trained."""

    status: str
    losses: Sequence[float | None]


def limits(
    curves: Sequence[Curve], epochs: int, median: bool, halving: bool, folds: int = 1
) -> tuple[float, ...]:
    """The lower of the chosen rules' limits. It is empty where none has trials enough."""
    finished = [curve.losses for curve in curves if curve.status == "ok"]
    chosen = [
        median and median_limits(finished, epochs),
        halving and halving_limits(curves, epochs, folds),
    ]
    return tuple(map(min, zip(*filter(None, chosen), strict=True)))


def median_limits(curves: Iterable[Sequence[float | None]], epochs: int) -> tuple[float, ...]:
    """The median of the `curves` of trials that finished.

    Nothing is pruned in the first quarter of the epochs, where slow learners trail and may yet win,
    or in the last epoch.
    """
    if len(best := _best_so_far(curves, epochs)) < _FEWEST_TRIALS:
        return ()
    found = np.median(best, axis=0)
    found[: epochs // 4] = found[-1] = np.inf
    return tuple(found.tolist())


def halving_limits(curves: Sequence[Curve], epochs: int, folds: int = 1) -> tuple[float, ...]:
    """Asynchronous successive halving (Li et al., 2020).

    To pass a rung, a trial must be among the best third of those that came as far, itself included.
    Only the latest count, because PSO improves as it goes, and most would beat its first trials.
    A trial has to pass in each of its `folds`, so each fold lets more than a third through.
    """
    found = np.full(epochs, np.inf)
    for rung in rungs(epochs):
        came = [c.losses for c in curves if c.status == "ok" or len(c.losses) >= rung]
        if len(best := _best_so_far(came[-_RIVALS:], epochs)) >= _FEWEST_TRIALS:
            passing = int((len(best) + 1) / _REDUCTION ** (1 / folds))
            found[rung - 1] = np.sort(best[:, rung - 1])[passing - 1]
    return tuple(found.tolist()) if np.isfinite(found).any() else ()


def allowances(curves: Sequence[Curve]) -> Float[np.ndarray, " trials"]:
    """What to take off each pruned trial's loss, to compare it with those that finished.

    One that kept pace with the quickest quarter of those comes out level with their median, and
    any other trails by as much as it did when it stopped. Where one was pruned though it was
    quicker still, it sets the pace. For a trial that was not pruned it is zero.
    """
    is_ok = np.array([curve.status == "ok" and len(curve.losses) > 0 for curve in curves])
    stops = np.array([len(curve.losses) * (curve.status == "pruned") for curve in curves])
    found = np.zeros(len(curves))
    if not is_ok.any():
        return found
    losses = [curve.losses for curve in curves]
    best = _best_so_far(losses, max(map(len, losses)))
    for epoch in np.unique(stops[stops > 0]):
        then, stopped = best[:, epoch - 1], stops == epoch
        pace = min(np.quantile(then[is_ok], 0.25, method="lower"), then[stopped].min())
        found[stopped] = pace - np.median(best[is_ok, -1])
    return np.where(np.isfinite(found), np.maximum(found, 0), 0)


def rungs(epochs: int) -> list[int]:
    """The epochs after which halving judges a trial: about a ninth of them, and a third."""
    places = {math.ceil(epochs / _REDUCTION**k) for k in range(1, _RUNGS + 1)}
    return sorted(places - {epochs})


def _best_so_far(
    curves: Iterable[Sequence[float | None]], epochs: int
) -> Float[np.ndarray, "trials epochs"]:
    padded = np.array([[*curve, *[None] * epochs][:epochs] for curve in curves], float)
    losses = np.nan_to_num(padded.reshape(-1, epochs), nan=np.inf, posinf=np.inf)
    return np.minimum.accumulate(losses, axis=1)
