"""Numbers as they are written: decimal commas, thousands separators, currency signs and 38.1K."""

import unicodedata
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float64

from liquidjax.errors import DataError
from liquidjax.market.io.tables.strings import condensed, is_text, marks_in

_AFFIX = r"^'|^[A-Z]{3}\s|\s[A-Z]{3}$"
_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_GROUPED = r"^[1-9]\d{0,2}\.\d{3}$"
_MULTIPLES = {"k": "e3", "m": "e6", "b": "e9"}


def parse_numbers(
    source: str, columns: Mapping[str, pa.Array], decimal: str | None
) -> dict[str, Float64[np.ndarray, " rows"]]:
    """A cell without a digit is NaN. One decimal mark is chosen for all the columns."""
    parsed, written = {}, {}
    for name, column in columns.items():
        try:
            if is_text(column) and (decimal == "comma" or _may_count_in_points(column[:1000])):
                raise pa.ArrowInvalid
            _floats(column[:1000])  # Failing on a whole column is slow.
            parsed[name] = _floats(column)
        except pa.ArrowInvalid:
            written[name] = column
        except pa.ArrowNotImplementedError:
            raise DataError(f"{source}: {name} holds {column.type}, not numbers.") from None
    if not written:
        return parsed

    cells = {name: condensed(column) for name, column in columns.items() if is_text(column)}
    texts = {name: _undecorated(values) for name, (values, _) in cells.items()}
    uses_comma = _find_mark(source, list(texts.values()), decimal) == "comma"
    for name in texts if uses_comma else written:
        values, which = cells[name]
        text = _in_plain_notation(texts[name], uses_comma)
        is_number = pc.match_substring_regex(text, _PLAIN)
        others = pc.invert(is_number)
        is_odd = pc.match_substring_regex(texts[name].filter(others), r"^[^#]*\d")
        if (odd := _first(values.filter(others), is_odd)) is not None:
            raise DataError(f"{source}: the {name} {odd!r} is not a number.")
        parsed[name] = _floats(pc.if_else(is_number, text, None))[which]
    return parsed


def _in_plain_notation(text: pa.Array, uses_comma: bool) -> pa.Array:
    marks, thousands = marks_in(text), "." if uses_comma else ","
    if thousands in marks:
        text = pc.replace_substring(text, thousands, "")
    if uses_comma:
        text = pc.replace_substring(text, ",", ".")
    for mark in marks:
        if exponent := _MULTIPLES.get(mark.lower()):
            text = pc.if_else(
                pc.ends_with(text, mark), pc.replace_substring(text, mark, exponent), text
            )
    return text


def _may_count_in_points(text: pa.Array) -> bool:
    """Whether it is like 900, 1.200, 950, where the point may separate thousands."""
    plain, grouped = (pc.match_substring_regex(text, p) for p in (r"^\d{1,3}$", _GROUPED))
    is_like = pc.any(plain), pc.any(grouped), pc.all(pc.or_(plain, grouped))
    return all(answer.as_py() for answer in is_like)


def _floats(column: pa.Array) -> Float64[np.ndarray, " rows"]:
    return pc.cast(column, pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _undecorated(text: pa.Array) -> pa.Array:
    """Replacing by pattern is slow, so each is tried only where the column has its marks."""
    marks = marks_in(text)
    if "'" in marks or (any(map(str.isspace, marks)) and any(map(str.isupper, marks))):
        text = pc.replace_substring_regex(text, _AFFIX, "")
    for mark in marks:
        if mark.isspace() or mark in '"=' or unicodedata.category(mark) == "Sc":
            text = pc.replace_substring(text, mark, "")
    if marks & set("'’"):
        # Only in threes is an apostrophe a separator: 110'30 is a bond's price in 32nds.
        text = pc.replace_substring_regex(text, r"['’](\d{3})", r"\1")
    if marks & set("−("):
        text = pc.replace_substring_regex(text, r"^[−(]([^)]*)\)?$", r"-\1")
    return text


def _find_mark(source: str, texts: list[pa.Array], given: str | None) -> str:
    def example(pattern: str) -> str | None:
        found = (_first(text, pc.match_substring_regex(text, pattern)) for text in texts)
        return next((cell for cell in found if cell is not None), None)

    def shows_decimal(mark: str, other: str) -> str | None:
        """A cell in which `mark` cannot be a thousands separator, or `other` can only be one."""
        return example(
            rf"\d{mark}(\d{{1,2}}|\d{{4,}})([A-Za-z].*)?$|(^-?0?|\d{{4}}){mark}\d+([A-Za-z].*)?$"
            rf"|{other}\d{{3}}{mark}|{other}\d+{other}"
        )

    point, comma = shows_decimal(r"\.", ","), shows_decimal(",", r"\.")
    if point and comma:
        raise DataError(
            f"{source} writes numbers both as {point} and as {comma}. Write them all one way."
        )
    shown = "comma" if comma else "point" if point else None
    if given and shown and given != shown:
        raise DataError(
            f"{source} has numbers such as {point or comma}, with a decimal {shown}."
            f" Leave out --decimal {given}."
        )
    if mark := given or shown:
        return mark
    unclear = example(r"\d,\d") or (any(map(_may_count_in_points, texts)) and example(_GROUPED))
    if unclear:
        raise DataError(
            f"{source} has numbers such as {unclear} that read both ways. Say which mark is the"
            " decimal one with --decimal point or --decimal comma."
        )
    return "point"


def _first(column: pa.Array, where: pa.Array) -> str | None:
    index = pc.index(where, True).as_py()
    return None if index < 0 else column[index].as_py()
