import numpy as np

from liquidjax.market.bars import COLUMNS


def assert_same(bars, expected, columns=COLUMNS):
    assert bars.interval == expected.interval
    for name in columns:
        np.testing.assert_array_equal(getattr(bars, name), getattr(expected, name), err_msg=name)


def assert_same_bars(bars, expected):
    """As `assert_same`, for a file that does not number its contracts."""
    assert_same(bars, expected, COLUMNS[:-1])
    np.testing.assert_array_equal(bars.is_roll, expected.is_roll)
