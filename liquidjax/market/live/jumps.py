"""The file reader's rules for bad ticks and splits, for prices that have nothing after them yet."""

from typing import NamedTuple

import numpy as np

from liquidjax.errors import DataError, warn
from liquidjax.market.io import adjusting
from liquidjax.market.io.outliers import could_be_bad_tick
from liquidjax.market.live.records import MOST_JUMP, Bar, Part
from liquidjax.market.times import iso

SETTLEMENTS = ("adjust", "keep")
CALM = 1.1  # No rule minds prices within this factor, and asking would take longer.


class StockSplit(NamedTuple):
    """Earlier prices are multiplied by `ratio`, and earlier volumes divided by it."""

    ratio: float


def check_tick(bar: Bar, close: float, subject: str) -> None:
    """A bar that must be answered at once cannot wait to see whether the price comes back."""
    if not 1 / MOST_JUMP < (jump := bar.open / close) < MOST_JUMP:
        raise DataError(
            f"{subject} at {iso(bar.time)} opens at {jump:.3g} times the last close. Give prices in"
            " the history's units: Databento's records count in 1e-9."
        )
    if could_be_bad_tick(bar, close):
        raise DataError(
            f"{subject} at {iso(bar.time)} trades from {bar.low:g} to {bar.high:g}, far from the"
            f" last close of {close:g}. If that is a bad tick, leave it out. Otherwise give it"
            " again, with settle='adjust' for a split or settle='keep' for a real move."
        )


def find_split(
    row: Bar | Part, close: float, subject: str, settle: str | None, splits: str | None
) -> StockSplit | None:
    """The split to apply before `row`. Refuses one that is only suspected.

    Args:
        settle: What the user says of this row.
        splits: What the user said of splits when the history was read.
    """
    if (settle or splits) == "keep":
        return None
    _check_close(row, subject)
    ratio = row.open / close
    if 1 / CALM < ratio < CALM:
        return None
    ratios = np.array([ratio])
    jump = f"{subject} at {iso(row.time)} jumps from {close:g} to {row.open:g}"
    if could_be_bad_tick(row, close) and settle and not adjusting.are_usual(ratios).item():
        raise DataError(
            f"{jump}, which is no usual ratio of a split. Start a new stream from adjusted history."
        )
    if not adjusting.looks_like_split(ratios).item():
        return None
    if not (settle or splits):
        raise DataError(
            f"{jump}, which looks like a split. Give it again, with settle='adjust' if it is one or"
            " settle='keep' if the move is real. If it is a bad tick, leave it out."
        )
    if not settle:
        warn(f"{jump}. The history was read with splits='adjust', so it is taken for a split.")
    return StockSplit(1 / adjusting.nearest_splits(ratios).item())


def _check_close(row: Bar | Part, subject: str) -> None:
    """A file shows such a close to be false by the next open, which a stream cannot wait for."""
    if not 1 / adjusting.LARGEST_MOVE <= row.close / row.open <= adjusting.LARGEST_MOVE:
        raise DataError(
            f"{subject} at {iso(row.time)} opens at {row.open:g} and closes at {row.close:g}. If"
            " that is a bad tick, leave it out. If the move is real, give it again with"
            " settle='keep'."
        )
