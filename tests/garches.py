"""Daily bars from a GJR-GARCH process, whose true variance and quantiles are known."""

import numpy as np
import pandas as pd
from scipy import stats

from liquidjax import market
from tests.universes import DAY

OMEGA, ALPHA, GAMMA, BETA, FREEDOM = 400.0, 0.08, 0.14, 0.81, 7
LEVELS = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
SHOCK = stats.t(FREEDOM, scale=(1 - 2 / FREEDOM) ** 0.5)


def step(variance, move):
    return OMEGA + (ALPHA + GAMMA * (move < 0)) * move**2 + BETA * variance


def simulate(days, count=1, seed=0):
    """A universe, and by symbol the true deviation of the return after each bar, in bps.

    Half of each shock's variance is the market's.
    """
    rng = np.random.default_rng(seed)
    normal = (rng.standard_normal((days, 1)) + rng.standard_normal((days, count))) / 2**0.5
    shocks = normal * np.sqrt((FREEDOM - 2) / rng.chisquare(FREEDOM, (days, 1)))
    moves, variances = np.zeros((days, count)), np.full((days + 1, count), 1e4)
    for day in range(days):
        moves[day] = variances[day] ** 0.5 * shocks[day]
        variances[day + 1] = step(variances[day], moves[day])
    time, members = pd.bdate_range("1990-01-01", periods=days).to_numpy(), []
    for number, own in enumerate(moves.T / 1e4):
        close = 50 * np.exp(np.cumsum(own))
        opens = close * np.exp(-own)
        prices = opens, np.maximum(opens, close), np.minimum(opens, close), close
        columns = time, *prices, np.full(days, 1e4), np.zeros(days)
        members.append(market.Bars(*columns, interval=DAY, symbol=f"G{number}"))
    return market.Universe(members), {f"G{n}": own**0.5 for n, own in enumerate(variances[1:].T)}


def truth(universe, deviations, levels=LEVELS):
    """The true quantiles of each next return, as `score` takes them."""
    tables = (
        pd.DataFrame({"time": bars.time, "symbol": bars.symbol}).assign(
            **{f"q{level}": deviations[bars.symbol] * SHOCK.ppf(level) for level in levels}
        )
        for bars in universe
    )
    return pd.concat(tables, ignore_index=True)
