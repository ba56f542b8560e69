"""Training data: equal-length sequences, kept as windows over one table of rows."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from liquidjax.errors import DataError, check_number
from liquidjax.networks import Steps

MOST_CLASSES = 100_000
_MOST_PADDING = 2**18


class Batch(NamedTuple):
    """Some sequences, time first. With one label a sequence, `y` and `weight` have one step."""

    x: Float[Array, "time tile features"]
    dt: Float[Array, "time tile"] | None
    mask: Bool[Array, "time tile"] | None
    y: Float[Array, "labels tile outputs"]
    weight: Float[Array, "labels tile"]


class Arrays(NamedTuple):
    """The arrays behind `Sequences`: rows, and the windows over them. A pytree."""

    x: Float[Array, "rows features"]
    dt: Float[Array, " rows"] | None
    mask: Bool[Array, " rows"] | None
    y: Float[Array, "label_rows outputs"]
    weight: Float[Array, " label_rows"] | None
    starts: Int[Array, " n"]  # Each window's first row.
    unscored: Int[Array, " n"]  # How many of its first steps have no target.
    steps: Int[Array, " time"]  # 0, 1, 2, ...: carries the window's length as a shape.

    def gather(self, index: Int[Array, " tile"], live: Bool[Array, " tile"]) -> Batch:
        """The sequences at `index`; those that are not `live` get no weight."""
        rows = self.steps[:, None] + self.starts[index][None, :]
        mask = None if self.mask is None else self.mask[rows]
        scored = (self.steps[:, None] >= self.unscored[index][None, :]) & live[None, :]
        scored = scored if mask is None else scored & mask
        labels = rows
        if len(self.y) != len(self.x):
            labels, scored = index[None, :], scored.any(axis=0, keepdims=True)
        weight = jnp.where(scored, 1 if self.weight is None else self.weight[labels], 0)
        y = jnp.where(weight[..., None] > 0, self.y[labels], 0)
        dt = None if self.dt is None else self.dt[rows]
        return Batch(self.x[rows], dt, mask, y, weight.astype(y.dtype))


class Sequences:
    """Inputs and targets for `evaluate`.

    Args:
        x: Inputs, `[n, time, features]`.
        y: Targets, `[n, time, outputs]`; or `[n, outputs]`, read from the last visible step.
            NaN marks a missing value, which no loss counts.
        dt: The time since each step's predecessor, `[n, time]`. Default: 1.
        mask: False where a step is hidden, `[n, time]`. A hidden step holds the state, has no
            target, and may contain NaN.
        weight: Each target's weight in the loss, shaped as `y` without its last axis. Zero
            excludes a target, which may then be NaN.
    """

    arrays: Arrays
    loss = "mse"  # The loss that these targets call for.
    is_one_series = False  # Whether the sequences are windows of it, in order.

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike,
        dt: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        weight: ArrayLike | None = None,
    ) -> None:
        x, y = as_floats("x", x), as_floats("y", y)
        if x.ndim != 3 or not x.size:
            raise DataError(f"x must have shape [n, time, features], none zero; got {x.shape}.")
        count, length = steps = x.shape[:2]
        if y.shape[:-1] not in (steps, (count,)) or not y.size:
            raise DataError(
                f"y must have shape [{count}, {length}, outputs] or [{count}, outputs];"
                f" got {y.shape}."
            )
        visible = _column("mask", mask, steps)
        self._keep(
            x=x.reshape(-1, x.shape[-1]),
            dt=_column("dt", dt, steps),
            mask=None if visible is None else visible != 0,
            y=y.reshape(-1, y.shape[-1]),
            weight=_column("weight", weight, y.shape[:-1]),
            starts=np.arange(count, dtype=np.int32) * length,
            unscored=np.zeros(count, np.int32),
            steps=np.arange(length, dtype=np.int32),
        )

    @classmethod
    def classes(
        cls,
        x: ArrayLike,
        labels: ArrayLike,
        dt: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        weight: ArrayLike | None = None,
        *,
        count: int | None = None,
    ) -> "Sequences":
        """Makes sequences for classification under cross-entropy, with a logit for each class.

        Args:
            x, dt, mask: As for `Sequences`.
            labels: 0, 1, 2, …, for each step `[n, time]` or each sequence `[n]`. NaN marks a
                missing one, and any that is hidden or has no weight may be anything.
            weight: Each label's weight in the loss, shaped as `labels`.
            count: The number of classes, at most 100,000. Default: one more than the largest label.

        Returns:
            The sequences, with one-hot targets.
        """
        x, labels = as_floats("x", x), as_floats("labels", labels)
        if labels.shape not in (x.shape[:1], x.shape[:2]):
            raise DataError(f"labels must have shape [n] or [n, time]; got {labels.shape}.")
        numbered = cls(x, labels[..., None], dt, mask, weight)
        used = numbered.targets()
        if numbered.arrays.weight is not None:  # A missing label has none.
            weight = numbered.arrays.weight.reshape(labels.shape)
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
        self = cls(x, _one_hot(labels, count), dt, mask, weight)
        self.loss = "cross_entropy"
        return self

    @classmethod
    def windows(
        cls,
        x: ArrayLike,
        y: ArrayLike,
        length: int = 32,
        stride: int | None = None,
        burn_in: int | None = None,
        dt: ArrayLike | None = None,
    ) -> "Sequences":
        """Cuts one long series into windows. Floating-point arrays are not copied.

        If the stride leaves rows over, one more window ends at the last row and scores only those.

        Args:
            x: Inputs, `[rows, features]`.
            y: Targets, `[rows, outputs]` or `[rows]`.
            length: Steps a window.
            stride: Rows from one window to the next. Default: `length - burn_in`, which scores
                every row after the first burn-in exactly once.
            burn_in: First steps of each window that only warm the state. Default: `length // 8`.
            dt: The time since each row's predecessor, `[rows]`.

        Returns:
            A sequence for each window.
        """
        check_number("length", length, whole=True, at_least=1)
        burn_in = length // 8 if burn_in is None else burn_in
        check_number("burn_in", burn_in, whole=True, at_least=0, below=length)
        stride = length - burn_in if stride is None else stride
        check_number("stride", stride, whole=True, at_least=1)
        x, y = as_floats("x", x), as_floats("y", y)
        y = y[:, None] if y.ndim == 1 else y
        if x.ndim != 2 or y.ndim != 2 or len(x) != len(y) or not (x.shape[1] and y.shape[1]):
            raise DataError(
                f"x and y must have shapes [rows, features] and [rows, outputs];"
                f" got {x.shape} and {y.shape}."
            )
        if len(x) < length:
            raise DataError(f"A window of {length} steps needs {length} rows; got {len(x)}.")
        dt = _column("dt", dt, (len(x),))
        return cls.windows_by_part(x, y, dt, [(slice(0, len(x)), stride)], length, burn_in)[0]

    @classmethod
    def windows_by_part(
        cls,
        x: Float[np.ndarray, "rows features"],
        y: Float[np.ndarray, "rows outputs"],
        dt: Float[np.ndarray, " rows"] | None,
        parts: Sequence[tuple[slice, int]],
        length: int,
        burn_in: int,
        weight: Float[np.ndarray, " rows"] | None = None,
    ) -> tuple["Sequences", list[range]]:
        """Cuts several parts of one series into windows, which share one copy of it.

        Args:
            x, y, dt, length, burn_in: As for `windows`.
            parts: For each, its rows and its stride.
            weight: Each row's weight in the loss.

        Returns:
            All the windows, and which of them are each part's, as a `Fold` takes them.
        """
        first, stop = min(rows.start for rows, _ in parts), max(rows.stop for rows, _ in parts)
        cuts = [
            window_starts(range(rows.start - first, rows.stop - first), length, stride, burn_in)
            for rows, stride in parts
        ]
        ends = itertools.accumulate((len(starts) for starts, _ in cuts), initial=0)
        starts, unscored = map(np.concatenate, zip(*cuts, strict=True))
        rows = {"x": x, "y": y, "dt": dt, "weight": weight, "mask": None}
        self = cls.__new__(cls)
        self.is_one_series = True
        self._keep(
            **{name: array if array is None else array[first:stop] for name, array in rows.items()},
            starts=starts.astype(np.int32),
            unscored=unscored.astype(np.int32),
            steps=np.arange(length, dtype=np.int32),
        )
        return self, [range(*pair) for pair in itertools.pairwise(ends)]

    def __len__(self) -> int:
        return len(self.arrays.starts)

    def __repr__(self) -> str:
        return (
            f"Sequences({len(self)} of {self.length} steps,"
            f" {self.input_size} features, {self.output_size} outputs)"
        )

    @property
    def length(self) -> int:
        """The steps in each sequence. `len(sequences)` is how many sequences there are."""
        return len(self.arrays.steps)

    @property
    def input_size(self) -> int:
        """The features in each step."""
        return self.arrays.x.shape[1]

    @property
    def output_size(self) -> int:
        """The values in each target, or the number of classes."""
        return self.arrays.y.shape[1]

    @property
    def has_target_at_each_step(self) -> bool:
        """If not, each sequence has one."""
        return len(self.arrays.y) == len(self.arrays.x)

    @property
    def is_scored(self) -> Bool[np.ndarray, "n time"]:
        """Which steps of each sequence are past its burn-in."""
        return np.asarray(self.arrays.steps[None, :] >= self.arrays.unscored[:, None])

    def steps(self, sequences: slice) -> Steps:
        """The inputs of some of the sequences."""
        arrays = self.arrays
        rows = arrays.starts[sequences, None] + arrays.steps
        return jax.tree.map(lambda column: column[rows], Steps(arrays.x, arrays.dt, arrays.mask))

    def reordered(self, order: Int[np.ndarray, " n"]) -> "Sequences":
        """The same sequences, in another order."""
        other, names = copy.copy(self), ["starts", "unscored"]
        if not self.has_target_at_each_step:
            names += ["y"] if self.arrays.weight is None else ["y", "weight"]
            other._scored = self._scored[order]
        other.arrays = self.arrays._replace(**{n: getattr(self.arrays, n)[order] for n in names})
        return other

    def scaled(self, scale: Callable[[Any], Any]) -> "Sequences":
        """The same sequences, with `scale` applied to their inputs."""
        other = copy.copy(self)
        other.arrays = self.arrays._replace(x=scale(self.arrays.x))
        return other

    def targets(self) -> Float[np.ndarray, "targets outputs"]:
        """Returns the rows of `y` that are not hidden, wholly missing or without weight."""
        return np.asarray(self.arrays.y)[self._scored]

    def _keep(self, **given: np.ndarray | None) -> None:
        """Stores the arrays, after checking every value that training would read."""
        arrays = self.arrays = Arrays._make(given[name] for name in Arrays._fields)
        visible = np.ones(len(arrays.x), bool) if arrays.mask is None else np.asarray(arrays.mask)
        scored: Any = visible
        if not self.has_target_at_each_step:
            scored = visible.reshape(len(arrays.y), -1).any(axis=1)
        if arrays.weight is not None:
            self._refuse("weight", "negative or not finite", scored & ~_is_amount(arrays.weight))
            scored = scored & (arrays.weight > 0)
        if arrays.dt is not None:
            self._refuse("dt", "negative or not finite", visible & ~_is_amount(arrays.dt))
        self._refuse("x", "not finite", visible & ~np.isfinite(arrays.x).all(axis=1))
        self._refuse("y", "not finite", scored & np.isinf(arrays.y).any(axis=1))
        if (scored & np.isnan(arrays.y).any(axis=1)).any():
            # A target counts by its share of values that are present, so each value counts alike.
            share = 1 - np.isnan(arrays.y).mean(axis=1)
            self.arrays = arrays._replace(
                weight=share * (1 if arrays.weight is None else arrays.weight)
            )
            scored = scored & (share > 0)
        self._scored = scored
        if not scored.any():
            raise DataError("No target is left: each is masked, missing or has zero weight.")

    def _refuse(self, name: str, fault: str, is_bad: Bool[np.ndarray | Array, " rows"]) -> None:
        if is_bad.any():
            raise DataError(
                f"{name} is {fault} in {is_bad.sum()} rows, first in row {is_bad.argmax()} of"
                " all sequences. Remove them, or give Sequences(...) a mask or weight to hide them."
            )


def _one_hot(labels: Float[np.ndarray, "*n"], count: int) -> Float[np.ndarray, "*n count"]:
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


def padded(windows: Sequences) -> Sequences:
    """With rows and windows of zeros up to a round number. A `Portion` must leave those out."""

    def pad(array: Array) -> np.ndarray:
        unit = min(2 ** (len(array) - 1).bit_length(), _MOST_PADDING)
        return np.pad(array, [(0, -len(array) % unit), (0, 0)][: array.ndim])

    longer = copy.copy(windows)
    longer.arrays = jax.tree.map(pad, windows.arrays)._replace(steps=windows.arrays.steps)
    longer._scored = pad(windows._scored)
    return longer


def scored_targets(
    sequences: Sequences,
) -> tuple[Float[np.ndarray, "n labels outputs"], Float[np.ndarray, "n labels"]]:
    """Each sequence's targets, and their weights, as the loss takes them."""
    y, weight = jax.device_get(_targets(sequences.arrays))
    return y.swapaxes(0, 1), weight.T


@jax.jit
def _targets(arrays: Arrays) -> tuple[Array, Array]:
    batch = arrays.gather(jnp.arange(len(arrays.starts)), jnp.ones(len(arrays.starts), bool))
    return batch.y, batch.weight


def _is_amount(values: Float[Array, " rows"]) -> Bool[np.ndarray, " rows"]:
    return np.isfinite(values) & (values >= 0)


def as_steps(
    x: Float[np.ndarray, "n time features"],
    dt: ArrayLike | None,
    mask: ArrayLike | None = None,
    may_have_gaps: bool = False,
) -> Steps:
    """Inputs without targets, after checking every value that a network would read."""
    shape = x.shape[:2]
    dt, mask = (_column(name, given, shape) for name, given in {"dt": dt, "mask": mask}.items())
    dt = None if dt is None else dt.reshape(shape)
    visible = np.ones(shape, bool) if mask is None else mask.reshape(shape) != 0
    faults = {"x": not may_have_gaps and ~np.isfinite(x).all(axis=2)}
    faults["dt"] = dt is not None and ~np.isfinite(dt)
    for name, is_bad in faults.items():
        if (is_bad := visible & is_bad).any():
            sequence, step = np.argwhere(is_bad)[0]
            raise DataError(
                f"{name} is not finite at step {step} of sequence {sequence}, which would spoil"
                " every output from there on. Fill it in, or hide the step with mask=."
            )
    if dt is not None and np.any(dt < 0, where=visible):
        raise DataError("dt is negative at a visible step. It is the time since the last one.")
    return Steps(x, dt, None if mask is None else visible)


def as_floats(name: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
        return array if array.dtype.kind == "f" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be a rectangular array of numbers: {error}") from error


def _column(name: str, values: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray | None:
    if values is None:
        return None
    array = as_floats(name, values)
    if array.shape != shape:
        raise DataError(f"{name} must have shape {shape}; got {array.shape}.")
    return array.reshape(-1)
