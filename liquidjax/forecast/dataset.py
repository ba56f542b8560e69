"""From bars to the sequences that the swarm trains on."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Float32

from liquidjax.config import ROWS, Sections
from liquidjax.market import Bars
from liquidjax.market.bars import elapsed
from liquidjax.market.inputs import Inputs
from liquidjax.market.returns import Series
from liquidjax.market.splits import Split
from liquidjax.market.targets import Column, Frame, Scaler, Target
from liquidjax.swarm import Sequences
from liquidjax.swarm.sequences import scored_steps, windows_by_part
from liquidjax.swarm.trial import Fold

_FEWEST_WINDOWS = 256
_USUAL_CLIP = ROWS["target.clip"].default


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Scaled features and targets for every bar, to be cut into windows of `length`.

    A target is divided by recent volatility, so a gap after a flat spell would outweigh all other
    bars together. `clip` bounds its size, unless it is zero. The user's own target is left as it
    stands, and where it has a gap, `y` is NaN and the row is not learnt from.
    """

    inputs: Inputs
    scaler: Scaler
    target: Target
    x: Float32[np.ndarray, "bars features"]
    y: Float32[np.ndarray, " bars"]
    dt: Float32[np.ndarray, " bars"]
    frame: Frame
    length: int

    @classmethod
    def build(cls, bars: Bars, train: slice, settings: Sections) -> "Dataset":
        """Only the `train` rows fit the scaler."""
        wanted, chosen = settings.target, settings.features
        inputs = Inputs.fit(bars, train, chosen.columns, chosen.builtin)
        column = None if wanted.column is None else Column.fit(bars, train, wanted.column)
        features = inputs.compute(bars)
        scaler = Scaler.fit(bars, features, train, wanted.horizon, inputs)
        kind = wanted.kind if column is None else "column"
        target = Target(kind, wanted.horizon, scaler.volatility_floor, column)
        length = settings.train.sequence_length
        return cls.scaled(bars, inputs, features, scaler, target, length, wanted.clip)

    @classmethod
    def scaled(
        cls,
        bars: Bars,
        inputs: Inputs,
        features: Float32[np.ndarray, "bars features"],
        scaler: Scaler,
        target: Target,
        length: int,
        clip: float = _USUAL_CLIP,
    ) -> "Dataset":
        """With a scaler that is already fitted. It overwrites `features`."""
        frame = target.frame(bars)
        y = frame.scale(target.actual(bars)).astype(np.float32)
        if clip and target.column is None:
            np.clip(y, -clip, clip, out=y)
        dt = elapsed(bars).astype(np.float32)
        return cls(inputs, scaler, target, scaler.apply_in_place(features), y, dt, frame, length)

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
        return self.frame.restore(outputs[scored_steps(windows), 0], rows)

    def _training(self, parts: Sequence[slice]) -> tuple[Sequences, list[range]]:
        return self._windows([(rows, training_stride(rows, self.length)) for rows in parts])

    def _validation(self, parts: Sequence[slice]) -> tuple[Sequences, list[range]]:
        warm = burn_in(self.length)
        return self._windows([(slice(p.start - warm, p.stop), self.length - warm) for p in parts])

    def _windows(self, parts: Sequence[tuple[slice, int]]) -> tuple[Sequences, list[range]]:
        y, warm = np.nan_to_num(self.y)[:, None], burn_in(self.length)
        windows, ranges = windows_by_part(self.x, y, self.dt, parts, self.length, warm)
        if self.target.column is not None:
            span = slice(min(p.start for p, _ in parts), max(p.stop for p, _ in parts))
            if (gaps := np.isnan(self.y[span])).any():
                windows.table = windows.table._replace(weight=jnp.asarray(~gaps, np.float32))
        return windows, ranges


def burn_in(length: int) -> int:
    return length // 8


def training_stride(rows: slice, length: int) -> int:
    """Windows meet end to end, unless they must overlap to be numerous enough."""
    spare = rows.stop - rows.start - length
    return max(1, min(length - burn_in(length), spare // (_FEWEST_WINDOWS - 1)))
