"""Reads many small files of one layout as one table, since most of their cost is per file."""

import contextvars
import copy
import re
import warnings
from collections.abc import Sequence

import numpy as np

from liquidjax.errors import DataError, keeping_warnings, warn
from liquidjax.market.io.files import File
from liquidjax.market.io.naming import Span
from liquidjax.market.io.options import Allowance, Options
from liquidjax.market.io.rows import Rows
from liquidjax.market.io.tables.columns import FILE_NAME, parse_choices
from liquidjax.market.io.tables.parsing import read_table
from liquidjax.market.io.tables.sheet import PARQUET, Sheet, from_parquet
from liquidjax.market.io.tables.text import JSON, from_text

_NOT_SEPARATORS = bytes(set(range(256)) - set(b",;\t| "))


def heading_of(file: File) -> bytes | None:
    """The lines above the first number, or None if other files' rows cannot follow its own."""
    content = file.content
    number = re.search(rb"\b\d", content[:4096])
    if b"\0" in content[:4096] or b"\n" not in content[:4096] or JSON.match(content):
        return None
    heading = content[: content.rfind(b"\n", 0, number.start() if number else 4096) + 1]
    if not content.endswith(b"\n"):  # It may be cut short, which a next line would hide.
        first = content[len(heading) : 8192].partition(b"\n")[0]
        last = content[content.rfind(b"\n") + 1 :]
        if first.translate(None, _NOT_SEPARATORS) != last.translate(None, _NOT_SEPARATORS):
            return None
    return heading


def read_together(
    files: Sequence[File], options: Options, allowance: Allowance, symbology: Sequence[Span]
) -> Rows | None:
    """None where each must be read alone, to give the right rows or to name a faulty file."""
    if FILE_NAME in parse_choices(options.columns).values():
        return None

    def attempt() -> tuple[Sheet, Rows, list[str]] | None:
        with warnings.catch_warnings(action="ignore"), keeping_warnings() as held:
            if (sheet := _joined(files, copy.copy(allowance), options)) is None:
                return None
            sheet = sheet._replace(source=f"{files[0].name} and {len(files) - 1:,} more")
            return sheet, read_table(sheet, options, symbology), held

    try:
        # In a context of its own, no caller keeps the warnings of an attempt that is given up.
        if (attempted := contextvars.Context().run(attempt)) is None:
            return None
    except DataError:
        return None
    sheet, rows, held = attempted
    if options.names_files and (rows.frame["symbol"] == "").all():  # They are not one series.
        return None
    # Under one header, lines that are no bars are footers, unless they are all that a file has.
    are_footers = not rows.dropped or (sheet.names and rows.frame["file"].nunique() == len(files))
    if not are_footers or not _are_alike(rows):
        return None
    allowance.spend_rows(sheet.source, len(sheet.columns[0]))
    for message in held:
        warn(message)
    return rows


def _joined(files: Sequence[File], allowance: Allowance, options: Options) -> Sheet | None:
    if files[0].content.startswith(PARQUET):
        return from_parquet(files, allowance)
    heading = heading_of(files[0]) or b""
    bodies = [file.content[len(heading) :].strip(b"\r\n") for file in files]
    counts = [body.count(b"\n") + bool(body) for body in bodies]
    whole = File(files[0].name, heading + b"\n".join([*filter(None, bodies), b""]))
    sheet = from_text(whole, allowance, parse_choices(options.columns), options.encoding)
    return sheet.of_files(counts) if len(sheet.columns[0]) == sum(counts) else None


def _are_alike(rows: Rows) -> bool:
    """A table's order, its scale of prices and its volume column are each decided for the whole."""
    numbers, times, closes, volume = (
        rows.frame[name].to_numpy() for name in ("file", "time", "close", "volume")
    )
    if not len(numbers) or np.isnat(times).any() or (np.diff(numbers) < 0).any():
        return False
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    steps = np.diff(times.view(np.int64))[np.diff(numbers) == 0]
    levels = np.fmax.reduceat(np.abs(closes), starts)
    has_volume = np.maximum.reduceat(volume, starts) > 0
    return bool(
        ((steps >= 0).all() or (steps != 0).all())
        and levels.max() < 1e3 * levels.min()
        and has_volume.all() == has_volume.any()
    )
