"""The columns that forecasts come in.

A forecast of a number is the column `forecast`, and one of volatility has `volatility_bps` beside
it. Quantiles have a column for each level, such as `q0.01`.
"""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float64

from liquidjax.market.returns import Series

FORECAST, VOLATILITY = "forecast", "volatility_bps"
REALISED = "realised_bps"  # What came true of `VOLATILITY`.

Forecasts = dict[str, Series]  # By column.
Values = Float64[np.ndarray, "rows *levels"]


def quantile_name(level: float) -> str:
    return f"q{np.format_float_positional(level)}"


def levels_in(names: Iterable[str]) -> dict[str, float]:
    """The columns of quantiles and their levels, the lowest first."""
    found = {name: float(name[1:]) for name in names if re.fullmatch(r"q0?\.\d*[1-9]\d*", name)}
    return dict(sorted(found.items(), key=lambda pair: pair[1]))


def columns_in(names: Iterable[str]) -> list[str]:
    """Those that hold forecasts."""
    names = list(names)
    return [name for name in (FORECAST, VOLATILITY) if name in names] + [*levels_in(names)]


def named(contender: str, forecasts: Mapping[str, Series]) -> dict[str, Series]:
    """As a table of several contenders has them: `har`, `har_volatility_bps` or `har_q0.01`."""
    return {
        contender if column == FORECAST else f"{contender}_{column}": values
        for column, values in forecasts.items()
    }


def contenders_in(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.partition("_")[0] for name in names))


def of_contender(contender: str, table: Mapping[str, Series]) -> Forecasts:
    """The inverse of `named`."""
    parts = {name: name.partition("_") for name in table}
    own = {
        c or FORECAST: table[name] for name, (whose, _, c) in parts.items() if whose == contender
    }
    return {column: own[column] for column in columns_in(own)}


def values_in(table: pd.DataFrame | Mapping[str, Series]) -> Values:
    """Its forecast, or its quantiles side by side."""
    if levels := levels_in(table):
        return np.column_stack([table[name] for name in levels])
    return np.asarray(table[FORECAST])
