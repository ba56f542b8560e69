"""Reads arrays of sequences: rectangular ones, lists of unlike lengths, and one long series."""

import contextlib
import numbers
from typing import Any

import numpy as np
import pandas as pd
import psutil
from jaxtyping import Float, Int

from liquidjax.errors import DataError, check_number
from liquidjax.swarm.data import columns
from liquidjax.swarm.data.arrays import Arrays
from liquidjax.swarm.data.columns import Column, as_floats

MOST_CLASSES = 100_000

Names = tuple[Column, ...] | None


def is_ragged(values: Any) -> bool:
    """Whether this is a list of sequences of unlike lengths."""
    is_list = isinstance(values, list | tuple | pd.Series)
    is_list |= isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    if not is_list:
        return False
    parts = (own for own in values if hasattr(own, "__len__") and not isinstance(own, str | bytes))
    return len(set(map(len, parts))) > 1


def read_sequences(x: Any, y: Any, dt: Any, mask: Any, weight: Any) -> tuple[Arrays, Names, Names]:
    """What `Sequences` takes, with the names of its channels and of its targets, if any."""
    if isinstance(x, pd.DataFrame):
        raise DataError("x is one table. Make its sequences with Sequences.from_table or windows.")
    is_frames = _is_list_of(x, pd.DataFrame)
    if is_frames:
        given = {"y": y, "dt": dt, "mask": mask, "weight": weight}
        y, dt, mask, weight = (_each_in_order_of(x, *own) for own in given.items())
    if is_frames or is_ragged(x):
        lengths = np.array([len(own) for own in x])
        if not lengths.all():
            raise DataError(f"Sequence {lengths.argmin()} of x has no steps.")
        channels, rows = read_rows("x", _stacked_frames(x) if is_frames else _rows("x", x, lengths))
    else:
        x, channels = as_floats("x", x), None
        if x.ndim != 3 or not x.size:
            raise DataError(f"x must have shape [n, time, features], none zero; got {x.shape}.")
        lengths, rows = np.full(len(x), x.shape[1]), x.reshape(-1, x.shape[2])

    targets, y, has_step_targets = _targets(y, lengths)
    visible = _column("mask", mask, lengths)
    arrays: dict[str, Any] = {
        "x": rows,
        "dt": _column("dt", dt, lengths),
        "mask": None if visible is None else np.nan_to_num(visible) != 0,
        "y": y,
        "weight": _column("weight", weight, lengths)
        if has_step_targets
        else column("weight", weight, len(y)),
        "has_step_targets": has_step_targets,
    }
    if np.ptp(lengths):
        return Arrays.ragged(lengths, **arrays), channels, targets
    return Arrays.dense(len(lengths), int(lengths[0]), **arrays), channels, targets


def read_rows(name: str, values: Any) -> tuple[Names, Float[np.ndarray, "rows columns"]]:
    """Rows of numbers, with their columns' names if they have any."""
    if isinstance(values, pd.Series) and values.name is not None:
        values = values.to_frame()
    if isinstance(values, pd.DataFrame) and not isinstance(values.columns, pd.RangeIndex):
        return columns.read_frame(values)
    rows = as_floats(name, values)
    if rows.ndim not in (1, 2) or not rows.size:
        raise DataError(f"{name} must have shape [rows, columns], none zero; got {rows.shape}.")
    return None, rows.reshape(len(rows), -1)


def column(name: str, values: Any, count: int) -> Float[np.ndarray, " count"] | None:
    if values is None:
        return None
    if (array := as_floats(name, values)).shape != (count,):
        raise DataError(f"{name} must have shape {(count,)}; got {array.shape}.")
    return array


def in_order_of(x: Any, name: str, values: Any) -> Any:
    """`values` in the order of `x`'s index, if both are pandas objects."""
    kinds = pd.Series | pd.DataFrame
    if not (isinstance(x, kinds) and isinstance(values, kinds)) or x.index.equals(values.index):
        return values
    unmatched = x.index.symmetric_difference(values.index, sort=False)
    if len(unmatched) or x.index.has_duplicates or values.index.has_duplicates:
        where = f"only one has {columns.listed(unmatched, 2)}" if len(unmatched) else "it repeats"
        raise DataError(
            f"x and {name} differ in their index, and {where}. Keep the rows that they share, as"
            f' x.align({name}, "inner", axis=0) does. To pair them by place, use .to_numpy().'
        )
    return values.reindex(x.index)


def _is_list_of(values: Any, kind: Any) -> bool:
    return isinstance(values, list | tuple) and {isinstance(own, kind) for own in values} == {True}


def _each_in_order_of(frames: Any, name: str, values: Any) -> Any:
    if not _is_list_of(values, pd.Series | pd.DataFrame) or len(values) != len(frames):
        return values
    return [in_order_of(frame, name, own) for frame, own in zip(frames, values, strict=True)]


def _stacked_frames(frames: Any) -> pd.DataFrame:
    for number, frame in enumerate(frames):
        if len(odd := frame.columns.symmetric_difference(frames[0].columns)):
            raise DataError(f"Only one of sequences 0 and {number} has the column {odd[0]!r}.")
    return pd.concat(frames)


def _rows(
    name: str, values: Any, lengths: Int[np.ndarray, " n"]
) -> Float[np.ndarray, "rows *each"]:
    """Every sequence's steps, end to end."""
    if not np.ptp(lengths):
        array, shape = as_floats(name, values), (len(lengths), int(lengths[0]))
        if array.shape[:2] != shape:
            raise DataError(f"{name} must have shape {shape}; got {array.shape}.")
        return array.reshape(-1, *array.shape[2:])
    parts = [as_floats(name, own) for own in values] if is_ragged(values) else []
    if [part.shape[:1] for part in parts] != [(length,) for length in lengths]:
        raise DataError(f"{name} must be a list, with an array as long as each sequence of x.")
    if len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise DataError(f"The steps of {name} must all have one shape; got {sorted(shapes)}.")
    return np.concatenate(parts)


def _column(name: str, values: Any, lengths: Int[np.ndarray, " n"]) -> np.ndarray | None:
    if values is not None and (rows := _rows(name, values, lengths)).ndim > 1:
        raise DataError(f"{name} must have shape [n, time], with one number for each step.")
    return None if values is None else rows


def _targets(y: Any, lengths: Int[np.ndarray, " n"]) -> tuple[Names, np.ndarray, bool]:
    """Their names, their rows, and whether each step has one."""
    count = len(lengths)
    if y is None:
        return (), np.zeros((count, 0)), False
    if _is_list_of(y, pd.DataFrame) and list(map(len, y)) == list(lengths):
        return *read_rows("y", _stacked_frames(y)), True
    if is_ragged(y) or (_is_list_of(y, pd.Series) and list(map(len, y)) == list(lengths)):
        return *read_rows("y", _rows("y", y, lengths)), True
    names, y = read_rows("y", y) if isinstance(y, pd.DataFrame) else (None, as_floats("y", y))
    has_step_targets = y.ndim == 3 and not np.ptp(lengths) and y.shape[1] == lengths[0]
    if y.shape[:1] != (count,) or not y.size or not (has_step_targets or y.ndim < 3):
        steps = "time" if np.ptp(lengths) else lengths[0]
        raise DataError(
            f"y must have shape [{count}, {steps}, outputs], [{count}, outputs] or [{count}];"
            f" got {y.shape}."
        )
    return names, y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1), bool(has_step_targets)


def numbered_labels(labels: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """Labels as one column of numbers, and the classes that they stand for if they were text."""
    parts = list(map(_label_array, labels)) if is_ragged(labels) else None
    flat, classes = _label_array(labels) if parts is None else np.ma.concatenate(parts), None
    each = pd.Series(flat.ravel().tolist(), dtype=object) if flat.dtype.kind in "OUS" else None
    if each is not None and not all(isinstance(value, numbers.Number) for value in each.dropna()):
        own, is_own = columns.read_label("label", each)
        flat = (is_own @ np.arange(len(own))).reshape(flat.shape)
        classes = tuple(column.category for column in own)
    codes = as_floats("labels", flat)
    if codes.ndim not in (1, 2):
        raise DataError(f"labels must have shape [n] or [n, time]; got {codes.shape}.")
    if parts is None:
        return codes[..., None], classes
    return np.split(codes, np.cumsum(list(map(len, parts)))[:-1]), classes


def _label_array(labels: Any) -> np.ma.MaskedArray:
    """NumPy would make "nan" of a NaN in a list of text."""
    array = np.ma.asanyarray(labels)
    return np.ma.asanyarray(labels, object) if array.dtype.kind in "US" else array


def class_count(used: Float[np.ndarray, "labels 1"], count: int | None) -> int:
    """The number of classes, after checking every label that is used."""
    if used.max() >= MOST_CLASSES:
        raise DataError(
            f"A label is {used.max():g}, and there can be at most {MOST_CLASSES:,} classes."
            " Number them from 0, as np.unique(labels, return_inverse=True) does."
        )
    count = max(2, int(used.max()) + 1) if count is None else count
    check_number("count", count, whole=True, at_least=2, below=MOST_CLASSES + 1)
    if (wrong := (used % 1 != 0) | (used < 0) | (used >= count)).any():
        raise DataError(
            f"labels must be whole numbers from 0 to {count - 1}; got {used[wrong][0]:g}."
        )
    return count


def one_hot(labels: Float[np.ndarray, "*n"], count: int) -> Float[np.ndarray, "*n count"]:
    needed = 4 * labels.size * count
    with contextlib.suppress(MemoryError):
        if needed <= psutil.virtual_memory().total:
            rows = np.empty((*labels.shape, count), np.float32)
            return np.equal(labels[..., None], np.arange(count), out=rows)
    raise DataError(
        f"{labels.size:,} labels of {count:,} classes take {needed / 1e9:,.1f} GB as one-hot rows,"
        " more than there is memory for. Number the classes 0, 1, 2, … with no gaps, or use fewer."
    )


def window_starts(
    rows: range, length: int, stride: int, burn_in: int
) -> tuple[Int[np.ndarray, " n"], Int[np.ndarray, " n"]]:
    """Each window's first row, and how many of its first steps are not scored."""
    starts = np.arange(rows.start, rows.stop - length + 1, stride)
    unscored = np.full(len(starts), burn_in)
    if left_over := rows.stop - length - starts[-1]:
        starts = np.append(starts, rows.stop - length)
        unscored = np.append(unscored, max(burn_in, length - left_over))
    return starts, unscored
