"""What some data's columns and times mean, so that other data can be matched to them by name."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from liquidjax.errors import DataError, warn
from liquidjax.store.records import Json
from liquidjax.swarm.data.columns import HAPPENED, Block, Column, as_floats, listed, plain, spelling

_CLOCKS = {"number": "plain numbers", "duration": "dates or durations, such as pd.Timedelta"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schema:
    """What the numbers of some sequences stand for.

    Attributes:
        channels, targets: The columns of `x` and of `y`. None where they have no names.
        negatives: Of several labels, the values that count as false.
        repeats: Whether each sequence's one target was in all its rows, and so may be each step's.
        events: The channels that came from a long table's rows, which other data may lack.
        clock: What `dt` was: a "number", a "duration", which is kept in seconds, or None.
        step: The width of the bins that a table's times were put in.
        loss: The one that the targets call for.
    """

    channels: tuple[Column, ...] | None = None
    targets: tuple[Column, ...] | None = None
    negatives: tuple[Column, ...] = ()
    repeats: bool = False
    events: tuple[str, ...] = ()
    clock: str | None = None
    step: float | None = None
    is_table: bool = False
    loss: str = "mse"
    target_size: int
    has_step_targets: bool

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def check_clock(self, clock: str | None) -> None:
        """Refuses a `dt` that is not of the training data's kind, whose schema this is."""
        if self.clock and not clock:
            raise DataError(
                "The training data has dt, the time since each step before, and this has none."
                " Give it, as dt= for arrays or time= for a table."
            )
        if (self.clock or "number") != (clock or "number"):
            raise DataError(
                f"The training data's times are {_CLOCKS[self.clock or 'number']}, and these are"
                f" {_CLOCKS[str(clock)]}, so their unit is not known. Give them alike."
            )

    def check_time(self, given: Self) -> None:
        """Refuses data whose time is not that of the training data."""
        self.check_clock(given.clock)
        if self.is_table and given.is_table and self.clock != given.clock:
            raise DataError("The training table was read without time=. Read this one alike.")
        if self.is_table and given.is_table and self.step != given.step:
            unit = " seconds" * (self.clock == "duration" and self.step is not None)
            raise DataError(f"The training table has step={self.step}{unit}. Give this the same.")

    def matched_inputs(
        self, given: Self, x: Float[np.ndarray, "rows given"]
    ) -> Float[np.ndarray, "rows channels"]:
        """`x` with this schema's channels, in their order. Without names it stays as it is."""
        if self.channels is None or given.channels is None or self.channels == given.channels:
            return x
        own, theirs = ({column.name for column in s.channels or ()} for s in (self, given))
        optional = self.events if given.events else ()
        if optional and not theirs & set(optional):
            raise DataError(
                f"The table has none of the training data's channels, which are {listed(optional)}."
                f" It has {listed(given.events)}."
            )
        x = _matched("column", Block(self._respelt(given.channels), x), self.channels, optional)
        if own - theirs and (unknown := sorted(set(given.events) - own)):
            warn(
                f"Training had no readings of {listed(unknown)}, so they are left out. It had"
                f" {listed(sorted(own - theirs))}, which this table lacks."
            )
        return x

    def matched_targets(
        self, given: Self, y: Float[np.ndarray, "targets given"]
    ) -> Float[np.ndarray, "targets columns"]:
        """`y` with this schema's targets or classes, in their order."""
        if (
            self.targets is None
            or given.targets is None
            or (self.targets, self.negatives) == (given.targets, given.negatives)
        ):
            return y
        columns, names = given.targets, {column.name for column in self.targets}
        if len(names) == len({column.name for column in columns}) == 1:  # One needs no name.
            columns = tuple(column._replace(name=min(names)) for column in columns)
        if self.loss == given.loss == "cross_entropy":
            occurring = (c for c, own in zip(columns, y.T, strict=True) if (own > 0).any())
            if unknown := [c.category for c in occurring if c not in self.targets]:
                raise DataError(
                    f"The labels include {listed(unknown)}, and the training data's classes are"
                    f" {listed(column.category for column in self.targets)}."
                )
        elif self.loss == given.loss == "binary_cross_entropy":
            known = (*self.targets, *self.negatives)
            own = (c for c in (*columns, *given.negatives) if c.name in names)
            if strange := [c for c in own if c.category is not None and c not in known]:
                raise DataError(f"The labels include {listed(strange)}, which training's do not.")
        return _matched("target", Block(columns, y), self.targets)

    def readings(self, named: Mapping[str, Any]) -> Float[np.ndarray, " channels"]:
        """One step's inputs from some of their values by name. The others were not read."""
        channels, given = self.channels or (), {str(name): own for name, own in named.items()}
        if unknown := sorted(given.keys() - {column.name for column in channels}):
            known = dict.fromkeys(column.name for column in channels)
            raise DataError(f"There is no channel {listed(unknown)}. They are {listed(known, 12)}.")

        if several := [name for name, value in given.items() if np.ndim(value)]:
            raise DataError(f"{several[0]!r} must be one reading; got {given[several[0]]!r}.")
        read = {name: value for name, value in given.items() if not pd.isna(value)}
        categories = dict(self._respelt([Column(name, plain(read[name])) for name in read]))

        def reading(name: str, category: Any) -> float:
            if category == HAPPENED and name in given:
                is_alone = sum(column.name == name for column in channels) == 1
                return _happened(name, given[name], is_alone)
            if name not in read:
                return np.nan
            if category is None:
                return as_floats(repr(name), read[name]).item()
            return categories[name] == category

        return np.array([reading(*column) for column in channels], float)

    def _respelt(self, given: Sequence[Column]) -> tuple[Column, ...]:
        """With training's spelling of each category. One that training never saw stays as it is."""
        known, found = _categories(self.channels or ()), _categories(given)
        meant: dict[Column, Column] = {}
        for name in known.keys() & found.keys():
            had, has = known[name], found[name]
            if not (new := [each for each in has if each not in had]):
                continue
            lacking = {spelling(each): each for each in had if each not in has}
            alike = {each: lacking.pop(spelling(each)) for each in new if spelling(each) in lacking}
            meant |= {Column(name, each): Column(name, alike[each]) for each in alike}
            if alike:
                warn(f"{name!r} has {listed(alike)}, which is read as {listed(alike.values())}.")
            elif new == has:
                warn(f"{name!r} has {listed(new)}, and in training had only {listed(had)}.")
        return tuple(meant.get(column, column) for column in given)

    def to_json(self) -> Json:
        return dict(vars(self))

    @classmethod
    def from_json(cls, record: Json) -> Self:
        lists: Json = {"events": tuple(record["events"])}
        for name in ("channels", "targets", "negatives"):
            lists[name] = None if record[name] is None else tuple(map(Column._make, record[name]))
        return cls(**record | lists)


def _happened(name: str, value: Any, never_has_values: bool) -> float:
    """For an event that a step names, and whose value may be blank."""
    if value is not None and pd.isna(value):
        raise DataError(
            f"{name!r} can happen without a value, so NaN could mean either. Give None if it"
            " happened, and otherwise leave it out."
        )
    return np.nan if never_has_values and value is not None and not value else 1.0


def _categories(columns: Iterable[Column]) -> dict[str, list[Any]]:
    found = collections.defaultdict(list)
    for name, category in columns:
        if category not in (None, HAPPENED):
            found[name].append(category)
    return found


def _matched(
    noun: str, given: Block, wanted: tuple[Column, ...], optional: Collection[str] = ()
) -> Float[np.ndarray, "rows wanted"]:
    """A category that `given` lacks is 0 wherever its variable is known."""
    by_column = dict(zip(given.columns, given.values.T, strict=True))
    by_name = {column.name: column for column in given.columns if column.category != HAPPENED}
    if lacking := dict.fromkeys(c.name for c in wanted if c.name not in (*by_name, *optional)):
        raise DataError(
            f"The data lacks the {noun} {listed(lacking)}, which training had. It has"
            f" {listed(by_name)}."
        )
    matched = np.full((len(given.values), len(wanted)), np.nan, given.values.dtype)
    for place, column in enumerate(wanted):
        if column in by_column:
            matched[:, place] = by_column[column]
        elif (other := by_name.get(column.name)) and not np.isnan(by_column[other]).all():
            values = by_column[other]
            if column.category == HAPPENED:  # Here each of its rows has a value.
                matched[:, place] = 0 * values + 1
                continue
            if (column.category is None) == (other.category is None):
                matched[:, place] = 0 * values
                continue
            # Some categories may be numbers, and a small table may have only those.
            codes = {c: pd.to_numeric(c.category, "coerce") for c in wanted if c.name == other.name}
            if (
                other.category is not None
                or not np.isin(values[~np.isnan(values)], [*codes.values()]).all()
            ):
                had, has = (
                    "numbers" if c.category is None else "categories" for c in (column, other)
                )
                raise DataError(
                    f"The {noun} {column.name!r} had {had} in training, and here it has {has}."
                    " Give it the same type in both."
                )
            matched[:, place] = 0 * values + (values == codes[column])
    return matched
