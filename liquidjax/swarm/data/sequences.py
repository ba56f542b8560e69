"""Training data as users give it: sequences of any length, in raw units and with gaps."""

import copy
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, Self, cast

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.swarm.data import shapes, splitting, tables
from liquidjax.swarm.data.arrays import Arrays, spans
from liquidjax.swarm.data.columns import HAPPENED, Column, clock_of
from liquidjax.swarm.data.schema import Schema
from liquidjax.swarm.data.shapes import window_starts

_MOST_PADDING = 2**18


class _NoSuchSequence(DataError, IndexError):
    """An `IndexError` too, since that is what ends a loop over the sequences."""


class Sequences:
    """Inputs and targets, in any units. `data[rows]` gives some of the sequences.

    For sequences of unlike lengths, give each argument that has a time axis as a list of arrays.
    A masked value counts as NaN, and a DataFrame's columns are matched by name wherever it is used.

    Args:
        x: Inputs, `[n, time, channels]`. NaN marks a channel that was not read at that step.
        y: Targets, `[n, time, outputs]`; or one a sequence, `[n, outputs]` or `[n]`. NaN marks a
            missing value, which no loss counts. None makes sequences that are only to predict on.
        dt: The time since each step's predecessor, `[n, time]`. Durations are kept in seconds.
            Default: 1.
        mask: False where a step is hidden, `[n, time]`. A hidden step holds the state, has no
            target, and may contain anything.
        weight: Each target's weight in the loss, shaped as `y` without its last axis. Zero
            excludes a target, which may then be NaN.

    Attributes:
        ids: Each sequence's id in its table, or else its number in the arrays that it came from.
    """

    arrays: Arrays
    schema: Schema
    ids: pd.Index
    is_one_series = False  # Whether the sequences are windows of it, in order.
    _times: pd.Index | None = None  # Of each step of a table.

    def __init__(
        self,
        x: ArrayLike,
        y: ArrayLike | None,
        dt: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        weight: ArrayLike | None = None,
    ) -> None:
        arrays, channels, targets = shapes.read_sequences(x, y, dt, mask, weight)
        self._keep(arrays, _schema(arrays, dt, channels=channels, targets=targets))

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
    ) -> Self:
        """Makes sequences for classification under cross-entropy, with a logit for each class.

        Args:
            x, dt, mask: As for `Sequences`.
            labels: 0, 1, 2, …, or text, for each step `[n, time]` or each sequence `[n]`. NaN marks
                a missing one, and a number that is hidden or has no weight may be anything.
            weight: Each label's weight in the loss, shaped as `labels`.
            count: The number of classes, at most 100,000. Default: one more than the largest label.

        Returns:
            The sequences, with one-hot targets.
        """
        numbers, names = shapes.numbered_labels(labels)
        self = cls(x, numbers, dt, mask, weight)
        count = len(names) if names else shapes.class_count(self.targets(), count)
        self.arrays = self.arrays.replace(y=shapes.one_hot(self.arrays.y[:, 0], count))
        classes = tuple(Column("label", name) for name in names or range(count))
        self.schema = self.schema.replace(targets=classes, target_size=count, loss="cross_entropy")
        return self

    @classmethod
    def multilabel(
        cls,
        x: ArrayLike,
        labels: ArrayLike,
        dt: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        weight: ArrayLike | None = None,
    ) -> Self:
        """Makes sequences with several labels at once, each of which is true or false.

        Args:
            x, dt, mask, weight: As for `Sequences`.
            labels: 0 or 1, `[n, labels]` or `[n, time, labels]`. NaN marks a missing one.

        Returns:
            The sequences, for binary cross-entropy on a logit for each label.
        """
        self = cls(x, labels, dt, mask, weight)
        if (wrong := ~np.isin(used := np.nan_to_num(self.targets()), (0, 1))).any():
            raise DataError(f"Each of several labels must be 0 or 1; got {used[wrong][0]:g}.")
        self.schema = self.schema.replace(loss="binary_cross_entropy")
        return self

    @classmethod
    def from_table(
        cls,
        table: pd.DataFrame,
        *,
        id: Hashable,
        time: Hashable | None = None,
        channel: Hashable | None = None,
        value: Hashable | None = None,
        labels: Any = None,
        targets: Any = None,
        static: pd.DataFrame | None = None,
        step: Any = None,
        per: str | None = None,
    ) -> Self:
        """Makes a sequence for each id in a table, whose rows may be in any order.

        A long table has a row for each reading, and a wide one a column for each channel. In both,
        every column that is not named here is a channel, of numbers or of categories.

        Args:
            table: The rows.
            id: The column that says whose each row is.
            time: The column of times: numbers, dates or durations. Default: the rows' order.
            channel, value: A long table's columns that say what was read, and what it came to.
                Without `value`, or where it is blank, a row says only what happened.
            labels: Classes of any type: a column's name, or a Series by id. For several labels that
                are each true or false, a list of names, or a DataFrame by id.
            targets: Quantities, in place of `labels` and given as they are. With neither, the
                sequences are only to predict on.
            static: More channels, with a row for each id.
            step: Bins the times from each sequence's start, and takes each bin's means. For dates
                it is a duration, such as "1h".
            per: Whether a column of labels or targets has one for each "sequence" or each "step".
                Default: "step" if it changes within any id.

        Returns:
            The sequences, in the order of their `ids`.

        Examples:
            >>> rows = [("a", 0.5, 80), ("a", 2.0, None), ("b", 1.0, 95)]
            >>> events = pd.DataFrame(rows, columns=["id", "hour", "pulse"])
            >>> died = {"a": False, "b": True}
            >>> len(swarm.Sequences.from_table(events, id="id", time="hour", labels=died))
            2
        """
        if labels is not None and targets is not None:
            raise ConfigError("Give labels= for classes or targets= for quantities, not both.")
        roles, answers = (
            tables.Roles(id, time, channel, value),
            targets if labels is None else labels,
        )
        read = tables.read(table, roles, answers, labels is not None, static, step, per)
        self = cls.__new__(cls)
        self._keep(read.arrays, read.schema)
        self.ids, self._times = read.ids, read.times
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
            x: Inputs, `[rows, channels]`. A DataFrame's index must be that of `y` and `dt`.
            y: Targets, `[rows, outputs]` or `[rows]`.
            length: Steps a window.
            stride: Rows from one window to the next. Default: `length - burn_in`, which scores
                every row after the first burn-in exactly once.
            burn_in: First steps of each window that only warm the state. Default: `length // 8`.
            dt: The time since each row's predecessor, `[rows]`.

        Returns:
            A sequence for each window.

        Examples:
            >>> series = np.sin(np.arange(1001) / 10)
            >>> windows = swarm.Sequences.windows(series[:-1], series[1:], length=40)
            >>> train, validation = windows.split(0.2)
        """
        check_number("length", length, whole=True, at_least=1)
        burn_in = length // 8 if burn_in is None else burn_in
        check_number("burn_in", burn_in, whole=True, at_least=0, below=length)
        stride = length - burn_in if stride is None else stride
        check_number("stride", stride, whole=True, at_least=1)
        y, dt = shapes.in_order_of(x, "y", y), shapes.in_order_of(x, "dt", dt)
        (channels, x), (targets, y) = shapes.read_rows("x", x), shapes.read_rows("y", y)
        if len(x) != len(y):
            raise DataError(
                f"x and y must have shapes [rows, channels] and [rows, outputs];"
                f" got {x.shape} and {y.shape}."
            )
        if len(x) < length:
            raise DataError(f"A window of {length} steps needs {length} rows; got {len(x)}.")
        gaps = shapes.column("dt", dt, len(x))
        self, _ = cls.windows_by_part(x, y, gaps, [(slice(0, len(x)), stride)], length, burn_in)
        self.schema = _schema(self.arrays, dt, channels=channels, targets=targets)
        return self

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
        rows = {"x": x, "y": y, "dt": dt, "weight": weight}
        arrays = Arrays(
            **{name: array if array is None else array[first:stop] for name, array in rows.items()},
            starts=starts.astype(np.int32),
            unscored=unscored.astype(np.int32),
            steps=np.arange(length, dtype=np.int32),
            longest=length,
            has_step_targets=True,
        )
        self = cls.__new__(cls)
        self.is_one_series = True
        self._keep(arrays, _schema(arrays, dt))
        return self, [range(*pair) for pair in itertools.pairwise(ends)]

    def __len__(self) -> int:
        return len(self.arrays.starts)

    def __getitem__(self, rows: Any) -> Self:
        """The sequences at a slice, at some places, or where a mask is true."""
        try:
            index = np.atleast_1d(np.arange(len(self))[rows])
        except IndexError as error:
            raise _NoSuchSequence(
                f"Choose among the {len(self)} sequences by a slice, by places or by a mask, such"
                f" as data.ids.isin(…): {error}."
            ) from error
        if index.ndim > 1 or not len(index):
            raise DataError(f"Choose one or more of the {len(self)} sequences; got {rows!r}.")
        other = copy.copy(self)
        other.is_one_series = self.is_one_series and bool((np.diff(index) > 0).all())
        other.arrays, steps = splitting.subset(self.arrays, index, other.is_one_series)
        other.ids, other._times = (
            self.ids[index],
            None if self._times is None else self._times[steps],
        )
        return other

    def split(self, share: float = 0.2, seed: int = 0) -> tuple[Self, Self]:
        """Splits the sequences in two at random, with each class shared in proportion.

        Windows of one series are split by time, and the parts share no target.

        Args:
            share: Of the sequences that go to the second part.
            seed: Seeds the draw.

        Returns:
            The rest, to train on, and that share. Both keep their order.
        """
        check_number("share", share, above=0, below=1)
        check_number("seed", seed, whole=True, at_least=0)
        if self.is_one_series:
            first, second = splitting.by_time(self.arrays, share)
        else:
            first, second = splitting.at_random(self.shuffled_by_class(seed), share)
        if not (len(first) and len(second)):
            raise DataError(f"{self} are too few to split. Cut a long series with windows().")
        return self[first], self[second]

    def __repr__(self) -> str:
        shortest = self.arrays.each_length.min()
        steps = f"{shortest} to " * int(shortest < self.length) + str(self.length)
        return (
            f"Sequences({len(self)} of {steps} steps,"
            f" {self.input_size} features, {self.output_size} outputs)"
        )

    @property
    def length(self) -> int:
        """The steps in the longest sequence. `len(sequences)` is how many sequences there are."""
        return self.arrays.longest

    @property
    def input_size(self) -> int:
        """The inputs at each step. A channel of categories has one for each."""
        return self.arrays.x.shape[1]

    @property
    def output_size(self) -> int:
        """The values in each target, or the number of classes."""
        return self.arrays.y.shape[1]

    @property
    def loss(self) -> str:
        """The loss that these targets call for."""
        return self.schema.loss

    @property
    def has_target_at_each_step(self) -> bool:
        """If not, each sequence has one."""
        return self.arrays.has_step_targets

    @property
    def is_scored(self) -> Bool[np.ndarray, "n time"]:
        """Which steps of each window are past its burn-in."""
        return np.asarray(self.arrays.steps[None, :] >= self.arrays.unscored[:, None])

    @property
    def step_ids(self) -> pd.MultiIndex:
        """Each step's id and time, in order. A bin has the time of its last reading."""
        lengths = self.arrays.each_length
        times = spans(0 * lengths, lengths) if self._times is None else self._times
        return pd.MultiIndex.from_arrays([self.ids.repeat(lengths), times])

    def targets(self) -> Float[np.ndarray, "targets outputs"]:
        """Returns the rows of `y` that are not hidden, wholly missing or without weight."""
        return np.asarray(self.arrays.y)[_has_target(self.arrays)]

    def shuffled_by_class(self, seed: int) -> Int[np.ndarray, " n"]:
        """The sequences' places in a random order, but with those of each class together."""
        order = np.random.default_rng(seed).permutation(len(self))
        if self.loss == "mse" or not self.output_size:
            return order
        return order[np.argsort(splitting.classes(self.arrays)[order], kind="stable")]

    def with_arrays(self, **changes: Any) -> Self:
        """The same sequences, with other values for some of their `arrays`."""
        other = copy.copy(self)
        other.arrays = self.arrays.replace(**changes)
        return other

    def without_blanks(self) -> Self:
        """The same sequences, without the columns that tell of a long table's blank rows."""
        channels = self.schema.channels or ()
        kept = [place for place, column in enumerate(channels) if column.category != HAPPENED]
        if len(kept) == len(channels):
            return self
        other = self.with_arrays(x=self.arrays.x[:, kept])
        other.schema = self.schema.replace(channels=tuple(channels[place] for place in kept))
        return other

    def matched(self, schema: Schema, with_targets: bool = True) -> Self:
        """The same sequences with a training set's columns, if they are of the same kind."""
        schema.check_time(self.schema)
        other = self.with_arrays(x=schema.matched_inputs(self.schema, self.arrays.x))
        other.schema = self.schema.replace(channels=schema.channels, events=schema.events)
        if not (with_targets and self.output_size):
            return other
        other.arrays = other.arrays.replace(y=schema.matched_targets(self.schema, self.arrays.y))
        other.schema = other.schema.replace(
            targets=schema.targets, negatives=schema.negatives, target_size=other.output_size
        )
        if schema.is_table and schema.has_step_targets != self.has_target_at_each_step:
            if not (schema.has_step_targets and self.schema.repeats):
                per = "step" if schema.has_step_targets else "sequence"
                raise DataError(
                    f"The training table has a label or target for each {per}, and this has not."
                    f' Read both with one per=, such as per="{per}".'
                )
            y = other.arrays.y.repeat(self.arrays.each_length, axis=0)
            other.arrays = other.arrays.replace(y=y, has_step_targets=True)
            other.schema = other.schema.replace(has_step_targets=True)
        return other

    def shaped(self, rows: Float[np.ndarray, "rows outputs"], by_step: bool) -> np.ndarray:
        """Outputs for each step or sequence, with a time axis if all sequences have one length."""
        is_dense = by_step and self.arrays.lengths is None
        return rows.reshape(-1, self.length, rows.shape[1]) if is_dense else rows

    def _keep(self, arrays: Arrays, schema: Schema) -> None:
        """Stores the arrays, after checking every value that a network would read."""
        visible = np.ones(len(arrays.x), bool) if arrays.mask is None else arrays.mask
        if arrays.dt is not None:
            firsts = arrays.starts[:1] if self.is_one_series else arrays.starts
            if len(blank := firsts[np.isnan(arrays.dt[firsts])]):  # As `diff` leaves them.
                arrays = arrays.replace(dt=arrays.dt.copy())
                cast(np.ndarray, arrays.dt)[blank] = 0
            _refuse(
                "dt", "negative or not finite", visible & ~_is_amount(cast(np.ndarray, arrays.dt))
            )
        if arrays.y.size:  # Otherwise that is left to the model, which may clip its inputs.
            _refuse("x", "infinite", visible & np.isinf(arrays.x).any(axis=1))
        if arrays.weight is not None:
            is_shown = _has_target(arrays.replace(weight=None))
            _refuse("weight", "negative or not finite", is_shown & ~_is_amount(arrays.weight))
        scored = _has_target(arrays)
        _refuse("y", "infinite", scored & np.isinf(arrays.y).any(axis=1))
        if (scored & np.isnan(arrays.y).any(axis=1)).any():
            # A target counts by its share of values that are present, so each value counts alike.
            share = 1 - np.isnan(arrays.y).mean(axis=1)
            arrays = arrays.replace(weight=share * (1 if arrays.weight is None else arrays.weight))
        if arrays.y.size and not _has_target(arrays).any():
            raise DataError("No target is left: each is masked, missing or has zero weight.")
        self.arrays, self.schema, self.ids = arrays, schema, pd.RangeIndex(len(arrays.starts))


def padded(data: Sequences) -> Sequences:
    """With rows and sequences of zeros up to a round number. A `Portion` must leave those out."""

    def pad(array: np.ndarray) -> np.ndarray:
        unit = min(2 ** (len(array) - 1).bit_length(), _MOST_PADDING)
        return np.pad(array, [(0, -len(array) % unit), (0, 0)][: array.ndim])

    longer = copy.copy(data)
    longer.arrays = jax.tree.map(pad, data.arrays).replace(steps=data.arrays.steps)
    return longer


def _schema(arrays: Arrays, dt: Any, **names: Any) -> Schema:
    targets = {"target_size": arrays.y.shape[1], "has_step_targets": arrays.has_step_targets}
    return Schema(clock=clock_of(dt), **targets, **names)


def _has_target(arrays: Arrays) -> Bool[np.ndarray, " targets"]:
    """Whether each row of `y` is visible, and has a weight."""
    scored = np.ones(len(arrays.y), bool) if arrays.mask is None else arrays.mask
    if arrays.mask is not None and not arrays.has_step_targets:
        scored = np.logical_or.reduceat(scored, arrays.starts)
    return scored if arrays.weight is None else scored & (arrays.weight > 0)


def _is_amount(values: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    return np.isfinite(values) & (values >= 0)


def _refuse(name: str, fault: str, is_bad: Bool[np.ndarray, " rows"]) -> None:
    if is_bad.any():
        raise DataError(
            f"{name} is {fault} in {is_bad.sum()} rows, first in row {is_bad.argmax()} of"
            " all sequences. Mend them, or hide them with a mask."
        )
