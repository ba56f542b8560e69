"""What a forecaster predicts, and the scale on which a network learns it."""

import dataclasses
from typing import NamedTuple

import numpy as np

from liquidjax.market.bars import Bars
from liquidjax.market.returns import Series, close_to_close, future_return, lead, root_mean_square

KINDS = ("return", "volatility")
_RECENT_BARS = 66


class Frame(NamedTuple):
    """At each bar, the forecast that an output of zero stands for, and the size of one unit."""

    origin: Series
    unit: Series

    def scale(self, values: Series) -> Series:
        return (values - self.origin) / self.unit

    def restore(self, outputs: Series, rows: slice | np.ndarray) -> Series:
        return self.origin[rows] + outputs * self.unit[rows]


@dataclasses.dataclass(frozen=True)
class Target:
    """The return over `horizon` bars, in basis points, or the log of those bars' volatility.

    Thin markets often do not move at all, so no volatility counts as less than `floor_bps`.
    """

    kind: str
    horizon: int
    floor_bps: float

    @property
    def is_traded(self) -> bool:
        return self.kind == "return"

    def actual(self, bars: Bars) -> Series:
        """What came true after each bar; NaN where that is not yet known."""
        if self.is_traded:
            return future_return(bars, self.horizon)
        return lead(np.log(self.volatility(bars, self.horizon)), self.horizon)

    def frame(self, bars: Bars) -> Frame:
        """Both targets are learnt against recent volatility, which makes any market alike."""
        recent = self.volatility(bars, _RECENT_BARS)
        if self.is_traded:
            return Frame(np.broadcast_to(0.0, len(bars)), recent * np.sqrt(self.horizon))
        return Frame(np.log(recent), np.broadcast_to(1.0, len(bars)))

    def volatility(self, bars: Bars, window: int) -> Series:
        """The root mean square of the last `window` returns, in basis points."""
        return np.maximum(root_mean_square(close_to_close(bars), window), self.floor_bps)
