"""How far apart some sequences' steps are, and the time constants that suit them."""

from typing import NamedTuple, Self

import numpy as np

from liquidjax.swarm.data.arrays import Arrays, spans


class Timing(NamedTuple):
    """The times of some sequences, in the units of their `dt`.

    Attributes:
        usual: The median gap between steps, among those above zero.
        shortest: The shortest such gap, or a tenth of the usual one if that is longer.
        duration: The median sequence's.
        is_uneven: Whether the gaps above zero differ.
    """

    usual: float
    shortest: float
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
            shortest=rounded(max(gaps.min(), usual / 10)),
            duration=rounded(max(np.median(durations), usual)),
            is_uneven=bool(np.ptp(gaps) > 1e-6 * usual),
        )

    def defaults(self, has_step_targets: bool) -> dict[str, float]:
        """The hyperparameters that are times, for a particle that leaves them out."""
        longest = 2 * self.usual if has_step_targets else max(2 * self.usual, self.duration / 4)
        return {
            "tau_min": rounded(self.usual / 100),
            "tau_max": rounded(longest),
            "dt_min": self.shortest,
            "time_scale": self.usual,
        }


def rounded(time: float) -> float:
    """To the digits that float32 keeps, so that 0.1 is shown as that."""
    return float(f"{time:.7g}")
