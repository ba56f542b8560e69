"""Forecasts the volatility of the next five bars, which real markets do make predictable.

liquidjax tune --config configs/volatility.py --data BARS

It takes as long as a default search. docs/measurements.md has its scores, beside LightGBM's.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = liquidjax.default_config()
    config.target.kind = "volatility"
    config.target.horizon = 5
    return config
