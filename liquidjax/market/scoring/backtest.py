"""From forecasts to positions, and from positions to profit after costs."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from liquidjax.market.bars import Bars
from liquidjax.market.returns import BPS, Series, lead, mean, tradable_return
from liquidjax.market.scoring.rules import CLOSED, Rules


class SignalThresholds(NamedTuple):
    """The sizes of forecast, in basis points, that ask for a half and for a whole position."""

    low: float
    high: float


def requests(forecast: Series, thresholds: SignalThresholds) -> Series:
    size = np.abs(forecast)
    return np.sign(forecast) * (0.5 * (size >= thresholds.low) + 0.5 * (size >= thresholds.high))


def positions(forecast: Series, thresholds: SignalThresholds, horizon: int) -> Series:
    """The mean of the last `horizon` requests, before `Rules.allowed` has its say."""
    return mean(requests(forecast, thresholds), horizon) + 0.0  # Adding zero turns -0.0 into 0.0.


class Fills(NamedTuple):
    """What an order placed at each bar's close meets at the next open, under some rules."""

    sizes: Series  # Of a whole position.
    is_filled: Bool[np.ndarray, " bars"]  # Whether that open is in session.
    earned_bps: Series  # From that open to the one after, or to the session's last close.
    reopens: Bool[np.ndarray, " bars"]  # Whether that open is in a new contract or session.
    cost_bps: Series  # Of changing the position by 1.

    @classmethod
    def of(cls, bars: Bars, rows: slice, rules: Rules) -> "Fills":
        sessions = rules.sessions(bars.time, bars.interval)
        is_last = np.r_[sessions[1:] != sessions[:-1], False]
        to_close = BPS * np.log(bars.close / bars.open)
        earned = np.where(np.roll(is_last, -1), lead(to_close, 1), tradable_return(bars, 1))
        return cls(
            rules.sizes(bars, rows),
            np.r_[sessions[1:] != CLOSED, False][rows],
            earned[rows],
            (is_last | np.r_[bars.is_roll[1:], False])[rows],
            rules.cost_bps + rules.cost_points * BPS / lead(bars.open, 1)[rows],
        )

    def turnover(self, position: Series) -> Series:
        """How much each row trades, starting flat. A roll closes and reopens the position."""
        held = position * self.is_filled
        before = np.r_[0.0, held[:-1]]
        return np.where(self.reopens, np.abs(before) + np.abs(held), np.abs(held - before))

    def profit(self, position: Series) -> Series:
        """Each row's P&L in basis points."""
        gross = position * self.is_filled * self.earned_bps
        return gross - self.cost_bps * self.turnover(position) + 0.0

    def count_trades(self, position: Series) -> int:
        """Changes of position, but for those that only keep to a volatility target."""
        is_held = self.is_filled & (self.sizes > 0)
        asked = np.divide(position, self.sizes, out=np.zeros(len(position)), where=is_held)
        return int(np.count_nonzero(np.abs(np.diff(asked, prepend=0.0)) > 1e-12))
