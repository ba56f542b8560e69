"""The 51 features. Each reads the current bar and at most `WARM_UP` before it, and no price level.

A number in a name is a window in bars. Moves are divided by recent volatility, so that one
network serves calm and wild markets alike.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float32

from liquidjax.market import returns
from liquidjax.market.bars import Bars, elapsed
from liquidjax.market.returns import BPS, Series, lag, mean, rolling, root_mean_square
from liquidjax.market.times import DAY, MONDAY

WARM_UP = 200
_CHUNK = 2**15  # Rows at a time, to stay in the processor's cache.
_TINY_BPS = 1e-3  # Keeps ratios and logarithms finite where prices are flat.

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


def compute_features(bars: Bars) -> Float32[np.ndarray, "bars 51"]:
    """A row for each bar and a column for each of `FEATURE_NAMES`, not yet scaled.

    The first 200 rows are warm-up, and are NaN. All others are finite.
    """
    table = np.full((len(bars), len(FEATURE_NAMES)), np.nan, np.float32)
    for start in range(WARM_UP, len(bars), _CHUNK):
        chunk = bars[start - WARM_UP : start + _CHUNK]
        moves = returns.close_to_close(chunk)
        # The slow term keeps one move after a flat spell from looking enormous.
        unit = root_mean_square(moves, 66) + 0.1 * root_mean_square(moves, 198) + _TINY_BPS
        columns = dict(
            [
                *_last_bar(chunk, moves, unit),
                *_momentum(moves, unit),
                *_volatility(chunk, moves, unit),
                *_volume(chunk),
                *_clock(chunk),
            ]
        )
        rows = np.array([columns[name][WARM_UP:] for name in FEATURE_NAMES], np.float32)
        table[start : start + _CHUNK] = rows.T
    return table


Named = Iterator[tuple[str, Series]]


def _last_bar(bars: Bars, moves: Series, unit: Series) -> Named:
    def between(upper: Series, lower: Series) -> Series:
        return BPS * np.log(upper / lower) / unit

    yield "return", moves / unit
    yield "absolute_return", np.abs(moves) / unit
    yield "gap", returns.gaps(bars) / unit
    yield "body", between(bars.close, bars.open)
    yield "range", np.log1p(between(bars.high, bars.low))
    yield "upper_wick", between(bars.high, np.maximum(bars.open, bars.close))
    yield "lower_wick", between(np.minimum(bars.open, bars.close), bars.low)
    yield "close_in_range", _ratio(2 * bars.close - bars.high - bars.low, bars.high - bars.low)


def _momentum(moves: Series, unit: Series) -> Named:
    for bars_ago in (1, 2):
        yield f"return_lag_{bars_ago}", lag(moves, bars_ago) / unit
    for window in (2, 5, 10, 22, 66, 198):
        yield f"return_{window}", rolling(moves, window) / (unit * np.sqrt(window))
    for window in (7, 14, 28):  # Cutler's RSI, from -1 to 1.
        yield f"rsi_{window}", _ratio(rolling(moves, window), rolling(np.abs(moves), window))
    for window in (10, 66):
        net = np.abs(rolling(moves, window))
        yield f"efficiency_{window}", _ratio(net, rolling(np.abs(moves), window))

    # Walk back through earlier closes, keeping how far the current one stands above each.
    above, total, most, least = np.zeros((4, len(moves)))
    for window in range(2, 67):
        above[window - 2 :] += moves[: len(moves) - window + 2]
        total += above
        np.maximum(most, above, out=most)
        np.minimum(least, above, out=least)
        if window in (10, 22, 66):
            yield f"trend_{window}", total / (window * unit * np.sqrt(window))
            yield f"channel_{window}", (most + least) / (most - least + _TINY_BPS)


def _volatility(bars: Bars, moves: Series, unit: Series) -> Named:
    floor = 0.05 * unit
    for window in (5, 10, 22, 66, 198):
        yield f"volatility_{window}", np.log(root_mean_square(moves, window) + floor)
    ranges = BPS * np.log(bars.high / bars.low)
    for window in (5, 22, 66):
        yield f"range_volatility_{window}", np.log(root_mean_square(ranges, window) + floor)
    squares = moves**2
    yield "downside_share_22", _ratio(rolling(squares * (moves < 0), 22), rolling(squares, 22))
    yield "skew_66", mean(squares * moves, 66) / unit**3
    yield "autocorrelation_66", mean(moves * lag(moves, 1), 66) / unit**2
    yield "flat_share_22", mean((moves == 0).astype(float), 22)


def _volume(bars: Bars) -> Named:
    size = np.log1p(bars.volume)
    yield "volume_surprise", size - lag(mean(size, 66), 1)
    usual = mean(size, 198)
    for window in (5, 22, 66):
        yield f"volume_{window}", mean(size, window) - usual


def _clock(bars: Bars) -> Named:
    since_monday = bars.time - MONDAY
    for name, period in (("day", DAY), ("half_day", DAY // 2), ("week", 7 * DAY)):
        angle = 2 * np.pi * ((since_monday % period) / period)
        yield f"{name}_sin", np.sin(angle)
        yield f"{name}_cos", np.cos(angle)
    pause = np.log(elapsed(bars))
    yield "elapsed", pause
    yield "elapsed_22", mean(pause, 22)


def _ratio(top: Series, bottom: Series) -> Series:
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)
