"""How far apart some sequences' steps are, and the time constants that suit them."""

from typing import NamedTuple, Self

import numpy as np

from liquidjax.swarm.data.arrays import Arrays, spans


class Timing(NamedTuple):
    """The times of some sequences, in the units of their `dt`.

    Attributes:
        usual: The median gap between steps, among those above zero.
        duration: The median sequence's.
        is_uneven: Whether the gaps above zero differ.
    """

    usual: float
    duration: float
    is_uneven: bool

    @classmethod
    def of(cls, arrays: Arrays) -> Self:
        dt = np.ones(len(arrays.x)) if arrays.dt is None else np.asarray(arrays.dt, float)
        dt = dt if arrays.mask is None else np.where(arrays.mask, dt, 0)
        gaps = dt[dt > 0] if dt.any() else np.ones(1)
        usual, lengths = np.median(gaps), arrays.each_length
        durations = np.add.reduceat(dt[spans(arrays.starts, lengths)], lengths.cumsum() - lengths)
        return cls(
            usual=rounded(usual),
            duration=rounded(max(np.median(durations), usual)),
            is_uneven=bool(np.ptp(gaps) > 1e-6 * usual),
        )

    def defaults(self, arrays: Arrays) -> dict[str, float]:
        """The hyperparameters that are times, for a particle that leaves them out."""
        longest = 2 * self.usual
        if not arrays.has_step_targets:
            longest = max(longest, self.duration / 4)
        constants = {"tau_min": rounded(self.usual / 100), "tau_max": rounded(longest)}
        if arrays.dt is None:
            return constants
        return constants | {"dt_zero": self.usual, "time_scale": self.usual}


def rounded(time: float) -> float:
    """To the digits that float32 keeps, so that 0.1 is shown as that."""
    return float(f"{time:.7g}")
