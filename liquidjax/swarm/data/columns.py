"""From a user's arrays and columns, of any type, to floats in which NaN marks what is missing."""

import datetime
import re
import unicodedata
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from liquidjax.errors import DataError

MOST_CATEGORIES = 256
# In a long table's channel that lacks values, the category of the column that is 1 at all its rows.
HAPPENED = "(happened)"
# Text that is meant as a number, such as "1,200", "(0.5)", "<5" or "40%", or as a date.
_QUANTITY = r"[\s(<>=≤≥~+−\-$€£]*[.,]?\d[\d.,'\s]*[)%\-$€£]?\s*|\d{4}-\d\d-\d\d.*"
_SECOND = np.timedelta64(1, "s")


class Column(NamedTuple):
    """One column of numbers: a quantity, or the indicator of one of a variable's categories."""

    name: str
    category: Any = None

    def __str__(self) -> str:
        return self.name if self.category is None else f"{self.name}={self.category}"


class Block(NamedTuple):
    """Some columns, and their values."""

    columns: tuple[Column, ...]
    values: Float[np.ndarray, "rows columns"]

    @classmethod
    def joined(cls, blocks: Iterable["Block"]) -> "Block":
        columns, values = zip(*blocks, strict=True)
        return cls(sum(columns, ()), np.hstack(values))


def as_floats(name: str, values: Any) -> np.ndarray:
    """An array of floats is not copied. Masked values become NaN, and durations seconds."""
    try:
        if isinstance(values, pd.DataFrame | pd.Series | pd.Index):
            values = values.to_numpy(na_value=np.nan) if _has_objects(values) else values.to_numpy()
        masked = np.ma.asanyarray(values) if isinstance(values, list | tuple) else values
        array = np.asarray(masked)
        if array.dtype.kind in "cM":
            raise TypeError(f"it holds {'dates' if array.dtype.kind == 'M' else 'complex ones'}")
        if is_duration(array):
            array = (pd.to_timedelta(array.ravel()) / _SECOND).to_numpy().reshape(array.shape)
        array = array if array.dtype.kind == "f" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be a rectangular array of numbers: {error}") from error
    return np.where(masked.mask, np.nan, array) if np.ma.is_masked(masked) else array


def _has_objects(values: Any) -> bool:
    kinds = values.dtypes if isinstance(values, pd.DataFrame) else [values.dtype]
    return any(kind.kind != "m" and not isinstance(kind, np.dtype) for kind in kinds)


def is_duration(values: Any) -> bool:
    """Whether these are timedeltas, of NumPy, pandas or Python."""
    while isinstance(values, list | tuple) and values:
        values = values[0]
    if (array := np.asarray(values)).dtype == object:
        return any(isinstance(value, datetime.timedelta) for value in array.flat[:2])
    return array.dtype.kind == "m"


def clock_of(dt: Any) -> str | None:
    """What kind of time this is, as a schema records it."""
    if dt is None:
        return None
    return "duration" if not isinstance(dt, float) and is_duration(dt) else "number"


def plain(value: Any) -> Any:
    """A category as JSON can hold it."""
    value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
    return value if isinstance(value, str | int | float) else str(value)


def read_column(name: Hashable, values: pd.Series) -> Block:
    """Numbers as one column, and categories as an indicator for each."""
    if str(name).startswith("Unnamed: ") and values.notna().any():
        raise DataError(f"{name!r} is a file's row numbers, or has lost its name. Drop or name it.")
    if (numbers := as_numbers(name, values)) is not None:
        return Block((Column(str(name)),), numbers[:, None])
    if (count := values.nunique()) > MOST_CATEGORIES:
        raise DataError(
            f"{name!r} has {count:,} different values, such as {values.dropna().iloc[0]!r}, and a"
            f" category may have {MOST_CATEGORIES}. Leave it out, or group its rare values."
        )
    return indicators(name, values)


def read_frame(frame: pd.DataFrame) -> Block:
    check_names(frame)
    return Block.joined(read_column(name, frame[name]) for name in frame)


def check_names(frame: pd.DataFrame) -> None:
    if not len(frame.columns):
        raise DataError("The table has no columns.")
    if (twice := frame.columns.map(str).duplicated()).any():
        raise DataError(f"Two columns are called {frame.columns[twice][0]!r}. Rename one.")


def as_numbers(name: Hashable, values: pd.Series) -> Float[np.ndarray, " rows"] | None:
    """None for a column of categories. One of numbers that are written as text is refused."""
    if values.isna().all():
        return np.full(len(values), np.nan)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return None
    first = values.dropna().iloc[0]
    if not isinstance(first, Hashable):
        raise DataError(f"{name!r} holds a {type(first).__name__} in a row. Give each one value.")
    if isinstance(first, datetime.date | pd.Period):
        raise DataError(
            f"{name!r} holds dates, which are neither numbers nor categories. Leave it out, or"
            " make it a duration, such as the time since that date."
        )
    if values.dtype.kind not in "biufc" and not is_duration(values.dropna()):
        codes, distinct = pd.factorize(values)
        parsed = pd.to_numeric(pd.Series(distinct, dtype=object), errors="coerce").astype(float)
        is_text = parsed.isna().to_numpy()
        is_word = is_text & [not re.fullmatch(_QUANTITY, spelling(value)) for value in distinct]
        if is_word.mean() >= 0.5 and is_word[codes[codes >= 0]].mean() >= 0.1:
            return None
        if not is_text.any():  # Digits as text may be codes, so they too must be settled.
            is_text = np.array([isinstance(value, str) for value in distinct])
        if is_text.any():
            raise DataError(
                f"{name!r} seems to hold quantities, but has text such as {distinct[is_text][0]!r}."
                ' Make it numbers, as pd.to_numeric does, or say column.astype("category").'
            )
        values = pd.Series(np.append(parsed, np.nan)[codes])
    numbers = as_floats(repr(name), values).astype(float)
    if np.isinf(numbers).any():
        raise DataError(f"{name!r} has an infinite value. Make it NaN if it is missing.")
    return numbers


def indicators(name: Hashable, values: pd.Series) -> Block:
    """A column for each category that occurs, in sorted order."""
    check_spelling(name, values)
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(object)
    try:
        codes, categories = pd.factorize(values, sort=True)
    except TypeError:  # They have no order.
        codes, categories = pd.factorize(values.map(str, na_action="ignore"), sort=True)
    is_own = (codes[:, None] == np.arange(len(categories))).astype(np.float32)
    is_own[codes < 0] = np.nan
    return Block(tuple(Column(str(name), plain(each)) for each in categories), is_own)


def check_spelling(name: Hashable, values: pd.Series, has_case: bool = False) -> None:
    """Refuses text that is spelled in two ways, which would count as two different things."""
    if values.dtype.kind not in "OU" or isinstance(values.dtype, pd.CategoricalDtype):
        return
    first_of: dict[str, Any] = {}
    for value in values.dropna().unique():
        if (first := first_of.setdefault(spelling(value, has_case), value)) is not value:
            raise DataError(
                f"{name!r} has both {first!r} and {value!r}. Spell them alike, or if they do"
                ' differ, say column.astype("category").'
            )


def spelling(value: Any, has_case: bool = False) -> str:
    """What is the same however some text is spaced, encoded or, unless it `has_case`, cased."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    return text if has_case else text.casefold()


def read_label(name: Hashable, values: pd.Series) -> Block:
    """An indicator for each class."""
    count = values.nunique()
    has_fractions = values.dtype.kind == "f" and (values.dropna() % 1 != 0).any()
    is_quantity = values.dtype.kind in "iuf" and (has_fractions or count > 0.5 * values.count())
    if count > (20 if has_fractions else 100) and (is_quantity or count == len(values)):
        raise DataError(
            f"The label {name!r} has {count:,} different values among {values.count():,}, so they"
            " are no classes. For a quantity, give targets= in place of labels=."
        )
    if not count:
        raise DataError(f"The label {name!r} is missing everywhere.")
    return indicators(name, values)


def check_has(table: pd.DataFrame, name: Any, argument: str) -> None:
    if not isinstance(name, Hashable) or name not in table.columns:
        shown = repr(name) if isinstance(name, Hashable) else f"named by a {type(name).__name__}"
        raise DataError(
            f"The table has no column {shown}, for {argument}. It has {listed(table.columns, 12)}."
        )


def listed(values: Iterable[Any], most: int = 5) -> str:
    """The first few, for a message."""
    shown = [repr(plain(value)) for value in values]
    return ", ".join(shown[:most]) + f" and {len(shown) - most:,} more" * (len(shown) > most)
