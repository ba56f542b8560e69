import dataclasses

import numpy as np
import pandas as pd

from liquidjax import market
from liquidjax.market.bars import COLUMNS, PRICES

FIGURES = (*PRICES, "volume")
_SIMULATED = market.simulate(400).bars
# Hourly, across the day on which New York's clocks go back and past the 12th of a month.
BARS = dataclasses.replace(
    _SIMULATED,
    time=np.datetime64("2024-10-28") + np.arange(400) * np.timedelta64(1, "h"),
    interval=np.timedelta64(1, "h"),
    **{name: (50 * getattr(_SIMULATED, name)).round(2) for name in PRICES},
)
TIMES = pd.DatetimeIndex(BARS.time, tz="UTC")
NEW_YORK = TIMES.tz_convert("America/New_York")
FRAME = pd.DataFrame({name: getattr(BARS, name) for name in FIGURES}, TIMES.rename("time"))
CLEAN = FRAME.to_csv(lineterminator="\n").splitlines()


def assert_same(bars, expected, columns=COLUMNS):
    assert bars.interval == expected.interval
    for name in columns:
        np.testing.assert_array_equal(getattr(bars, name), getattr(expected, name), err_msg=name)


def assert_same_bars(bars, expected):
    """As `assert_same`, for a file that does not number its contracts."""
    assert_same(bars, expected, COLUMNS[:-1])
    np.testing.assert_array_equal(bars.is_roll, expected.is_roll)


def make_ticks(seed=0, count=300):
    """Trades at uneven milliseconds, each with the quote around it."""
    rng = np.random.default_rng(seed)
    steps = pd.to_timedelta(rng.integers(1, 9000, count).cumsum(), "ms")
    price = 500 + rng.integers(-2, 3, count).cumsum() / 4
    bid = price - rng.integers(0, 2, count) / 4
    columns = {"price": price, "size": rng.integers(1, 50, count), "bid": bid, "ask": bid + 0.25}
    return pd.DataFrame(columns, (pd.Timestamp("2024-05-14 13:30") + steps).rename("time"))


def assert_bars_of(bars, price, size=0, rule="1min"):
    """Checks bars against what pandas makes of the ticks."""
    expected = price.resample(rule).ohlc().assign(volume=(0 * price + size).resample(rule).sum())
    expected = expected.dropna()
    assert bars.interval == pd.Timedelta(rule)
    np.testing.assert_array_equal(bars.time, expected.index)
    for name in FIGURES:
        np.testing.assert_allclose(getattr(bars, name), expected[name], rtol=1e-12, err_msg=name)
