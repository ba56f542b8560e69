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
