"""Trades forecasts on the validation bars, and finds the thresholds that suit them."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from liquidjax.forecast.settings import THRESHOLDS
from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest, portfolio, statistics
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.verdict import FEWEST_TRADES
from liquidjax.search.space import Space

_QUANTILES = (0.0, 0.3, 0.5, 0.7, 0.85, 0.95)


class Outcome(NamedTuple):
    """How some thresholds did. They were the best of so many `variants`. `pnl` is by time."""

    thresholds: SignalThresholds
    pnl: Series
    sharpe: float | None
    trades: int
    variants: int = 1

    @property
    def objective(self) -> float:
        """Lower is better. A good Sharpe ratio from few trades counts for less.

        One that ends in ruin counts for nothing.
        """
        if self.sharpe is None or (self.sharpe > 0 and backtest.is_ruined(self.pnl)):
            return 0.0
        return -self.sharpe * (min(1, self.trades / FEWEST_TRADES) if self.sharpe > 0 else 1)


@dataclasses.dataclass(frozen=True)
class Backtester:
    """Trades any forecasts on some stretches of bars, starting each one flat."""

    stretches: Sequence[Fills]
    horizon: int
    rules: Rules
    bars_per_year: float

    def trade(self, forecast: Series, thresholds: SignalThresholds) -> Outcome:
        ends = np.cumsum([len(fills.sizes) for fills in self.stretches])[:-1]
        profits, trades = [], 0
        for part, fills in zip(np.split(forecast, ends), self.stretches, strict=True):
            layout, requests = fills.layout, portfolio.requests(part, thresholds, self.rules)
            asked = layout.rolling_mean(requests, self.horizon)
            position = portfolio.positions(asked, fills.sizes, layout, self.rules)
            profits.append(layout.total(pnl := fills.profit(position)))
            trades += fills.count_trades(position, pnl)
        pnl = np.concatenate(profits)
        return Outcome(thresholds, pnl, statistics.sharpe(pnl, self.bars_per_year), trades)

    def best(self, forecast: Series, space: Space | None = None) -> Outcome:
        """That of the best thresholds in a `sweep`."""
        candidates = sweep(forecast, space)
        outcomes = (self.trade(forecast, thresholds) for thresholds in candidates)
        return min(outcomes, key=lambda outcome: outcome.objective)._replace(
            variants=len(candidates)
        )


def sweep(forecast: Series, space: Space | None = None) -> list[SignalThresholds]:
    """Pairs from the forecast's own quantiles and from the space. A fixed threshold stays fixed.

    The quantiles matter because a typical forecast is 0.03 bps on minute bars and 5 on daily ones.
    """
    quantiles = np.quantile(np.abs(forecast), _QUANTILES).tolist()
    lows = highs = quantiles
    if space is not None:
        lows, highs = (
            [range_.low] if range_.is_fixed else [*quantiles, range_.low, range_.decode(0.5)]
            for range_ in (space[name] for name in THRESHOLDS)
        )
    pairs = list(itertools.product(lows, highs))
    in_order = [pair for pair in pairs if pair[0] <= pair[1]] or pairs
    return sorted({SignalThresholds(*sorted(map(float, pair))) for pair in in_order})
