"""What every reader returns: rows as they stand in a file, before a symbol is chosen."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool

from liquidjax.errors import DataError
from liquidjax.market.times import describe_interval


@dataclasses.dataclass(frozen=True)
class Rows:
    """
    Attributes:
        frame: Has the columns of `Bars`, a categorical `symbol` ("" if unnamed) and a `publisher`.
        interval: A bar's length, if the file states it.
        dropped: How many rows have been left out, by reason.
    """

    frame: pd.DataFrame
    interval: np.timedelta64 | None
    dropped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def replace(self, frame: pd.DataFrame) -> "Rows":
        return dataclasses.replace(self, frame=frame)

    def drop(self, where: Bool[np.ndarray, " rows"], reason: str) -> "Rows":
        if not where.any():
            return self
        dropped = self.dropped + collections.Counter({reason: int(where.sum())})
        return dataclasses.replace(self, frame=self.frame[~where], dropped=dropped)


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    intervals = sorted({part.interval for part in parts if part.interval is not None})
    if len(intervals) > 1:
        kinds = " and ".join(map(describe_interval, intervals))
        raise DataError(f"The files mix {kinds} bars. Give files of one interval.")
    symbols = pd.api.types.union_categoricals([part.frame["symbol"] for part in parts])
    frame = pd.concat([part.frame.drop(columns="symbol") for part in parts], ignore_index=True)
    dropped = sum((part.dropped for part in parts), collections.Counter[str]())
    return Rows(frame.assign(symbol=symbols), next(iter(intervals), None), dropped)
