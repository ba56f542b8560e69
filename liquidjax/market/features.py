"""The 51 features. Each reads the current bar and at most `WARM_UP` before it, and no price level.

A number in a name is a window in bars. Moves are divided by recent volatility, so that one
network serves calm and wild markets alike.
"""

import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float32

from liquidjax.market.bars import Bars, elapsed
from liquidjax.market.returns import BPS, Series, lag, previous_close
from liquidjax.market.times import DAY, MONDAY, nanoseconds
from liquidjax.market.windows import EVERY_BAR, LAST_BAR, EveryBar, Value

WARM_UP = 200
_CHUNK = 2**15  # Rows at a time, to stay in the processor's cache.
_TINY_BPS = 1e-3  # Keeps ratios and logarithms finite where prices are flat.
_DAY_NS = nanoseconds(DAY)
_PERIODS_NS = {"day": _DAY_NS, "half_day": _DAY_NS // 2, "week": 7 * _DAY_NS}

FEATURE_NAMES = (
    *("return", "absolute_return", "gap", "body", "range", "upper_wick", "lower_wick"),
    *("close_in_range", "volume_surprise", "return_lag_1", "return_lag_2"),
    *(f"return_{window}" for window in (2, 5, 10, 22, 66, 198)),
    *(f"volatility_{window}" for window in (5, 10, 22, 66, 198)),
    *(f"range_volatility_{window}" for window in (5, 22, 66)),
    *("downside_share_22", "skew_66", "autocorrelation_66", "flat_share_22"),
    *(f"rsi_{window}" for window in (7, 14, 28)),
    *(f"trend_{window}" for window in (10, 22, 66)),
    *(f"channel_{window}" for window in (10, 22, 66)),
    *("efficiency_10", "efficiency_66"),
    *(f"volume_{window}" for window in (5, 22, 66)),
    *("day_sin", "day_cos", "half_day_sin", "half_day_cos", "week_sin", "week_cos"),
    *("elapsed", "elapsed_22"),
)
"""The names of the 51 features, in the order of their columns."""


def compute_features(bars: Bars) -> Float32[np.ndarray, "bars 51"]:
    """Computes the features that a market model takes as inputs. Its RSI is Cutler's.

    Args:
        bars: One instrument's. Own columns and other markets are left out.

    Returns:
        A row for each bar and a column for each of `FEATURE_NAMES`, not yet scaled. The first 200
        rows are warm-up, and are NaN. All others are finite.
    """
    table = np.full((len(bars), len(FEATURE_NAMES)), np.nan, np.float32)
    for start in range(WARM_UP, len(bars), _CHUNK):
        chunk = bars[start - WARM_UP : start + _CHUNK]
        rows = np.array([column[WARM_UP:] for column in _features(chunk, EVERY_BAR)], np.float32)
        table[start : start + _CHUNK] = rows.T
    return table


def last_features(bars: Bars) -> Float32[np.ndarray, " 51"]:
    """The last row of `compute_features`, for more than 200 bars."""
    return np.array(_features(bars, LAST_BAR), np.float32)


Named = Iterator[tuple[str, Value]]


def _features(bars: Bars, at: EveryBar) -> list[Value]:
    previous = previous_close(bars)
    moves = BPS * np.log(bars.close / previous)
    squares = moves**2
    volatility = _root_means(at, squares, 5, 10, 22, 66, 198)
    # The slow term keeps one move after a flat spell from looking enormous.
    unit = volatility[66] + 0.1 * volatility[198] + _TINY_BPS
    named = dict(
        [
            *_candle(bars, at, at.now(previous), unit),
            *_momentum(at, moves, unit),
            *_volatility(bars, at, volatility, unit),
            *_distribution(at, moves, squares, unit),
            *_volume(bars, at),
            *_clock(bars, at),
        ]
    )
    return [named[name] for name in FEATURE_NAMES]


def _root_means(at: EveryBar, squares: Series, *windows: int) -> dict[int, Value]:
    return {n: at.math.sqrt(total / n) for n, total in at.sums(squares, *windows).items()}


def _candle(bars: Bars, at: EveryBar, previous: Value, unit: Value) -> Named:
    def between(upper: Value, lower: Value) -> Value:
        return BPS * at.math.log(upper / lower) / unit

    opening, high, low, close = map(at.now, (bars.open, bars.high, bars.low, bars.close))
    yield "return", (move := between(close, previous))
    yield "absolute_return", abs(move)
    yield "gap", between(opening, previous)
    yield "body", between(close, opening)
    yield "range", at.math.log1p(between(high, low))
    yield "upper_wick", between(high, at.maximum(opening, close))
    yield "lower_wick", between(at.minimum(opening, close), low)
    yield "close_in_range", at.ratio(2 * close - high - low, high - low)


def _momentum(at: EveryBar, moves: Series, unit: Value) -> Named:
    for bars_ago in (1, 2):
        yield f"return_lag_{bars_ago}", at.lag(moves, bars_ago) / unit
    net = at.sums(moves, 2, 5, 7, 10, 14, 22, 28, 66, 198)
    travelled = at.sums(np.abs(moves), 7, 10, 14, 28, 66)
    for window in (2, 5, 10, 22, 66, 198):
        yield f"return_{window}", net[window] / (unit * math.sqrt(window))
    for window in (7, 14, 28):  # Cutler's RSI, from -1 to 1.
        yield f"rsi_{window}", at.ratio(net[window], travelled[window])
    for window in (10, 66):
        yield f"efficiency_{window}", at.ratio(abs(net[window]), travelled[window])
    windows = 10, 22, 66
    for window, (total, most, least) in zip(windows, at.heights(moves, windows), strict=True):
        yield f"trend_{window}", total / (window * unit * math.sqrt(window))
        yield f"channel_{window}", (most + least) / (most - least + _TINY_BPS)


def _volatility(bars: Bars, at: EveryBar, of_closes: dict[int, Value], unit: Value) -> Named:
    floor = 0.05 * unit
    for window, volatility in of_closes.items():
        yield f"volatility_{window}", at.math.log(volatility + floor)
    squares = (BPS * np.log(bars.high / bars.low)) ** 2
    for window, volatility in _root_means(at, squares, 5, 22, 66).items():
        yield f"range_volatility_{window}", at.math.log(volatility + floor)


def _distribution(at: EveryBar, moves: Series, squares: Series, unit: Value) -> Named:
    yield "downside_share_22", at.ratio(at.sum(squares * (moves < 0), 22), at.sum(squares, 22))
    yield "skew_66", at.sum(squares * moves, 66) / 66 / unit**3
    yield "autocorrelation_66", at.sum(moves * lag(moves, 1), 66) / 66 / unit**2
    yield "flat_share_22", at.sum((moves == 0).astype(float), 22) / 22


def _volume(bars: Bars, at: EveryBar) -> Named:
    size = np.log1p(bars.volume)
    yield "volume_surprise", at.now(size) - at.sum(lag(size, 1), 66) / 66
    totals = at.sums(size, 5, 22, 66, 198)
    for window in (5, 22, 66):
        yield f"volume_{window}", totals[window] / window - totals[198] / 198


def _clock(bars: Bars, at: EveryBar) -> Named:
    since_monday = at.now(bars.time.view(np.int64)) - nanoseconds(MONDAY)
    for name, period in _PERIODS_NS.items():
        angle = 2 * np.pi * ((since_monday % period) / period)
        yield f"{name}_sin", at.math.sin(angle)
        yield f"{name}_cos", at.math.cos(angle)
    pause = np.log(elapsed(bars))
    yield "elapsed", at.now(pause)
    yield "elapsed_22", at.sum(pause, 22) / 22
