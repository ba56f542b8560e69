"""From positions to profit after costs."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from liquidjax.market import halts
from liquidjax.market.bars import Bars
from liquidjax.market.returns import BPS, Series, as_simple, lead, rolling, tradable_return
from liquidjax.market.scoring import portfolio
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.universe.absences import leaves
from liquidjax.market.universe.layout import ByTime, Layout
from liquidjax.market.universe.panel import Panel

Flags = Bool[np.ndarray, " rows"]


class Fills(NamedTuple):
    """What an order placed at each row's close meets at the next open, under some rules.

    It keeps to what a live trader knows. A session ends by the clock, and not where its bars do,
    so a position that an early close catches is held until there is a bar to trade in. Where an
    instrument leaves, its position is closed at the last price.
    """

    layout: Layout
    sizes: Series  # Of a whole position.
    in_session: Flags  # Whether a position may be held next.
    is_filled: Flags  # If not, the position before it stands.
    is_last: Flags  # Before its instrument leaves.
    earned_bps: Series  # The simple return from that open to the next, or to the session's close.
    reopens: Flags  # Whether that open is in a new contract.
    cost_bps: Series  # Of changing the position by 1.

    @classmethod
    def of(cls, panel: Panel, rules: Rules) -> "Fills":
        def at_rows(bars: Bars, rows: slice) -> dict[str, np.ndarray]:
            opens = next_opens(bars, rules, leaves(panel.universe, bars))
            return {name: column[rows] for name, column in opens.items()}

        return cls(panel.layout, portfolio.sizes(panel, rules), **panel.each_named(at_rows))

    @property
    def can_trade(self) -> Flags:
        """Whether a forecast made at each close can be acted on."""
        return self.in_session & self.is_filled

    def held(self, ordered: Series) -> Series:
        """At each row, the latest of the orders that could fill. Before any, it is zero."""
        held = np.where(self.is_filled & ~self.is_last, ordered, 0.0)
        if self.is_filled.all():
            return held
        is_new = self.is_filled | self.layout.is_first
        return held[is_new][np.cumsum(is_new) - 1]

    def turnover(self, position: Series) -> Series:
        """How much each row trades, starting flat. A roll closes and reopens the position."""
        held = self.held(position)
        before = self.layout.previous(held)
        return np.where(self.reopens, np.abs(before) + np.abs(held), np.abs(held - before))

    def profit(self, position: Series) -> Series:
        """Each row's P&L, in basis points of the equity that it began with. Ruin ends it."""
        pnl = self.held(position) * self.earned_bps - self.cost_bps * self.turnover(position) + 0.0
        pnl[~self.is_solvent(pnl)] = 0
        return pnl

    def is_solvent(self, pnl: Series) -> Flags:
        """The rows up to the first time that loses the whole equity."""
        return self.layout.moment < times_traded(self.layout.total(pnl))

    def count_trades(self, position: Series, pnl: Series) -> int:
        """Changes of position up to any ruin, but for those that only keep its risk steady."""
        asked = np.divide(position, self.sizes, out=np.zeros(len(position)), where=self.sizes > 0)
        held = self.held(asked)
        is_changed = np.abs(held - self.layout.previous(held)) > 1e-12
        return int(np.count_nonzero(is_changed & self.is_solvent(pnl)))

    def standing(self, held: Series) -> ByTime:
        """The sum of what is held after each time, also of instruments that had no bar then."""
        return np.cumsum(self.layout.total(held - self.layout.previous(held)))


def next_opens(bars: Bars, rules: Rules, is_last: Flags) -> dict[str, np.ndarray]:
    """The fields of `Fills` that one instrument's bars decide, at each of them."""
    # A last bar with a new price may be a delisting's, at which nothing traded.
    has_last_price = is_last & (np.diff(bars.close, prepend=bars.close[0]) != 0)
    is_filler = halts.find_fillers(bars) & ~has_last_price
    traded = halts.at_last_trade(bars, is_filler)
    in_session = rules.in_session(bars.time + bars.interval, bars.interval) & ~is_last
    closes_out = ~in_session & ~is_filler | is_last  # At this bar's own close.
    to_close = lead(BPS * np.log(traded.close / traded.open), 1)
    earned = np.where(np.r_[closes_out[1:], False], to_close, tradable_return(traded, 1))
    price = np.where(is_last, traded.close, lead(traded.open, 1))
    return {
        "in_session": in_session,
        "is_filled": closes_out | np.r_[~is_filler[1:], False],
        "is_last": is_last,
        "earned_bps": as_simple(np.where(is_last, 0.0, earned)),
        "reopens": np.r_[bars.is_roll[1:], False],
        "cost_bps": rules.cost_bps + rules.cost_points * BPS / price,
    }


def earned_over(in_session: Flags, earned_bps: Series, horizon: int) -> Series:
    """Along one instrument, the simple return of a request that stands for `horizon` rows."""
    logs = BPS * np.log1p(np.where(in_session, earned_bps, 0) / BPS)
    return as_simple(lead(rolling(logs, horizon), horizon - 1))


def is_ruined(pnl: ByTime) -> bool:
    return bool((pnl <= -BPS).any())


def times_traded(pnl: ByTime) -> int:
    """All of them, or those up to the first that loses the whole equity."""
    return int(np.argmax(pnl <= -BPS)) + 1 if is_ruined(pnl) else len(pnl)
