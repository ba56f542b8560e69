"""The rows of a file, or of all the files in a folder or zip that are needed."""

import contextlib
import copy
import itertools
import json
import re
import sys
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Shaped

from liquidjax.errors import DataError, warn
from liquidjax.market.io import dbn
from liquidjax.market.io.files import (
    CONDITION,
    SYMBOLOGY,
    ZIP,
    Entry,
    File,
    base_name,
    entries_at,
    unpack,
)
from liquidjax.market.io.folders import check_alike, named_after_files, named_periods
from liquidjax.market.io.naming import Span, read_symbology
from liquidjax.market.io.options import Allowance, Options
from liquidjax.market.io.rows import Rows, concatenate, repeated_trades
from liquidjax.market.io.tables import joining, sheet, workbook
from liquidjax.market.io.tables.columns import parse_choices
from liquidjax.market.io.tables.dates import UnclearOrderError
from liquidjax.market.io.tables.layout import NoTableError
from liquidjax.market.io.tables.parsing import read_table
from liquidjax.market.io.tables.text import from_text
from liquidjax.market.times import DAY

_BATCH_BYTES, _BATCH_FILES = 2**24, 1000
_MANY_FILES, _SECONDS_BETWEEN_LINES = 50, 5
_LONGEST_CLOSURE = 14 * DAY


def read_path(
    path: Path, options: Options, allowance: Allowance, progress: bool
) -> tuple[Rows, list[str]]:
    """The rows, and the days that a `condition.json` marks as degraded."""
    entries = entries_at(path, allowance)
    periods = named_periods(entries) if (options.start, options.end) != (None, None) else {}

    def within(start: np.datetime64 | None, end: np.datetime64 | None) -> list[Entry]:
        return [e for e in entries if e not in periods or periods[e].overlaps(start, end)]

    wanted = within(options.start, options.end)
    if len(wanted) < len(entries) and (named := [periods[e] for e in wanted if e in periods]):
        reader = _Reader(path, options, copy.copy(allowance), progress)
        reader.read(wanted)
        frame = reader.rows().frame
        # A date in a name may be that of the download. Then the rows do not keep to it.
        first, stop = min(period.first for period in named), max(period.stop for period in named)
        if len(frame) and first <= frame["time"].min() and frame["time"].max() < stop:
            # The contract to follow is chosen on the day before.
            if options.start is not None and _has_rivals(reader.rows()):
                earlier = within(options.start - _LONGEST_CLOSURE, options.start)
                done = set(wanted)
                reader.read([entry for entry in earlier if entry not in done], first=True)
            return reader.checked_rows(), reader.degraded
    reader = _Reader(path, options, allowance, progress)
    reader.read(entries)
    return reader.checked_rows(), reader.degraded


def _has_rivals(rows: Rows) -> bool:
    """Whether there may be contracts side by side."""
    return rows.frame["contract" if rows.states_rolls else "symbol"].nunique() > 1


class _Reader:
    """Gathers the rows of files. Each row carries its file's number if there are several."""

    def __init__(self, path: Path, options: Options, allowance: Allowance, progress: bool) -> None:
        self._path, self._options, self._allowance = path, options, allowance
        self._progress = progress
        self._symbology: list[Span] = []
        self._names: list[str] = []
        self._parts: list[Rows] = []
        self._passed_over: list[DataError] = []
        self.degraded: list[str] = []

    def read(self, entries: Sequence[Entry], first: bool = False) -> None:
        """With `first`, their rows go before those read so far."""
        parts: list[tuple[int, Rows | sheet.Sheet]] = []
        for batch in _batches(self._data_files(entries)):
            for names, part in self._read_batch(batch):
                parts.append((len(self._names), part))
                self._names += names
        if any(isinstance(part, sheet.Sheet) for _, part in parts):
            self._options.calendar.settle()
        numbered = []
        for number, part in parts:
            if isinstance(part, sheet.Sheet):
                part = read_table(part, self._options, self._symbology)
            numbers = part.frame.get("file", np.int32(0)) + np.int32(number)
            numbered.append(part.replace(part.frame.assign(file=numbers)))
        self._parts = numbered + self._parts if first else self._parts + numbered

    def rows(self) -> Rows:
        if not self._parts:
            raise next(iter(self._passed_over), DataError(f"{self._path} is empty."))
        self._parts = [concatenate(self._parts)]
        return self._parts[0]

    def checked_rows(self) -> Rows:
        rows = self.rows()
        if self._options.names_files:
            rows = named_after_files(rows, self._names)
        if len(self._names) > 1:
            check_alike(rows, self._names, self._options)
            numbers, times = rows.frame["file"].to_numpy(), rows.frame["time"].to_numpy()
            if rows.are_trades and not _follow_each_other(numbers, times):
                rows = rows.drop(repeated_trades(rows.frame, numbers), "an exact duplicate")
        return rows.replace(rows.frame.drop(columns="file"))

    def _data_files(self, entries: Sequence[Entry]) -> Iterator[File]:
        for entry in _reporting(entries) if self._progress else entries:
            for file in unpack(entry, self._allowance):
                side = None if file.name == str(self._path) else base_name(file.name)
                if side in SYMBOLOGY:
                    self._symbology += read_symbology(file)
                elif side == CONDITION:
                    self.degraded += _degraded_days(file)
                else:
                    yield file

    def _read_batch(self, files: list[File]) -> Iterator[tuple[list[str], Rows | sheet.Sheet]]:
        names, shared = [file.name for file in files], (self._allowance, self._symbology)
        if dbn.is_dbn(files[0].content):
            with self._passing_over(dbn.OtherSchemaError):
                yield names, dbn.read_dbn(files, *shared, self._options.interval)
        elif files[0].content.startswith(ZIP):
            yield from self._read_workbook(files[0])
        elif files[1:] and (rows := joining.read_together(files, self._options, *shared)):
            yield names, rows
        else:
            for file in files:
                with self._passing_over(dbn.OtherSchemaError):
                    yield [file.name], self._read_table(file)

    def _read_workbook(self, file: File) -> Iterator[tuple[list[str], Rows | sheet.Sheet]]:
        """A sheet of notes is passed over, and a sheet of faulty bars is not."""
        for each in workbook.sheets_of(file):
            with self._passing_over(NoTableError, dbn.OtherSchemaError):
                yield [each.name], self._read_table(each)

    @contextlib.contextmanager
    def _passing_over(self, *kinds: type[DataError]) -> Iterator[None]:
        """Such an error is raised only if no file has bars."""
        try:
            yield
        except kinds as error:
            self._passed_over.append(error)

    def _read_table(self, file: File) -> Rows | sheet.Sheet:
        if file.content.startswith(sheet.PARQUET):
            table = sheet.from_parquet([file], self._allowance)
        elif file.content.startswith(sheet.FEATHER):
            table = sheet.from_feather(file, self._allowance)
        else:
            chosen = parse_choices(self._options.columns)
            table = from_text(file, self._allowance, chosen, self._options.encoding)
        try:
            return read_table(table, self._options, self._symbology)
        except UnclearOrderError:  # It waits until all the files' dates have been seen.
            return table


def _batches(files: Iterable[File]) -> Iterator[list[File]]:
    """Neighbours of one layout, in amounts that bound the memory that parsing takes."""
    for layout, alike in itertools.groupby(files, _layout):
        batch, size = list[File](), 0
        for file in alike:
            batch.append(file)
            size += 0 if dbn.is_dbn(file.content) else len(file.content)  # It needs no parsing.
            if layout is None or size >= _BATCH_BYTES or len(batch) == _BATCH_FILES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


def _layout(file: File) -> Hashable | None:
    """What files must share to be read together, or None for one that is read alone."""
    if len(file.content) > _BATCH_BYTES // 4 or file.content.startswith((ZIP, sheet.FEATHER)):
        return None
    if file.content.startswith(sheet.PARQUET):
        return sheet.PARQUET
    if dbn.is_dbn(file.content):
        return dbn.request_of(file)
    heading = joining.heading_of(file)
    # Without a header, only their names suggest that files come from one source.
    return re.sub(r"\d", "", file.name) if heading == b"" else heading


def _follow_each_other(
    numbers: Shaped[np.ndarray, " rows"], times: Shaped[np.ndarray, " rows"]
) -> bool:
    """Whether each file begins after the one before it ends, so that none can repeat a trade."""
    is_next = numbers[1:] != numbers[:-1]
    return bool(np.where(is_next, times[1:] > times[:-1], times[1:] >= times[:-1]).all())


def _reporting(entries: Sequence[Entry]) -> Iterator[Entry]:
    said = time.monotonic()
    if len(entries) >= _MANY_FILES:
        print(f"Reading {len(entries):,} files.", file=sys.stderr, flush=True)
    for done, entry in enumerate(entries):
        if time.monotonic() - said > _SECONDS_BETWEEN_LINES:
            said = time.monotonic()
            print(f"Read {done:,} of {len(entries):,} files.", file=sys.stderr, flush=True)
        yield entry


def _degraded_days(file: File) -> list[str]:
    try:
        days = json.loads(file.content)
        return [str(day["date"]) for day in days if day["condition"] == "degraded"]
    except (ValueError, KeyError, TypeError):
        warn(f"{file.name} is not Databento's list of conditions, so it is not read.")
        return []


def warn_of_degraded(days: Sequence[str], times: Shaped[np.ndarray, " rows"]) -> None:
    first, last = np.datetime_as_string(times[[0, -1]], "D")
    if days := sorted({day for day in days if first <= day <= last}):
        more = f" and {len(days) - 10:,} more" if len(days) > 10 else ""
        warn(
            f"{CONDITION} marks {', '.join(days[:10])}{more} as degraded: bars may be missing or"
            " wrong there."
        )
