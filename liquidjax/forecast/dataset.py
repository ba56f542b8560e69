"""From a universe's bars to the sequences that the swarm trains on."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Float32

from liquidjax.config import Sections
from liquidjax.errors import DataError
from liquidjax.forecast.scales import CLIP, fit_scales
from liquidjax.market import Bars, Universe, targets
from liquidjax.market.bars import elapsed
from liquidjax.market.features import WARM_UP
from liquidjax.market.forecast_columns import Values
from liquidjax.market.inputs import Inputs
from liquidjax.market.splits import Split
from liquidjax.market.targets import Frame, Target
from liquidjax.market.times import iso
from liquidjax.market.universe.absences import unless_left
from liquidjax.market.universe.layout import joined
from liquidjax.market.universe.panel import Panel
from liquidjax.swarm import Fold, Scaling, Sequences

_FEWEST_WINDOWS = 256
_ROWS_AT_ONCE = 2**14

Features = Float32[np.ndarray, "bars features"]
Cut = list[tuple[slice, int]]  # Each member's rows, and their stride.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Scaled features and targets for every bar, to be cut into windows of `length`.

    The members lie end to end, and no window crosses from one to the next. A `span` is of the
    universe's calendar. Where the target is not known, `y` is NaN and is not learnt from.
    """

    universe: Universe
    inputs: Inputs
    scaling: Scaling
    target: Target
    x: Features
    y: Float32[np.ndarray, " bars"]
    dt: Float32[np.ndarray, " bars"]
    frame: Frame
    length: int

    @classmethod
    def build(
        cls, data: Bars | Universe, train: slice, settings: Sections, market_wide: bool = False
    ) -> "Dataset":
        """Only the span `train` fits the scales."""
        wanted, chosen, length = settings.target, settings.features, settings.train.sequence_length
        panel = _learnable(Universe.of(data), train, wanted.horizon, length)
        inputs = Inputs.fit(panel, chosen.columns, chosen.builtin, market_wide)
        target = targets.fitted(wanted.unfitted(), panel)
        features = features_of(panel.universe, inputs)
        scaling = Scaling(*fit_scales(inputs, panel.take(features)), CLIP)
        return cls.scaled(panel.universe, inputs, features, scaling, target, length)

    @classmethod
    def scaled(
        cls,
        universe: Universe,
        inputs: Inputs,
        features: Features,
        scaling: Scaling,
        target: Target,
        length: int,
    ) -> "Dataset":
        """With scales that are already fitted. It overwrites `features`, which may be large."""
        for part in np.split(features, range(_ROWS_AT_ONCE, len(features), _ROWS_AT_ONCE)):
            part[:] = scaling.apply(part)
        learnt = (unless_left(universe, b, target.learnt(b), target.horizon) for b in universe)
        y = joined([own.astype(np.float32) for own in learnt])
        dt = joined([elapsed(bars).astype(np.float32) for bars in universe])
        frame = Frame(*map(joined, zip(*map(target.frame, universe), strict=True)))
        return cls(universe, inputs, scaling, target, features, y, dt, frame, length)

    def without_market_wide(self) -> "Dataset":
        inputs = dataclasses.replace(self.inputs, market_wide=False)
        kept = slice(len(inputs.names))
        scaling = Scaling(self.scaling.mean[kept], self.scaling.spread[kept], CLIP)
        return dataclasses.replace(self, inputs=inputs, scaling=scaling, x=self.x[:, kept].copy())

    def panel(self, span: slice) -> Panel:
        """The rows that are learnt from or scored."""
        return _learnable(self.universe, span, self.target.horizon, self.length)

    def training(self, span: slice) -> Sequences:
        return self._windows([self._training(span)])[0]

    def validation(self, span: slice) -> Sequences:
        """Scores each row once. Earlier bars warm each member's first window up."""
        return self._windows([self._validation(span)])[0]

    def folded(self, splits: Sequence[Split]) -> tuple[Sequences, Sequences, list[Fold]]:
        """Every fold's training windows, every fold's validation windows, and which are whose."""
        train, trained = self._windows([self._training(split.train) for split in splits])
        validation, scored = self._windows([self._validation(split.validation) for split in splits])
        return train, validation, list(map(Fold, trained, scored))

    def forecasts(
        self, windows: Sequences, outputs: Float[np.ndarray, "n time k"], rows: slice | np.ndarray
    ) -> Values:
        """A network's outputs on the validation windows of `rows`, as a forecast for each row."""
        return self.frame.restore(self.as_values(outputs[windows.is_scored]), rows)

    def as_values(self, outputs: Float[np.ndarray, "rows k"]) -> Values:
        return np.sort(outputs) if self.target.levels else outputs[:, 0]

    def _training(self, span: slice) -> Cut:
        stride = training_stride(len(panel := self.panel(span)), self.length)
        return [(rows, stride) for rows in panel.places]

    def _validation(self, span: slice) -> Cut:
        warm, places = burn_in(self.length), self.panel(span).places
        return [(slice(rows.start - warm, rows.stop), self.length - warm) for rows in places]

    def _windows(self, cuts: Sequence[Cut]) -> tuple[Sequences, list[range]]:
        """The windows of several cuts, and which are each one's."""
        parts, is_known = list(itertools.chain(*cuts)), ~np.isnan(self.y)
        has_gaps = not all(is_known[rows].all() for rows, _ in parts)
        series = self.x, np.nan_to_num(self.y)[:, None], self.dt
        weight = is_known.astype(np.float32) if has_gaps else None
        sizes = self.length, burn_in(self.length)
        windows, each = Sequences.windows_by_part(*series, parts, *sizes, weight)
        ends = itertools.pairwise(itertools.accumulate(map(len, cuts), initial=0))
        return windows, [range(each[first].start, each[stop - 1].stop) for first, stop in ends]


def features_of(universe: Universe, inputs: Inputs) -> Features:
    """The members', end to end. They may be large, so they are never held twice."""
    if len(universe) == 1:
        return inputs.compute(universe.members[0], universe)
    features, first = np.empty((sum(map(len, universe)), len(inputs.names)), np.float32), 0
    for bars in universe:
        features[first : (first := first + len(bars))] = inputs.compute(bars, universe)
    return features


def burn_in(length: int) -> int:
    return length // 8


def training_stride(rows: int, length: int) -> int:
    """Windows meet end to end, unless they must overlap to be numerous enough."""
    return max(1, min(length - burn_in(length), (rows - length) // (_FEWEST_WINDOWS - 1)))


def _learnable(universe: Universe, span: slice, horizon: int, length: int) -> Panel:
    """Of the members that fill a window there."""
    if not (panel := Panel.purged(universe, span, horizon, fewest=length)).parts:
        first, last = iso(universe.time[span][[0, -1]])
        raise DataError(
            f"No instrument has {length} bars from {first} to {last}, after the {WARM_UP} that warm"
            " it up, so there is nothing to train or validate on. Give longer histories, or a"
            " later --start."
        )
    return panel
