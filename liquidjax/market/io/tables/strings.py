"""Long columns of text, without running a regular expression on each cell.

Times and numbers differ from row to row in little but their digits. With every digit written as 0,
a million cells have a handful of forms, and a pattern need only be matched against those.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int64

_DIGITS = b"0123456789"
_FEW = 8
_SAMPLE = 50_000
_AS_ZEROS = bytes.maketrans(_DIGITS, b"0" * 10)


def is_text(array: pa.Array) -> bool:
    return pa.types.is_string(array.type) or pa.types.is_large_string(array.type)


def matches(column: pa.Array, pattern: str) -> Bool[np.ndarray, " rows"]:
    hits = pc.fill_null(pc.match_substring_regex(column, pattern), False)
    return hits.to_numpy(zero_copy_only=False)


def distinct(column: pa.Array) -> tuple[pa.Array, Int64[np.ndarray, " rows"]]:
    """The texts in the order in which they first appear, and which one each row has."""
    coded = _filled(column).dictionary_encode()
    return coded.dictionary, coded.indices.to_numpy()


def condensed(column: pa.Array) -> tuple[pa.Array, Int64[np.ndarray, " rows"]]:
    """As `distinct`, but texts that hardly repeat are left as they are: hashing would not pay."""
    sample = column[:_SAMPLE]
    if len(sample.unique()) > 0.9 * len(sample):
        return _filled(column), np.arange(len(column))
    return distinct(column)


def marks_in(column: pa.Array) -> set[str]:
    """The characters other than digits that occur in it."""
    rest, marks = _unpack(column)[1].translate(None, _DIGITS).decode(), set[str]()
    while rest and len(marks) < _FEW:  # Striking out a few is quicker than hashing millions.
        marks.add(rest[0])
        rest = rest.replace(rest[0], "")
    return marks | set(rest)


class Forms:
    """A column's cells, grouped by how they look with every digit as 0."""

    def __init__(self, column: pa.Array) -> None:
        self._offsets, self._bytes = _unpack(column)
        forms, self.which = distinct(_pack(self._offsets, self._bytes.translate(_AS_ZEROS)))
        self.texts: list[str] = forms.to_pylist()

    def all_match(self, pattern: str) -> bool:
        return all(re.fullmatch(pattern, text) for text in self.texts)

    def cut(self, found: Sequence[re.Match[str]], group: str) -> pa.Array:
        """What a group holds in each row, given a match for each form."""
        spans = [[len(m.string[: max(at, 0)].encode()) for at in m.span(group)] for m in found]
        edges = self._offsets[:-1, None] + np.array(spans)[self.which]
        # The same bytes as twice as many cells: the wanted parts, and what lies between them.
        return _pack(edges.ravel(), self._bytes).take(np.arange(0, edges.size, 2))


def _filled(column: pa.Array) -> pa.Array:
    return pc.fill_null(pc.cast(column, pa.large_string()), "")


def _unpack(column: pa.Array) -> tuple[Int64[np.ndarray, " edges"], bytes]:
    """All the cells' bytes, and the edges between them."""
    column = _filled(column)
    _, edges, content = column.buffers()
    offsets = np.frombuffer(edges, np.int64, len(column) + 1, 8 * column.offset)
    return offsets - offsets[0], content[offsets[0] : offsets[-1]].to_pybytes()


def _pack(offsets: Int64[np.ndarray, " edges"], content: bytes) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
