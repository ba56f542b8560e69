"""What every reader returns: rows as they stand in a file, before a symbol is chosen."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int64

from liquidjax.errors import DataError
from liquidjax.market.times import describe_interval

# The "interval" of trades, each of which is kept as a bar with one price.
TRADES = np.timedelta64(0, "ns")


@dataclasses.dataclass(frozen=True)
class Rows:
    """
    Attributes:
        frame: Has the columns of `Bars`, a categorical `symbol` ("" if unnamed), a `publisher`,
            and perhaps an `adjusted` close.
        interval: A bar's length, if the file states it.
        dropped: How many rows have been left out, by reason.
        states_rolls: Whether `contract` changes only at rolls, which a vendor's id may not.
        has_ids: Whether `contract` is Databento's instrument id.
        columns: Which columns were read, once for each different header.
    """

    frame: pd.DataFrame
    interval: np.timedelta64 | None
    dropped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    states_rolls: bool = False
    has_ids: bool = False
    columns: tuple[str, ...] = ()

    @property
    def are_trades(self) -> bool:
        return self.interval is not None and bool(self.interval == TRADES)

    def replace(self, frame: pd.DataFrame) -> "Rows":
        return dataclasses.replace(self, frame=frame)

    def drop(self, where: Bool[np.ndarray, " rows"], reason: str) -> "Rows":
        if not where.any():
            return self
        dropped = self.dropped + collections.Counter({reason: int(where.sum())})
        return dataclasses.replace(self, frame=self.frame[~where], dropped=dropped)


def concatenate(parts: Sequence[Rows]) -> Rows:
    parts = [part for part in parts if len(part.frame)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    intervals = sorted({part.interval for part in parts if part.interval is not None})
    if len(intervals) > 1 or len({part.are_trades for part in parts}) > 1:
        kinds = [f"{describe_interval(i)} bars" if i else "trades" for i in intervals]
        kinds += ["bars"] * (len(kinds) == 1)
        raise DataError(f"The files mix {' and '.join(kinds)}. Give files of one kind.")
    symbols = pd.api.types.union_categoricals([part.frame["symbol"] for part in parts])
    frame = pd.concat([part.frame.drop(columns="symbol") for part in parts], ignore_index=True)
    rows = Rows(
        frame.assign(symbol=symbols),
        next(iter(intervals), None),
        sum((part.dropped for part in parts), collections.Counter[str]()),
        all(part.states_rolls for part in parts),
        all(part.has_ids for part in parts),
        tuple(dict.fromkeys(choice for part in parts for choice in part.columns)),
    )
    if not rows.are_trades:
        return rows
    file = np.repeat(np.arange(len(parts)), [len(part.frame) for part in parts])
    return rows.drop(repeated_trades(rows.frame, file), "an exact duplicate")


def repeated_trades(
    frame: pd.DataFrame, part: Int64[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Equal trades within a part are real. Only the same one in a later part is a repeat."""
    same = frame[["time", "symbol", "publisher", "close", "volume"]].reset_index(drop=True)
    turn = same.groupby([*same, part], observed=True, dropna=False).cumcount()
    return same.assign(turn=turn).duplicated().to_numpy()
