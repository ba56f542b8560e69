"""An invented market with a planted signal of known strength.

With `r` a bar's return over its volatility, `v` its volume surprise and `dt` the bars elapsed:

    m ← a m + √(1 − a²) r v,   a = exp(−dt / 3)
    next r = √strength · m + √(1 − strength) · noise

So moves on high volume continue, and moves on low volume reverse. `m` has unit variance, which
makes `strength` the R² of the best possible forecast. It is a product, so a linear model of the
features finds under a tenth of it, and a running sum, so the last bar shows only about half.

From the bar `flip_at` on, `√strength` takes the other sign: a change of regime that leaves the
market as predictable as it was, and makes what was learnt of it wrong.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from liquidjax.errors import ConfigError, check_number
from liquidjax.market.bars import Bars
from liquidjax.market.returns import BPS, Series
from liquidjax.market.times import DAY, SECOND

_INTERVAL = 60 * SECOND
_VOLATILITY_BPS = 10.0
_MEMORY_BARS = 3.0


class Simulation(NamedTuple):
    """A simulated market.

    Attributes:
        bars: Its bars.
        signal: At each bar, the planted part of the next return, in basis points.
    """

    bars: Bars
    signal: Series


def simulate(
    bars: int = 40_000,
    *,
    strength: float = 0.1,
    drift_bps: float = 0.0,
    bounce_bps: float = 0.0,
    flip_at: int | None = None,
    seed: int = 0,
    symbol: str = "SIM",
) -> Simulation:
    """Simulates minute bars, with missing minutes, nights and weekends.

    Args:
        bars: How many.
        strength: The R² of the true signal; 0 gives a random walk.
        drift_bps: The mean return a bar. A typical move is 10.
        bounce_bps: Half the bid-ask spread: each open and close prints that far up or down.
        flip_at: The first bar, counted from 0, whose return has the signal's sign reversed.
        seed: Seeds every draw.
        symbol: The instrument's name.

    Returns:
        The `.bars`, and the planted `.signal`.

    Examples:
        >>> len(market.simulate(1000, strength=0).bars)
        1000
    """
    check_number("bars", bars, whole=True, at_least=2, below=10**8 // 2)
    check_number("strength", strength, at_least=0, below=1)
    check_number("drift_bps", drift_bps)
    check_number("bounce_bps", bounce_bps, at_least=0)
    if flip_at is not None:
        check_number("flip_at", flip_at, whole=True, at_least=0, below=bars)
    check_number("seed", seed, whole=True, at_least=0)
    rng = np.random.default_rng(seed)
    time = _trading_minutes(bars, rng)
    keep = np.exp(-np.diff(time, prepend=time[0]) / _INTERVAL / _MEMORY_BARS)
    noise, surprise, shocks = rng.standard_normal((3, bars))
    # Bounding the surprise keeps the product's tails thin; 0.797 restores its unit variance.
    push = np.sqrt(1 - keep**2) * np.tanh(2 * surprise) / 0.797

    weight, noise = np.full(bars + 1, strength**0.5), noise * (1 - strength) ** 0.5
    if flip_at is not None:
        weight[flip_at:] *= -1
    standard, memory, mood = np.zeros((3, bars + 1))
    m = level = 0.0
    for t in range(bars):
        standard[t] = r = weight[t] * m + noise[t]
        memory[t] = m = keep[t] * m + push[t] * r
        mood[t + 1] = level = 0.995 * level + 0.025 * shocks[t]
    volatility = _VOLATILITY_BPS * np.exp(mood)

    middle = np.cumsum(np.r_[0, volatility[:-1] * standard[:-1] + drift_bps])
    opens, closes = np.array([middle[:-1], middle[1:]]) + bounce_bps * rng.choice(
        [-1, 1], (2, bars)
    )
    up, down = 0.5 * volatility[:-1] * np.abs(rng.standard_normal((2, bars)))

    if np.abs(middle).max() > 12 * BPS:
        raise ConfigError(
            f"Over {bars:,} bars, drift_bps={drift_bps} takes the price out of range."
        )

    def price(log_bps: Series) -> Series:
        return np.rint(100e9 * np.exp(log_bps / BPS)) / 1e9  # DBN keeps nine decimals.

    simulated = Bars(
        time=time,
        open=price(opens),
        high=price(np.maximum(opens, closes) + up),
        low=price(np.minimum(opens, closes) - down),
        close=price(closes),
        volume=np.rint(1000 * np.exp(0.5 * surprise)),
        contract=np.ones(bars, np.int64),
        interval=_INTERVAL,
        symbol=symbol,
    )
    return Simulation(simulated, weight[1:] * memory[:-1] * volatility[1:])


def _trading_minutes(count: int, rng: np.random.Generator) -> Shaped[np.ndarray, " count"]:
    """Weekdays from 01:00 to 23:00 UTC, with about one minute in seven missing."""
    day, minute = np.divmod(np.cumsum(rng.geometric(6 / 7, count)) - 1, 22 * 60)
    week, weekday = np.divmod(day, 5)
    monday = np.datetime64("2020-01-06T01:00", "ns")
    return monday + (7 * week + weekday) * DAY + minute * _INTERVAL
