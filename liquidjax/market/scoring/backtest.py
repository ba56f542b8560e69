"""From forecasts to positions, and from positions to profit after costs."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from liquidjax.market import halts
from liquidjax.market.bars import Bars
from liquidjax.market.returns import BPS, Series, as_simple, lead, mean, rolling, tradable_return
from liquidjax.market.scoring.rules import Rules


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
    """What an order placed at each bar's close meets at the next open, under some rules.

    It keeps to what a live trader knows. A session ends by the clock, and not where its bars do,
    so a position that an early close catches is held until there is a bar to trade in.
    """

    sizes: Series  # Of a whole position.
    in_session: Bool[np.ndarray, " bars"]  # Whether the clock lets a position be held next.
    is_filled: Bool[np.ndarray, " bars"]  # If not, the position before it stands.
    earned_bps: Series  # The simple return from that open to the next, or to the session's close.
    reopens: Bool[np.ndarray, " bars"]  # Whether that open is in a new contract.
    cost_bps: Series  # Of changing the position by 1.

    @classmethod
    def of(cls, bars: Bars, rows: slice, rules: Rules) -> "Fills":
        is_filler = halts.find_fillers(bars)
        traded = halts.at_last_trade(bars, is_filler)
        in_session = rules.in_session(bars.time + bars.interval, bars.interval)
        closes_out = ~in_session & ~is_filler  # At this bar's own close.
        to_close = lead(BPS * np.log(traded.close / traded.open), 1)
        earned = np.where(np.r_[closes_out[1:], False], to_close, tradable_return(traded, 1))
        return cls(
            sizes=rules.sizes(bars, rows),
            in_session=in_session[rows],
            is_filled=(closes_out | np.r_[~is_filler[1:], False])[rows],
            earned_bps=as_simple(earned[rows]),
            reopens=np.r_[bars.is_roll[1:], False][rows],
            cost_bps=rules.cost_bps + rules.cost_points * BPS / lead(traded.open, 1)[rows],
        )

    @property
    def can_trade(self) -> Bool[np.ndarray, " bars"]:
        """Whether a forecast made at each close can be acted on."""
        return self.in_session & self.is_filled

    def earned_over(self, horizon: int) -> Series:
        """The simple return of a request that stands for `horizon` rows, while in session."""
        logs = BPS * np.log1p(np.where(self.in_session, self.earned_bps, 0) / BPS)
        return as_simple(lead(rolling(logs, horizon), horizon - 1))

    def held(self, ordered: Series) -> Series:
        """At each row, the latest of the orders that could fill. Before any, it is zero."""
        if self.is_filled.all():
            return ordered
        return np.r_[0.0, ordered[self.is_filled]][np.cumsum(self.is_filled)]

    def turnover(self, position: Series) -> Series:
        """How much each row trades, starting flat. A roll closes and reopens the position."""
        held = self.held(position)
        before = np.r_[0.0, held[:-1]]
        return np.where(self.reopens, np.abs(before) + np.abs(held), np.abs(held - before))

    def profit(self, position: Series) -> Series:
        """Each row's P&L, in basis points of the equity that it began with. Ruin ends it."""
        pnl = self.held(position) * self.earned_bps - self.cost_bps * self.turnover(position) + 0.0
        pnl[rows_traded(pnl) :] = 0
        return pnl

    def count_trades(self, position: Series, pnl: Series) -> int:
        """Changes of position up to any ruin, but for those that keep to a volatility target."""
        asked = np.divide(position, self.sizes, out=np.zeros(len(position)), where=self.sizes > 0)
        changes = np.diff(self.held(asked)[: rows_traded(pnl)], prepend=0.0)
        return int(np.count_nonzero(np.abs(changes) > 1e-12))


def is_ruined(pnl: Series) -> bool:
    return bool((pnl <= -BPS).any())


def rows_traded(pnl: Series) -> int:
    """All of them, or those up to the first that loses the whole equity."""
    return int(np.argmax(pnl <= -BPS)) + 1 if is_ruined(pnl) else len(pnl)
