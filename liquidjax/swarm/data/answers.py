"""A table's labels or targets: whose each is, and at which step. Both are called answers here."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from liquidjax.errors import ConfigError, DataError, check_choice, warn
from liquidjax.swarm.data import columns
from liquidjax.swarm.data.columns import Block, Column, listed

Rows = Int[np.ndarray, " rows"]


class Answers(NamedTuple):
    """The labels or targets that were given.

    Attributes:
        frame: A row for each of the table's, or for each id.
        is_by_row: Which of those it is.
        repeats: Whether a column had each id's one answer in all its rows, so may be each step's.
    """

    frame: pd.DataFrame
    is_by_row: bool = False
    repeats: bool = False


def by_row(table: pd.DataFrame, given: Any, id: Hashable, noun: str) -> pd.DataFrame | None:
    """The answers, if they were given with one for each of the table's rows."""
    if given is None or isinstance(given, dict):
        return None
    if not isinstance(given, pd.Series | pd.DataFrame):
        names = given if isinstance(given, list) else [given]
        for name in names or [None]:
            columns.check_has(table, name, f"{noun}s=, which takes a name or a Series by id")
        return table[names]
    frame = _as_frame(given, noun)
    if frame.index.name == id or id in frame.columns:
        return None
    if frame.index.equals(table.index):
        return frame
    # It may be a column of a larger table, of which this one is a part.
    is_part = frame.index.is_unique and table.index.isin(frame.index).all()
    if is_part and frame.columns.isin(table.columns).all():
        own = frame.loc[table.index]
        return own if own.equals(table[frame.columns]) else None
    return None


def read(
    given: Any, rows: pd.DataFrame | None, noun: str, sequence: Rows, ids: pd.Index, per: str | None
) -> Answers:
    """From what was `given`, or from its `rows` if it has one for each of the sorted table's."""
    if per is not None:
        check_choice("per", per, ("sequence", "step"))
    if given is None:
        return Answers(pd.DataFrame(index=ids))
    if rows is None:
        if per == "step":
            raise ConfigError(f"For a {noun} at each step, give the name of the table's column.")
        found = Answers(by_id(given, ids, noun))
    elif per == "step" or not _is_one_a_sequence(rows, sequence, ids, per):
        return Answers(rows, is_by_row=True)
    else:
        repeats = per is None and bool(rows.notna().all(axis=None))
        found = Answers(rows.groupby(sequence).last(), repeats=repeats)
    if (is_blank := found.frame.isna().all(axis=1).to_numpy()).any():
        raise DataError(f"There is no {noun} for the id {listed(ids[is_blank])}. Drop its rows.")
    return found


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


def by_id(given: Any, ids: pd.Index, noun: str) -> pd.DataFrame:
    """The row for each of `ids`. They are its index, or one of its columns."""
    frame = _as_frame(given, noun)
    frame = frame.set_index(ids.name) if ids.name in frame.columns else frame
    if (twice := frame.index.duplicated()).any():
        raise DataError(
            f"There is more than one {noun} for the id {listed(frame.index[twice].unique())}."
        )
    if (is_absent := ~ids.isin(frame.index)).any():
        raise DataError(
            f"There is no {noun} for the id {listed(ids[is_absent])}. They must be indexed by"
            f" {ids.name!r}, and their index has {listed(frame.index, 3)}."
        )
    is_counted = frame.index.name is None and frame.index.isin(range(len(frame))).all()
    if is_counted and len(frame) > len(ids):
        warn(
            f"The {noun}s' index has no name and counts from 0, as rows do. It is taken to hold"
            f" the ids. If it does, name it {ids.name!r}."
        )
    return frame.reindex(ids)


def _as_frame(given: Any, noun: str) -> pd.DataFrame:
    given = pd.Series(given) if isinstance(given, dict) else given
    if isinstance(given, pd.Series):
        return given.to_frame(noun if given.name is None else given.name)
    if not isinstance(given, pd.DataFrame):
        raise DataError(f"Each id's {noun} must be in a DataFrame; got {type(given).__name__}.")
    return given


def without(inputs: pd.DataFrame, answers: pd.DataFrame, are_labels: bool) -> pd.DataFrame:
    """`inputs` without any column that holds the answer of its name. Their rows are in step."""
    for name in (shared := inputs.columns.intersection(answers.columns)):
        is_known = inputs[name].notna().to_numpy() & answers[name].notna().to_numpy()
        own, answer = (frame[name][is_known] for frame in (inputs, answers))
        if are_labels:  # They may be written in another way, as "yes" for True.
            own, answer = pd.factorize(own)[0], pd.factorize(answer)[0]
        if not np.array_equal(own, answer):
            raise DataError(
                f"The column {name!r} has the name of what is to be predicted, but other values."
                " Drop it if it gives the answer away. If it is an input, rename one of the two."
            )
    return inputs.drop(columns=shared)


def ends_step(
    answers: pd.DataFrame, bins: Rows, elapsed: Float[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Whether each row is the last at the time of its bin's last answer, in any column."""
    times = pd.DataFrame(np.where(answers.notna(), elapsed[:, None], np.nan))
    is_then = (times.groupby(bins).transform("max").to_numpy() == elapsed[:, None]).any(axis=1)
    return is_then & np.append(np.diff(elapsed) != 0, True)


def of_steps(
    answers: pd.DataFrame, step_of: Rows, elapsed: Float[np.ndarray, " rows"]
) -> pd.DataFrame:
    """Those at each step's last time. An earlier one would be told from later readings."""
    is_last = elapsed == pd.Series(elapsed).groupby(step_of).transform("max").to_numpy()
    by_step = answers[is_last].groupby(step_of[is_last])
    if (differs := (by_step.nunique() > 1).any()).any():
        raise DataError(
            f"{listed(answers.columns[differs])} differs between rows of one id and one time."
        )
    return by_step.last()


def as_block(answers: pd.DataFrame, are_labels: bool) -> tuple[Block, tuple[Column, ...]]:
    """The targets as numbers; and of several labels, the values that count as false."""
    if not len(answers.columns):
        return Block((), np.zeros((len(answers), 0))), ()
    columns.check_names(answers)
    if are_labels and len(answers.columns) == 1:
        return columns.read_label(*next(answers.items())), ()
    if are_labels:
        blocks, negatives = zip(*(_yes_or_no(*own) for own in answers.items()), strict=True)
        return Block.joined(blocks), sum(negatives, ())
    block = columns.read_frame(answers)
    if text := [column.name for column in block.columns if column.category is not None]:
        raise DataError(f"The target {text[0]!r} holds categories. For classes, give labels=.")
    return block, ()


def _yes_or_no(name: Hashable, values: pd.Series) -> tuple[Block, tuple[Column, ...]]:
    if values.dropna().isin([0, 1, False, True]).all():
        return columns.read_column(name, values.astype(object)), ()
    categories, is_own = columns.indicators(name, values)
    if len(categories) > 2:
        raise DataError(
            f"Each of several labels must have two values, and {name!r} has {len(categories)}. Make"
            " it a column for each, as pd.get_dummies does, or give it a model of its own."
        )
    return Block(categories[-1:], is_own[:, -1:]), categories[:-1]
