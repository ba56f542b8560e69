"""The exact check for leaks: a column is honest if no later row can change it."""

from collections.abc import Callable, Hashable

import numpy as np
import pandas as pd
from jaxtyping import Int64

from liquidjax.errors import DataError, check_number

Maker = Callable[[pd.DataFrame], pd.DataFrame | pd.Series | None]
_ROUNDING = 1e-11  # Small enough to tell one second from the next in an epoch time.


def find_leaks(function: Maker, table: pd.DataFrame, *, cuts: int = 60) -> list[Hashable]:
    """Finds the columns that `function` makes which change when later rows are cut off.

    Such a column knows the future, however slightly: a centred window, a whole day's mean, a
    backward fill, or scaling by the whole table's spread.

        def add_columns(table):
            return table.assign(past=table.close.diff(), later=table.close.diff(-1))

        market.find_leaks(add_columns, table)  # ["later"]

    Args:
        function: Takes a table, and returns a table or a column with a row for each of its rows.
            It may instead add columns in place, since it is given copies. What it reads from
            elsewhere is not cut, and so not checked.
        table: The rows, oldest first.
        cuts: At how many rows to cut, besides those where a column is at its least or its most,
            or has a gap. Give `len(table)` to cut at every row.

    Returns:
        The names of the columns that leak, in their order.
    """
    check_number("cuts", cuts, whole=True, at_least=1)
    if not isinstance(table, pd.DataFrame) or len(table) < 2:
        raise DataError("find_leaks takes a function, and then a DataFrame of at least two rows.")
    whole, leaks = _made_by(function, table), set[Hashable]()
    for cut in _cuts(table, whole, cuts):
        try:
            part = _made_by(function, table.iloc[:cut])
        except Exception:  # The user's function may need more rows than these.
            if 2 * cut < len(table):
                continue
            raise
        unproven = whole.columns.intersection(part.columns).difference(leaks)
        leaks.update(name for name in unproven if _differ(part[name], whole[name].iloc[:cut]))
    return [name for name in whole if name in leaks]


def _made_by(function: Maker, table: pd.DataFrame) -> pd.DataFrame:
    made = function(given := table.copy())
    if isinstance(made, pd.Series | np.ndarray) and made.ndim == 1:
        made = pd.DataFrame({getattr(made, "name", None) or "the column": made})
    made = given if made is None else made
    if not isinstance(made, pd.DataFrame):
        raise DataError(f"The function must return a table or a column; got {type(made).__name__}.")
    if len(made) != len(table):
        raise DataError(
            f"The function made {len(made):,} rows from {len(table):,}. It must keep every row:"
            " dropping those with gaps would hide a leak."
        )
    if made.columns.has_duplicates:
        name = made.columns[made.columns.duplicated()][0]
        raise DataError(f"The function makes several columns named {name!r}. Rename all but one.")
    return made.reset_index(drop=True)


def _cuts(table: pd.DataFrame, whole: pd.DataFrame, count: int) -> Int64[np.ndarray, " cuts"]:
    """How many rows each cut keeps. A leak shows at the last of them, if only at a few rows."""
    rows, rng = len(table), np.random.default_rng(0)
    last = [rng.permutation(rows)[:count], 2 ** np.arange(rows.bit_length()) - 1]
    for _, column in whole.select_dtypes(["number", "bool"]).astype(float).items():
        if column.notna().any():
            last.append(np.array([column.idxmin(), column.idxmax()]))
    last += [np.flatnonzero(column.isna())[-3:] for _, column in table.items()]
    times = _times(table)
    kept = np.unique(times.searchsorted(times[np.concatenate(last)], "right"))
    return kept[kept < rows]


def _times(table: pd.DataFrame) -> pd.Index:
    """The table's own times if it has any, since a cut must not part the rows of one time."""
    dated = table.select_dtypes(["datetime", "datetimetz"])
    if isinstance(table.index, pd.DatetimeIndex):
        times = table.index
    else:
        times = pd.Index(dated.iloc[:, 0]) if dated.shape[1] else pd.RangeIndex(len(table))
    if not times.is_monotonic_increasing:
        raise DataError("The table's rows must be in time order, oldest first. Sort it.")
    return times


def _differ(part: pd.Series, whole: pd.Series) -> bool:
    if not all(map(pd.api.types.is_numeric_dtype, (part, whole))):
        is_same = (part.astype(str) == whole.astype(str)) | (part.isna() & whole.isna())
        return not is_same.all()
    ours, theirs = (column.to_numpy(float, na_value=np.nan) for column in (part, whole))
    sizes = np.abs(theirs[np.isfinite(theirs)])
    usual = np.median(sizes) if len(sizes) else 0
    return not np.allclose(ours, theirs, rtol=_ROUNDING, atol=_ROUNDING * usual, equal_nan=True)
