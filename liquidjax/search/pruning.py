"""The median rule: drop a member that trails what earlier trials had reached by the same epoch."""

from collections.abc import Iterable, Sequence

import numpy as np

_FEWEST_TRIALS = 4


def median_bar(curves: Iterable[Sequence[float | None]], epochs: int) -> tuple[float, ...]:
    """For each epoch, the best validation loss so far above which a member is pruned.

    `curves` are the validation losses of earlier trials that finished. Nothing is pruned in the
    first quarter of the epochs, where slow learners trail and may yet win, or in the last epoch.
    """
    padded = [[*curve, *[None] * epochs][:epochs] for curve in curves]
    if len(padded) < _FEWEST_TRIALS:
        return ()
    losses = np.nan_to_num(np.array(padded, float), nan=np.inf, posinf=np.inf)
    bar = np.median(np.minimum.accumulate(losses, axis=1), axis=0)
    bar[: epochs // 4] = bar[-1] = np.inf
    return tuple(bar.tolist())
