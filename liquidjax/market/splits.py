"""Purged splits in time: training, validation, and the sealed holdout."""

import bisect
import itertools
from typing import NamedTuple

from liquidjax.errors import DataError
from liquidjax.market.features import WARM_UP

_VALIDATION_SHARE = 0.2  # Of the bars before the holdout, for each fold...
_MOST_VALIDATED = 0.6  # ...unless the folds together would take more than this.
_FEWEST_VALIDATION_ROWS = 32


class Split(NamedTuple):
    """The bars at which each part of one fold makes its decisions."""

    train: slice
    validation: slice


class Splits(NamedTuple):
    """Expanding folds, each validated on the bars after its training, and then the holdout."""

    folds: tuple[Split, ...]
    holdout: slice


def purged_splits(
    bars: int, holdout: float, horizon: int, sequence_length: int, folds: int = 1
) -> Splits:
    """Splits `bars` bars so that each part's outcomes are known before the next part begins."""

    def is_enough(count: int) -> bool:
        splits = _split(count, holdout, horizon, folds)
        return (
            _size(splits.folds[0].train) >= fewest_training_rows(sequence_length)
            and min(_size(fold.validation) for fold in splits.folds)
            >= max(sequence_length, _FEWEST_VALIDATION_ROWS)
            and _size(splits.holdout) > 0
        )

    if not is_enough(bars):
        needed = bisect.bisect_left(range(2**40), True, lo=bars, key=is_enough)
        raise DataError(
            f"Too few bars: {bars} were read, and these settings need at least {needed}"
            f" ({WARM_UP} only warm the features up). Give more bars, or shorter ones."
        )
    return _split(bars, holdout, horizon, folds)


def fewest_training_rows(sequence_length: int) -> int:
    return max(128, 2 * sequence_length)


def decidable(start: int, stop: int, horizon: int) -> slice:
    """The bars from `start` whose outcome is known by the bar before `stop`.

    A decision fills at the next open and is judged `horizon` opens after that.
    """
    return slice(start, stop - horizon - 1)


def _split(bars: int, holdout: float, horizon: int, folds: int) -> Splits:
    sealed = bars - round(bars * holdout)
    share = min(_VALIDATION_SHARE, _MOST_VALIDATED / folds)
    edges = [sealed - round((sealed - WARM_UP) * share * k) for k in range(folds, -1, -1)]
    return Splits(
        tuple(
            Split(decidable(WARM_UP, start, horizon), decidable(start, stop, horizon))
            for start, stop in itertools.pairwise(edges)
        ),
        decidable(sealed, bars, horizon),
    )


def _size(rows: slice) -> int:
    return rows.stop - rows.start
