"""From bars to the sequences that the swarm trains on."""

import dataclasses

import numpy as np
from jaxtyping import Float, Float32

from liquidjax.market import Bars, compute_features
from liquidjax.market.bars import elapsed
from liquidjax.market.returns import Series, future_return
from liquidjax.market.scaling import Scaler
from liquidjax.swarm import Sequences
from liquidjax.swarm.sequences import scored_steps

_FEWEST_WINDOWS = 256


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Scaled features and targets for every bar, to be cut into windows of `length`."""

    scaler: Scaler
    x: Float32[np.ndarray, "bars features"]
    y: Float32[np.ndarray, " bars"]
    dt: Float32[np.ndarray, " bars"]
    unit_bps: Series
    length: int

    @classmethod
    def build(cls, bars: Bars, train: slice, horizon: int, length: int) -> "Dataset":
        """Only the `train` rows fit the scaler."""
        features = compute_features(bars)
        scaler = Scaler.fit(bars, features, train, horizon)
        unit = scaler.target_unit(bars, horizon)
        y = (future_return(bars, horizon) / unit).astype(np.float32)
        dt = elapsed(bars).astype(np.float32)
        return cls(scaler, scaler.apply_in_place(features), y, dt, unit, length)

    def training(self, rows: slice) -> Sequences:
        return self._windows(rows, training_stride(rows, self.length))

    def validation(self, rows: slice) -> Sequences:
        """Scores each of `rows` once. Earlier bars warm the first window up."""
        return self._windows(slice(rows.start - burn_in(self.length), rows.stop))

    def forecasts(
        self, windows: Sequences, outputs: Float[np.ndarray, "n time 1"], rows: slice
    ) -> Series:
        """A network's outputs on `validation(rows)`, as a forecast in basis points for each row."""
        return outputs[scored_steps(windows), 0] * self.unit_bps[rows]

    def _windows(self, rows: slice, stride: int | None = None) -> Sequences:
        x, y, dt = self.x[rows], self.y[rows], self.dt[rows]
        return Sequences.windows(x, y, self.length, stride, burn_in(self.length), dt)


def burn_in(length: int) -> int:
    return length // 8


def training_stride(rows: slice, length: int) -> int:
    """Windows meet end to end, unless they must overlap to be numerous enough."""
    spare = rows.stop - rows.start - length
    return max(1, min(length - burn_in(length), spare // (_FEWEST_WINDOWS - 1)))
