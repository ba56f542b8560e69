"""Reads a table of events, long or wide, into sequences of steps."""

import contextlib
import datetime
import numbers
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.swarm.data import answers, columns
from liquidjax.swarm.data.arrays import Arrays
from liquidjax.swarm.data.columns import HAPPENED, Block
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
    given: Any,
    are_labels: bool,
    static: pd.DataFrame | None,
    step: Any,
    per: str | None,
) -> Read:
    """What `Sequences.from_table` does. Its labels or its targets are `given`, if there are any."""
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"The table must be a pandas DataFrame; got {type(table).__name__}.")
    noun = "label" if are_labels else "target"
    answered_rows = answers.by_row(table, given, roles.id, noun)
    table = _checked(table, roles)
    sequence, ids = pd.factorize(table[roles.id], sort=True)
    ids = pd.Index(ids, name=roles.id)
    stamps, clock = _stamps(table, roles.time)
    order = _in_order(sequence, stamps)
    table, sequence = table.iloc[order], sequence[order]
    answered_rows = None if answered_rows is None else answered_rows.iloc[order]
    found, is_by_step, repeats = answers.read(given, answered_rows, noun, sequence, ids, per)

    elapsed, width = _since_start(stamps[order], sequence), _width(step, clock)
    at = elapsed if width is None else width * np.floor(elapsed / width + _NEARLY)
    is_first = np.ones(len(table), bool)
    if width is not None or roles.channel is not None:
        is_first = np.append(True, (np.diff(sequence) != 0) | (np.diff(at) != 0))
    if is_by_step:  # No step may have a reading from after its own answer.
        is_first |= np.roll(answers.ends_step(found, is_first.cumsum(), elapsed), 1)
    step_of = is_first.cumsum() - 1

    others = table[[name for name in table if name not in roles]]
    others = answers.without(others, found if is_by_step else found.iloc[sequence], are_labels)
    events = list(_events(table, roles, step_of))
    inputs = [*events, *(_step_means(columns.read_column(*own), step_of) for own in others.items())]
    if static is not None:
        static = answers.by_id(static, ids, "static row")
        static = static if is_by_step else answers.without(static, found, are_labels)
        blocks = (columns.read_column(*own) for own in static.items())
        inputs += [Block(names, values[sequence[is_first]]) for names, values in blocks]
    x = _joined(inputs)
    found = answers.of_steps(found, step_of, elapsed) if is_by_step else found
    y, negatives = answers.as_block(found, are_labels)

    dt = np.diff(at[is_first], prepend=0).clip(min=0)  # A sequence starts at zero.
    arrays = Arrays.ragged(
        np.bincount(sequence[is_first]),
        x=x.values,
        dt=dt if clock else None,
        y=y.values,
        has_step_targets=is_by_step,
    )
    several = "binary_cross_entropy" if len(found.columns) > 1 else "cross_entropy"
    schema = Schema(
        channels=x.columns,
        targets=y.columns,
        negatives=negatives,
        repeats=repeats,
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
    if roles.channel is None and roles.value is not None:
        raise ConfigError("value= needs channel=, the column that says what each value is of.")
    if roles.channel is not None and roles.time is None:
        raise ConfigError("channel= needs time=, which says what was read together.")
    levels = [n for n in roles if n is not None and n in table.index.names and n not in table]
    table = table.reset_index(levels) if levels else table
    columns.check_names(table)
    for role, name in roles._asdict().items():
        if name is not None or role == "id":
            columns.check_has(table, name, f"{role}=")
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


def _stamps(table: pd.DataFrame, name: Hashable | None) -> tuple[np.ndarray, str | None]:
    """Each row's time as numbers or durations, and which of those they are."""
    if name is None:
        return np.zeros(len(table)), None
    times = table[name]
    if isinstance(times.dtype, pd.CategoricalDtype | pd.PeriodDtype):
        is_period = isinstance(times.dtype, pd.PeriodDtype)
        times = times.dt.to_timestamp() if is_period else times.astype(times.cat.categories.dtype)
    if times.dtype == object and isinstance(times.iloc[0], numbers.Number):
        times = pd.Series(columns.as_numbers(name, times))
    if times.dtype.kind in "iu":  # As floats, a count of nanoseconds would be rounded.
        return times.to_numpy(np.int64), "number"
    if times.dtype.kind == "f":
        return np.asarray(columns.as_numbers(name, times)), "number"
    if columns.is_duration(times):
        return pd.to_timedelta(times).to_numpy(), "duration"
    dates = pd.to_datetime(times, utc=True, format="ISO8601", errors="coerce")
    # Digits alone could be read as a year.
    if (
        is_bad := dates.isna() | (isinstance(times.iloc[0], str) and times.iloc[0].isdigit())
    ).any():
        raise DataError(
            f"The times in {name!r} must be numbers, dates or durations, and it has the text"
            f" {times[is_bad].iloc[0]!r}. Convert them with pd.to_numeric,"
            " pd.to_timedelta, or pd.to_datetime and its format=."
        )
    return (dates - dates.iloc[0]).to_numpy(), "duration"


def _in_order(sequence: Rows, stamps: np.ndarray) -> Rows | slice:
    """The rows by sequence and then by time. Most tables come so, and need no sorting or copy."""
    is_later = sequence[1:] > sequence[:-1]
    is_later |= (sequence[1:] == sequence[:-1]) & (stamps[1:] >= stamps[:-1])
    return slice(None) if is_later.all() else np.lexsort((stamps, sequence))


def _since_start(stamps: np.ndarray, sequence: Rows) -> Float[np.ndarray, " rows"]:
    counts = np.bincount(sequence)
    first = np.repeat(counts.cumsum() - counts, counts)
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
        if isinstance(step, str) and not step[-1:].isalpha() and ":" not in step:
            raise ValueError("It has no unit.")
        width = pd.Timedelta(step) / pd.Timedelta(seconds=1) if clock == "duration" else step
    except ValueError as error:
        raise ConfigError(f'step must be a duration, such as "1h"; got {step!r}.') from error
    check_number("step", width, above=0)
    return float(width)


def _events(table: pd.DataFrame, roles: Roles, step_of: Rows) -> Iterator[Block]:
    """Each channel of a long table. Without values, an event is a reading of 1."""
    if roles.channel is None:
        return
    values = pd.Series(np.ones(len(table))) if roles.value is None else table[roles.value]
    rows_of = table.groupby(roles.channel, observed=True).indices
    for name, rows in sorted(rows_of.items(), key=lambda item: str(item[0])):
        blocks = [columns.read_column(columns.plain(name), _channel_values(values.iloc[rows]))]
        # A login has no amount, but it still happened.
        if roles.value is None or np.isnan(blocks[0].values).any():
            happened = blocks[0].columns[0]._replace(category=HAPPENED)
            blocks.append(Block((happened,), np.ones((len(rows), 1))))
        yield Block.joined(_step_means(block, step_of, rows) for block in blocks)


def _channel_values(values: pd.Series) -> pd.Series:
    """As numbers if they all are, since the column's type says little of any one channel."""
    if values.dtype.kind not in "OU":
        return values
    with contextlib.suppress(ValueError, TypeError):
        return pd.to_numeric(values.astype(object))
    return values


def _step_means(block: Block, step_of: Rows, rows: Any = slice(None)) -> Block:
    """The mean of each step's readings, or NaN where it has none. They are of those `rows`."""
    steps, step_of = step_of[-1] + 1, step_of[rows]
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
