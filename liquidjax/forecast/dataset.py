"""From bars to the sequences that the swarm trains on."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Float32

from liquidjax.config import Sections
from liquidjax.forecast.scales import CLIP, fit_scales
from liquidjax.market import Bars, targets
from liquidjax.market.bars import elapsed
from liquidjax.market.inputs import Inputs
from liquidjax.market.returns import Series
from liquidjax.market.splits import Split
from liquidjax.market.targets import Frame, Target
from liquidjax.swarm import Fold, Scaling, Sequences

_FEWEST_WINDOWS = 256
_ROWS_AT_ONCE = 2**14


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Scaled features and targets for every bar, to be cut into windows of `length`.

    Where the user's own target has a gap, `y` is NaN and the row is not learnt from.
    """

    inputs: Inputs
    scaling: Scaling
    target: Target
    x: Float32[np.ndarray, "bars features"]
    y: Float32[np.ndarray, " bars"]
    dt: Float32[np.ndarray, " bars"]
    frame: Frame
    length: int

    @classmethod
    def build(cls, bars: Bars, train: slice, settings: Sections) -> "Dataset":
        """Only the `train` rows fit the scales."""
        wanted, chosen = settings.target, settings.features
        inputs = Inputs.fit(bars, train, chosen.columns, chosen.builtin)
        floor = targets.volatility_floor(bars, train, wanted.horizon)
        target: Target = (
            targets.TARGETS[wanted.kind](horizon=wanted.horizon)
            if wanted.column is None
            else targets.Column(horizon=wanted.horizon, name=wanted.column)
        )
        target = dataclasses.replace(target, floor_bps=floor, clip=wanted.clip).fit(bars, train)
        features = inputs.compute(bars)
        scaling = Scaling(*fit_scales(inputs, features[train]), CLIP)
        return cls.scaled(bars, inputs, features, scaling, target, settings.train.sequence_length)

    @classmethod
    def scaled(
        cls,
        bars: Bars,
        inputs: Inputs,
        features: Float32[np.ndarray, "bars features"],
        scaling: Scaling,
        target: Target,
        length: int,
    ) -> "Dataset":
        """With scales that are already fitted. It overwrites `features`, which may be large."""
        for part in np.split(features, range(_ROWS_AT_ONCE, len(features), _ROWS_AT_ONCE)):
            part[:] = scaling.apply(part)
        y, dt = target.learnt(bars).astype(np.float32), elapsed(bars).astype(np.float32)
        return cls(inputs, scaling, target, features, y, dt, target.frame(bars), length)

    def training(self, rows: slice) -> Sequences:
        return self._training([rows])[0]

    def validation(self, rows: slice) -> Sequences:
        """Scores each of `rows` once. Earlier bars warm the first window up."""
        return self._validation([rows])[0]

    def folded(self, splits: Sequence[Split]) -> tuple[Sequences, Sequences, list[Fold]]:
        """Every fold's training windows, every fold's validation windows, and which are whose."""
        train, trained = self._training([split.train for split in splits])
        validation, scored = self._validation([split.validation for split in splits])
        return train, validation, list(map(Fold, trained, scored))

    def forecasts(
        self, windows: Sequences, outputs: Float[np.ndarray, "n time 1"], rows: slice | np.ndarray
    ) -> Series:
        """A network's outputs on the validation windows of `rows`, as a forecast for each row."""
        return self.frame.restore(outputs[windows.is_scored, 0], rows)

    def _training(self, parts: Sequence[slice]) -> tuple[Sequences, list[range]]:
        return self._windows([(rows, training_stride(rows, self.length)) for rows in parts])

    def _validation(self, parts: Sequence[slice]) -> tuple[Sequences, list[range]]:
        warm = burn_in(self.length)
        return self._windows([(slice(p.start - warm, p.stop), self.length - warm) for p in parts])

    def _windows(self, parts: Sequence[tuple[slice, int]]) -> tuple[Sequences, list[range]]:
        is_known = ~np.isnan(self.y)
        has_gaps = not all(is_known[rows].all() for rows, _ in parts)
        series = self.x, np.nan_to_num(self.y)[:, None], self.dt
        weight = is_known.astype(np.float32) if has_gaps else None
        return Sequences.windows_by_part(*series, parts, self.length, burn_in(self.length), weight)


def burn_in(length: int) -> int:
    return length // 8


def training_stride(rows: slice, length: int) -> int:
    """Windows meet end to end, unless they must overlap to be numerous enough."""
    spare = rows.stop - rows.start - length
    return max(1, min(length - burn_in(length), spare // (_FEWEST_WINDOWS - 1)))
