"""A table's further columns, which a model may take as inputs or as its target."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES, find_name, plain_name
from liquidjax.market.io.options import Options
from liquidjax.market.io.rows import OWN
from liquidjax.market.io.tables.columns import Found, words
from liquidjax.market.io.tables.numbers import parse_numbers
from liquidjax.market.io.tables.sheet import Sheet
from liquidjax.market.io.tables.strings import distinct, is_text, matches
from liquidjax.market.io.tables.zones import Times
from liquidjax.market.returns import Series

_SAMPLE = 1000
_FEWEST_MOVES = 5
_NUMBER_OR_GAP = r"(?i)\d|^#|^\W*(n\W?a|nan|null|none|inf)?\W*$"
_NUMERIC = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_boolean,
    pa.types.is_null,
)


def hidden(
    names: Sequence[str], wanted: Collection[str] | None, chosen: Mapping[str, str | int]
) -> list[str]:
    """The header without the `wanted` names, so that vol_adjusted is not taken for a price."""
    roles = {*PRICES, "volume", *(plain_name(str(name)) for name in chosen.values())}
    own = set(map(plain_name, wanted or ())) - roles
    return ["" if plain_name(name) in own else name for name in names]


def without_false_adjusted(sheet: Sheet, found: Found, times: Times, options: Options) -> Found:
    """`SPY.Adjusted` is an adjusted close, but `ret_adjusted` and `vix_adj_close` only sound so.

    A true one is the close times a factor, which hardly moves when the close does.
    """
    if sheet.names is None or "adjusted" not in found:
        return found
    names = sheet.names

    def is_adjusted(place: int) -> bool:
        if re.fullmatch("(adj|adjusted|close|closing|price)+", "".join(words(names[place]))):
            return True
        series = [distinct(sheet.columns[i])[1] for i in found.get("symbol", ())]
        try:
            pair = [
                as_numbers(sheet.source, names[i], sheet.columns[i], options.decimal)
                for i in (found["close"][0], place)
            ]
        except DataError:
            return False
        with np.errstate(divide="ignore", invalid="ignore"):
            moves, theirs = np.diff(np.log(pair)[:, np.lexsort((times, *series))])
            misses = np.abs(theirs / moves - 1)
        misses = misses[np.isfinite(misses)]
        return len(misses) < _FEWEST_MOVES or bool(np.median(misses) < 0.25)

    others = {role: places for role, places in found.items() if role != "adjusted"}
    places = list(filter(is_adjusted, found["adjusted"]))
    return found | {"adjusted": places} if places else others


def read(sheet: Sheet, found: Found, are_ticks: bool, options: Options) -> pd.DataFrame:
    """The columns that `options.extra` names, or else all the others that hold numbers."""
    names, prices = sheet.names or [], sheet.columns[found["close"][0]]
    values = {}

    def parse(place: int) -> Series:
        return as_numbers(sheet.source, names[place], sheet.columns[place], options.decimal, prices)

    if options.extra is not None:
        values = {name: parse(find_name(names, name, sheet.source)) for name in options.extra}
    elif not are_ticks:  # Their further columns are flags and ids, on very many rows.
        taken = {places[0] for places in found.values() if places}
        for place, name in enumerate(names):
            if name and place not in taken and names.count(name) == 1:
                with contextlib.suppress(DataError):
                    if not np.isnan(column := parse(place)).all():
                        values[name] = column
    # The copy makes them one block. pandas warns of a frame that has a hundred.
    return pd.DataFrame({OWN + name: column for name, column in values.items()})


def as_numbers(
    source: str, name: str, column: pa.Array, decimal: str | None, prices: pa.Array | None = None
) -> Series:
    """True is 1 and False 0. The `prices` beside it may show which mark is the decimal one."""
    label = f"column {name!r}"
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if is_text(column):
        # Empty cells are the usual gaps, and without them most columns are read in one step.
        column = pc.if_else(pc.equal(column, ""), None, column)
        sample = column.drop_null()[:_SAMPLE]
        if matches(sample, r"(?i)^\s*(true|false)\s*$").any():
            for word, digit in (("true", "1"), ("false", "0")):
                column = pc.replace_substring_regex(column, f"(?i){word}", digit)
        elif len(sample) and not matches(sample, _NUMBER_OR_GAP).any():
            raise DataError(f"{source}: the {label} has no numbers, but {sample[0].as_py()!r}.")
    elif not any(is_kind(column.type) for is_kind in _NUMERIC):
        raise DataError(f"{source}: the {label} has no numbers, but {column.type}.")
    shown = {} if prices is None else {"price": prices[:_SAMPLE]}
    return parse_numbers(source, shown | {label: column}, decimal)[label]
