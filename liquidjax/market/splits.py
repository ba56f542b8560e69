"""Purged splits in time: training, validation, and the sealed holdout."""

import bisect
from typing import NamedTuple

from liquidjax.errors import DataError
from liquidjax.market.features import WARM_UP

_VALIDATION_SHARE = 0.2
_FEWEST_SCORED_ROWS = 32


class Splits(NamedTuple):
    """The bars at which each part makes its decisions."""

    train: slice
    validation: slice
    holdout: slice


def purged_splits(bars: int, holdout: float, horizon: int, sequence_length: int) -> Splits:
    """Splits `bars` bars so that each part's outcomes are known before the next part begins."""

    def is_enough(count: int) -> bool:
        train, *scored = (part.stop - part.start for part in _split(count, holdout, horizon))
        return (
            train >= fewest_training_rows(sequence_length)
            and scored[0] >= sequence_length
            and min(scored) >= _FEWEST_SCORED_ROWS
        )

    if not is_enough(bars):
        needed = bisect.bisect_left(range(2**40), True, lo=bars, key=is_enough)
        raise DataError(
            f"Too few bars: {bars} were read, and these settings need at least {needed}"
            f" ({WARM_UP} only warm the features up). Give more bars, or shorter ones."
        )
    return _split(bars, holdout, horizon)


def fewest_training_rows(sequence_length: int) -> int:
    return max(128, 2 * sequence_length)


def decidable(start: int, stop: int, horizon: int) -> slice:
    """The bars from `start` whose outcome is known by the bar before `stop`.

    A decision fills at the next open and is judged `horizon` opens after that.
    """
    return slice(start, stop - horizon - 1)


def _split(bars: int, holdout: float, horizon: int) -> Splits:
    sealed = bars - round(bars * holdout)
    validation = sealed - round((sealed - WARM_UP) * _VALIDATION_SHARE)
    return Splits(
        decidable(WARM_UP, validation, horizon),
        decidable(validation, sealed, horizon),
        decidable(sealed, bars, horizon),
    )
