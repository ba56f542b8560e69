"""Reads a table of events, long or wide, into sequences of steps."""

import datetime
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from liquidjax.errors import ConfigError, DataError, check_choice, check_number
from liquidjax.swarm.data import columns
from liquidjax.swarm.data.arrays import Arrays
from liquidjax.swarm.data.columns import Block, listed
from liquidjax.swarm.data.schema import Schema

Rows = Int[np.ndarray, " rows"]

_NEARLY = 1e-6  # Of a bin. A time that rounding left so far short of one is in it.


class Roles(NamedTuple):
    """The names of a table's columns that are no inputs themselves."""

    id: Hashable
    time: Hashable | None
    channel: Hashable | None
    value: Hashable | None


class Read(NamedTuple):
    """A table's sequences, with each one's id and each step's time."""

    arrays: Arrays
    schema: Schema
    ids: pd.Index
    times: pd.Index | None


def read(
    table: pd.DataFrame,
    roles: Roles,
    answers: Any,
    are_labels: bool,
    static: pd.DataFrame | None,
    step: Any,
    per: str | None,
) -> Read:
    """What `Sequences.from_table` does. The `answers` are its labels or its targets, if any."""
    table = _checked(table, roles)
    sequence, ids = pd.factorize(table[roles.id], sort=True)
    ids = pd.Index(ids, name=roles.id)
    stamps, clock = _stamps(table, roles.time)
    order = np.lexsort((stamps, sequence))
    table, sequence, stamps = table.iloc[order], sequence[order], stamps[order]
    elapsed = _since_start(stamps, sequence)
    width = _width(step, clock)

    noun = "label" if are_labels else "target"
    answers, is_by_step = _answers(table, answers, noun, sequence, ids, per)
    is_answered = answers.notna().any(axis=1).to_numpy() if is_by_step else None
    at = elapsed if width is None else width * np.floor(elapsed / width + _NEARLY)
    is_first = np.ones(len(table), bool)
    if width is not None or roles.channel is not None:
        is_first = _opens_step(sequence, at, elapsed, is_answered)
    step_of = is_first.cumsum() - 1
    if is_by_step:
        answers = answers.groupby(step_of).last()

    taken = {*roles, *answers.columns}  # So that a label cannot be an input too.
    events = list(_events(table, roles, step_of))
    others = _others(table, static, taken, step_of, ids, sequence[is_first])
    x = _joined([*events, *others])
    y = _targets(answers, are_labels)

    dt = np.diff(at[is_first], prepend=0).clip(min=0)  # A sequence starts at zero.
    arrays = Arrays.ragged(
        np.bincount(sequence[is_first]),
        x=x.values,
        dt=dt if clock else None,
        y=y.values,
        has_step_targets=is_by_step,
    )
    several = "binary_cross_entropy" if len(answers.columns) > 1 else "cross_entropy"
    schema = Schema(
        channels=x.columns,
        targets=y.columns,
        events=tuple(block.columns[0].name for block in events),
        clock=clock,
        step=width,
        is_table=True,
        loss=several if are_labels else "mse",
        target_size=len(y.columns),
        has_step_targets=is_by_step,
    )
    is_last = np.roll(is_first, -1)
    return Read(arrays, schema, ids, pd.Index(table[roles.time][is_last]) if clock else None)


def _checked(table: pd.DataFrame, roles: Roles) -> pd.DataFrame:
    """With a column for each level of its index that has a role."""
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"The table must be a pandas DataFrame; got {type(table).__name__}.")
    if roles.channel is None and roles.value is not None:
        raise ConfigError("value= needs channel=, the column that says what each value is of.")
    if roles.channel is not None and roles.time is None:
        raise ConfigError("channel= needs time=, which says what was read together.")
    levels = [n for n in roles if n is not None and n in table.index.names and n not in table]
    table = table.reset_index(levels) if levels else table
    columns.check_names(table)
    for role, name in roles._asdict().items():
        if name is not None or role == "id":
            _check_has(table, name, f"{role}=")
            if role != "value" and (is_blank := table[name].isna()).any():
                raise DataError(
                    f"The column {name!r} is empty in {is_blank.sum():,} rows, first in row"
                    f" {is_blank.to_numpy().argmax():,}. Fill those in, or drop them."
                )
    if table.empty:
        raise DataError("The table has no rows.")
    columns.check_spelling(roles.id, table[roles.id], has_case=True)
    if roles.channel is not None:
        columns.check_spelling(roles.channel, table[roles.channel])
    return table


def _check_has(table: pd.DataFrame, name: Any, argument: str) -> None:
    if not isinstance(name, Hashable) or name not in table.columns:
        shown = repr(name) if isinstance(name, Hashable) else f"named by a {type(name).__name__}"
        raise DataError(
            f"The table has no column {shown}, for {argument}. It has {listed(table.columns, 12)}."
        )


def _stamps(table: pd.DataFrame, name: Hashable | None) -> tuple[np.ndarray, str | None]:
    """Each row's time as numbers or durations, and which of those they are."""
    if name is None:
        return np.zeros(len(table)), None
    times = table[name]
    if isinstance(times.dtype, pd.CategoricalDtype | pd.PeriodDtype):
        is_period = isinstance(times.dtype, pd.PeriodDtype)
        times = times.dt.to_timestamp() if is_period else times.astype(times.cat.categories.dtype)
    if times.dtype.kind in "iu":  # As floats, a count of nanoseconds would be rounded.
        return times.to_numpy(np.int64), "number"
    if times.dtype.kind == "f":
        return np.asarray(columns.as_numbers(name, times)), "number"
    if columns.is_duration(times):
        return pd.to_timedelta(times).to_numpy(), "duration"
    dates = pd.to_datetime(times, utc=True, format="ISO8601", errors="coerce")
    if dates.isna().any():
        raise DataError(
            f"The times in {name!r} must be numbers, dates or durations, and"
            f" {times[dates.isna()].iloc[0]!r} is none. Convert them with pd.to_numeric,"
            " pd.to_timedelta, or pd.to_datetime and its format=."
        )
    return (dates - dates.iloc[0]).to_numpy(), "duration"


def _since_start(stamps: np.ndarray, sequence: Rows) -> Float[np.ndarray, " rows"]:
    first = sequence.searchsorted(sequence)
    return columns.as_floats("time", stamps - stamps[first])


def _width(step: Any, clock: str | None) -> float | None:
    if step is None:
        return None
    if clock is None:
        raise ConfigError("step= bins the times, so it needs time=.")
    if isinstance(step, str | datetime.timedelta | np.timedelta64) != (clock == "duration"):
        wanted = 'a duration, such as "1h"' if clock == "duration" else "a number in their unit"
        raise ConfigError(f"For these times, step must be {wanted}; got {step!r}.")
    try:
        width = pd.Timedelta(step) / pd.Timedelta(seconds=1) if clock == "duration" else step
    except ValueError as error:
        raise ConfigError(f'step must be a duration, such as "1h"; got {step!r}.') from error
    check_number("step", width, above=0)
    return float(width)


def _opens_step(
    sequence: Rows,
    at: Float[np.ndarray, " rows"],
    elapsed: Float[np.ndarray, " rows"],
    is_answered: Bool[np.ndarray, " rows"] | None,
) -> Bool[np.ndarray, " rows"]:
    """Whether each row is its step's first. No step has a reading from after its own answer."""
    is_first = np.append(True, (np.diff(sequence) != 0) | (np.diff(at) != 0))
    if is_answered is None:
        return is_first
    answered_at = pd.Series(elapsed).where(is_answered).groupby(is_first.cumsum()).transform("max")
    is_late = elapsed > answered_at.to_numpy()
    return is_first | (is_late & ~np.roll(is_late, 1))


def _answers(
    table: pd.DataFrame, given: Any, noun: str, sequence: Rows, ids: pd.Index, per: str | None
) -> tuple[pd.DataFrame, bool]:
    """The labels or targets, and whether they have a row for each of the table's or for each id."""
    if per is not None:
        check_choice("per", per, ("sequence", "step"))
    if given is None:
        return pd.DataFrame(index=ids), False
    if isinstance(given, pd.Series | pd.DataFrame | dict):
        if per == "step":
            raise ConfigError(f"For a {noun} at each step, give the name of the table's column.")
        answers = _by_id(given, ids, noun)
    else:
        names = given if isinstance(given, list) else [given]
        for name in names or [None]:
            _check_has(table, name, f"{noun}s=, which takes a name or a Series by id")
        answers = table[names]
        if per == "step" or not _is_one_a_sequence(answers, sequence, ids, per):
            return answers, True
        answers = answers.groupby(sequence).last()
    if (is_blank := answers.isna().all(axis=1).to_numpy()).any():
        raise DataError(f"There is no {noun} for the id {listed(ids[is_blank])}. Drop its rows.")
    return answers, False


def _is_one_a_sequence(
    answers: pd.DataFrame, sequence: Rows, ids: pd.Index, per: str | None
) -> bool:
    by_sequence = answers.groupby(sequence)
    if (changes := (by_sequence.nunique() > 1).any(axis=1).to_numpy()).any():
        if per == "sequence":
            raise DataError(f"{listed(answers)} changes within the id {listed(ids[changes])}.")
        return False
    is_at_end = by_sequence.tail(1).notna().to_numpy() == (by_sequence.count() > 0).to_numpy()
    if per is None and not is_at_end.all():
        raise DataError(
            f"{listed(answers)} has one value for each id, but not in its last row. Give"
            ' per="sequence" if it may be told from all the rows, or per="step" if only from those'
            " up to its own."
        )
    return True


def _by_id(given: pd.Series | pd.DataFrame | dict, ids: pd.Index, noun: str) -> pd.DataFrame:
    """The row for each of `ids`. They are its index, or one of its columns."""
    given = pd.Series(given) if isinstance(given, dict) else given
    if isinstance(given, pd.Series):
        given = given.to_frame(noun if given.name is None else given.name)
    if not isinstance(given, pd.DataFrame):
        raise DataError(f"Each id's {noun} must be in a DataFrame; got {type(given).__name__}.")
    frame = given.set_index(ids.name) if ids.name in given.columns else given
    if (twice := frame.index.duplicated()).any():
        raise DataError(
            f"There is more than one {noun} for the id {listed(frame.index[twice].unique())}."
        )
    if (is_absent := ~ids.isin(frame.index)).any():
        raise DataError(
            f"There is no {noun} for the id {listed(ids[is_absent])}. They must be indexed by"
            f" {ids.name!r}, and their index has {listed(frame.index, 3)}."
        )
    if (
        isinstance(frame.index, pd.RangeIndex)
        and frame.index.name is None
        and len(frame) > len(ids)
    ):
        raise DataError(
            f"There are {len(frame):,} {noun}s for {len(ids):,} ids, and they are numbered by row."
            f" Index them by {ids.name!r}, or give the name of the table's column."
        )
    return frame.reindex(ids)


def _targets(answers: pd.DataFrame, are_labels: bool) -> Block:
    if not len(answers.columns):
        return Block((), np.zeros((len(answers), 0)))
    if are_labels:
        return columns.read_labels(answers)
    block = columns.read_frame(answers)
    if text := [column.name for column in block.columns if column.category is not None]:
        raise DataError(f"The target {text[0]!r} holds categories. For classes, give labels=.")
    return block


def _events(table: pd.DataFrame, roles: Roles, step_of: Rows) -> Iterator[Block]:
    """Each channel of a long table. Without values, an event is a reading of 1."""
    if roles.channel is None:
        return
    values = pd.Series(np.ones(len(table))) if roles.value is None else table[roles.value]
    if isinstance(values.dtype, pd.CategoricalDtype):  # That says nothing of any one channel.
        values = values.astype(object)
    rows_of = table.groupby(roles.channel, observed=True).indices
    for name, rows in sorted(rows_of.items(), key=lambda item: str(item[0])):
        block = columns.read_column(columns.plain(name), values.iloc[rows])
        yield _step_means(block, step_of[rows], step_of[-1] + 1)


def _others(
    table: pd.DataFrame,
    static: pd.DataFrame | None,
    taken: set[Hashable],
    step_of: Rows,
    ids: pd.Index,
    sequence_of_step: Int[np.ndarray, " steps"],
) -> Iterator[Block]:
    """Each column without a role, of the table and then of `static`."""
    for name in (name for name in table if name not in taken):
        yield _step_means(columns.read_column(name, table[name]), step_of, step_of[-1] + 1)
    if static is not None:
        static = _by_id(static, ids, "static row")
        for name in (name for name in static if name not in taken):
            own, values = columns.read_column(name, static[name])
            yield Block(own, values[sequence_of_step])


def _step_means(block: Block, step_of: Rows, steps: int) -> Block:
    """The mean of each step's readings, or NaN where it has none."""
    is_read = ~np.isnan(block.values[:, 0])
    step_of, values = step_of[is_read], block.values[is_read]
    sums = np.stack([np.bincount(step_of, column, steps) for column in values.T], axis=1)
    with np.errstate(invalid="ignore"):
        return Block(block.columns, sums / np.bincount(step_of, minlength=steps)[:, None])


def _joined(inputs: list[Block]) -> Block:
    if not inputs:
        raise DataError("The table has no inputs: each of its columns has another role.")
    names = pd.Index([block.columns[0].name for block in inputs])
    if names.has_duplicates:
        raise DataError(f"Two inputs are called {names[names.duplicated()][0]!r}. Rename one.")
    return Block.joined(inputs)
