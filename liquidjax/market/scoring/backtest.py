"""From forecasts to positions, and from positions to profit after costs."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from liquidjax.market.bars import Bars
from liquidjax.market.returns import Series, mean, tradable_return


class SignalThresholds(NamedTuple):
    """The sizes of forecast, in basis points, that ask for a half and for a whole position."""

    low: float
    high: float


def requests(forecast: Series, thresholds: SignalThresholds) -> Series:
    size = np.abs(forecast)
    return np.sign(forecast) * (0.5 * (size >= thresholds.low) + 0.5 * (size >= thresholds.high))


def positions(forecast: Series, thresholds: SignalThresholds, horizon: int) -> Series:
    """The mean of the last `horizon` requests."""
    return mean(requests(forecast, thresholds), horizon) + 0.0  # Adding zero turns -0.0 into 0.0.


class Fills(NamedTuple):
    """What an order placed at each bar's close meets at the next open."""

    earned_bps: Series  # From that open to the one after.
    rolls: Bool[np.ndarray, " bars"]  # Whether that open is in a new contract.

    @classmethod
    def of(cls, bars: Bars, rows: slice) -> "Fills":
        return cls(tradable_return(bars, 1)[rows], np.r_[bars.is_roll[1:], False][rows])


def profit(position: Series, fills: Fills, cost_bps: float) -> Series:
    """Each row's P&L in basis points, starting flat. A roll closes and reopens the position."""
    held = np.r_[0.0, position[:-1]]
    traded = np.where(fills.rolls, np.abs(held) + np.abs(position), np.abs(position - held))
    return position * fills.earned_bps - cost_bps * traded + 0.0


def count_trades(position: Series) -> int:
    return int(np.count_nonzero(np.diff(position, prepend=0.0)))
