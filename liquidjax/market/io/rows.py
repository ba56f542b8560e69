"""What every reader returns: rows as they stand in a file, before a symbol is chosen."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float64, Int64

from liquidjax.errors import DataError
from liquidjax.market.times import describe_interval

# The "interval" of trades and quotes, each of which is kept as a bar with one price.
TRADES = np.timedelta64(0, "ns")
OWN = "own:"  # It begins the name of each of the user's own columns, which may be anything.
# The `rank` of the blocks and bonds that are listed under a share's symbol.
NOT_THE_SHARE = 2


@dataclasses.dataclass(frozen=True)
class Rows:
    """What was read from some files, before it becomes bars.

    Attributes:
        frame: Has the columns of `Bars`, a categorical `symbol` ("" if unnamed), a `publisher`,
            and perhaps an `adjusted` close, a `split` ratio, a mark of a `real_jump`, a `roll_gap`,
            the `rank` of a share's series, and the number of each row's `file`. The user's own
            columns follow.
        interval: A bar's length, if the file states it.
        dropped: How many rows have been left out, by reason.
        states_rolls: Whether `contract` changes only at rolls, which a vendor's id may not.
        has_ids: Whether `contract` is Databento's instrument id.
        are_quotes: Whether each row is the middle of a bid and an ask.
        columns: Which columns were read, once for each different header.
    """

    frame: pd.DataFrame
    interval: np.timedelta64 | None
    dropped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    states_rolls: bool = False
    has_ids: bool = False
    are_quotes: bool = False
    columns: tuple[str, ...] = ()

    @property
    def are_trades(self) -> bool:
        return self.interval is not None and bool(self.interval == TRADES)

    @property
    def own_columns(self) -> list[str]:
        return [name for name in self.frame if name.startswith(OWN)]

    def replace(self, frame: pd.DataFrame) -> "Rows":
        return dataclasses.replace(self, frame=frame)

    def keep(self, where: Bool[np.ndarray, " rows"]) -> "Rows":
        """The others were not asked for, and so are not counted as left out."""
        return self if where.all() else self.replace(self.frame[where])

    def drop(self, where: Bool[np.ndarray, " rows"], reason: str) -> "Rows":
        if not where.any():
            return self
        dropped = self.dropped + collections.Counter({reason: int(where.sum())})
        return dataclasses.replace(self, frame=self.frame[~where], dropped=dropped)


def concatenate(parts: Sequence[Rows]) -> Rows:
    parts = [part for part in parts if len(part.frame)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    kinds = {_kind(part) for part in parts}
    if any(kind.endswith(" bars") for kind in kinds):
        kinds.discard("bars")
    if len(kinds) > 1:
        raise DataError(f"The files mix {' and '.join(sorted(kinds))}. Give files of one kind.")
    symbols = pd.api.types.union_categoricals([part.frame["symbol"] for part in parts])
    frame = pd.concat([part.frame.drop(columns="symbol") for part in parts], ignore_index=True)
    return Rows(
        frame.assign(symbol=symbols),
        next((part.interval for part in parts if part.interval is not None), None),
        sum((part.dropped for part in parts), collections.Counter[str]()),
        all(part.states_rolls for part in parts),
        all(part.has_ids for part in parts),
        parts[0].are_quotes,
        tuple(dict.fromkeys(choice for part in parts for choice in part.columns)),
    )


def _kind(rows: Rows) -> str:
    if rows.are_trades:
        return "quotes" if rows.are_quotes else "trades"
    return "bars" if rows.interval is None else f"{describe_interval(rows.interval)} bars"


def middle(
    bid: Float64[np.ndarray, " rows"], ask: Float64[np.ndarray, " rows"]
) -> Float64[np.ndarray, " rows"]:
    """NaN where a side is empty, which vendors write as zero or as the largest whole number."""
    is_empty = (bid == 0) | (ask == 0) | (np.maximum(bid, ask) > 9.2e18)
    return np.where(is_empty, np.nan, (bid + ask) / 2)


def repeated_trades(
    frame: pd.DataFrame, part: Int64[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Equal trades within a part are real. Only the same one in a later part is a repeat."""
    same = frame[["time", "symbol", "publisher", "close", "volume"]].reset_index(drop=True)
    turn = same.groupby([*same, part], observed=True, dropna=False).cumcount()
    return same.assign(turn=turn).duplicated().to_numpy()
