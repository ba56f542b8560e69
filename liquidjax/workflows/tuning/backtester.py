"""A trial's validation backtest: its thresholds, and the Sharpe objective."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest, statistics
from liquidjax.market.scoring.backtest import Fills, SignalThresholds
from liquidjax.market.scoring.verdict import FEWEST_TRADES
from liquidjax.search import Dimension
from liquidjax.workflows.settings import THRESHOLDS

_QUANTILES = (0.0, 0.3, 0.5, 0.7, 0.85, 0.95)


class Outcome(NamedTuple):
    thresholds: SignalThresholds
    pnl: Series
    sharpe: float | None
    trades: int

    @property
    def objective(self) -> float:
        """Lower is better. A good Sharpe ratio from few trades counts for less."""
        if self.sharpe is None:
            return 0.0
        return -self.sharpe * (min(1, self.trades / FEWEST_TRADES) if self.sharpe > 0 else 1)


@dataclasses.dataclass(frozen=True)
class Backtester:
    """Trades any forecasts on some stretches of bars, starting each one flat."""

    stretches: Sequence[Fills]
    horizon: int
    cost_bps: float
    bars_per_year: float

    def trade(self, forecast: Series, thresholds: SignalThresholds) -> Outcome:
        ends = np.cumsum([len(fills.rolls) for fills in self.stretches])[:-1]
        held = [backtest.positions(f, thresholds, self.horizon) for f in np.split(forecast, ends)]
        pairs = zip(held, self.stretches, strict=True)
        pnl = np.concatenate([backtest.profit(*pair, self.cost_bps) for pair in pairs])
        sharpe = statistics.sharpe(pnl, self.bars_per_year)
        return Outcome(thresholds, pnl, sharpe, sum(map(backtest.count_trades, held)))

    def best(self, forecast: Series, candidates: list[SignalThresholds]) -> Outcome:
        outcomes = (self.trade(forecast, thresholds) for thresholds in candidates)
        return min(outcomes, key=lambda outcome: outcome.objective)


def sweep(forecast: Series, space: Mapping[str, Dimension] | None = None) -> list[SignalThresholds]:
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
