"""The loss of each kind of forecast at each row, and its merit against a reference."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from liquidjax.market.forecast_columns import REALISED, VOLATILITY, Values, levels_in, values_in
from liquidjax.market.returns import Series
from liquidjax.market.scoring import statistics


def pinball(actual: Series, quantiles: Values, levels: Sequence[float]) -> Series:
    """The mean over the levels τ of `max(τ (y − q), (1 − τ) (q − y))`."""
    errors = quantiles - actual[:, None]
    return np.mean(errors * ((errors > 0) - np.asarray(levels)), axis=1)


def loss(actual: Series, values: Values, levels: Sequence[float]) -> Series:
    """What a forecast is trained under: its squared error or, if it has `levels`, the pinball."""
    return pinball(actual, values, levels) if levels else (actual - values) ** 2


def of_constant(scaled: Series, levels: Sequence[float]) -> float:
    """The mean `loss` of some scaled targets' own quantiles, or else of an output of zero."""
    constant = np.quantile(scaled, levels)[None] if levels else np.zeros(1)
    return float(loss(scaled, constant, levels).mean())


def of_rows(rows: pd.DataFrame, values: Values | None = None) -> Series:
    """The `loss` of a scorecard's rows, or of other `values` at them."""
    values = values_in(rows) if values is None else values
    return loss(rows["actual"].to_numpy(), values, list(levels_in(rows).values()))


def of_risk(rows: pd.DataFrame) -> dict[str, Series]:
    """At each of a scorecard's rows, the figures that only a forecast of risk has.

    QLIKE is least where the forecast is the expected variance, however noisy the realised one is
    (Patton 2011).
    """
    if levels_in(rows):
        return {"pinball": of_rows(rows)}
    if VOLATILITY not in rows:
        return {}
    forecast = rows[VOLATILITY].to_numpy()
    ratio = (rows[REALISED].to_numpy() / forecast) ** 2
    log_ratio = 2 * (rows["actual"].to_numpy() - np.log(forecast))  # The floor keeps it finite.
    return {"qlike": ratio - log_ratio - 1, "variance_ratio": ratio}


def merit_name(rows: pd.DataFrame) -> str:
    """R² is the share of a reference's squared error that is saved, and D² that of its pinball."""
    return "d2" if levels_in(rows) else "r2"


def merit(rows: pd.DataFrame, reference: Values) -> float | None:
    if not levels_in(rows):
        return statistics.r_squared(rows["actual"].to_numpy(), values_in(rows), reference)
    whole = of_rows(rows, reference).sum()
    return float(1 - of_rows(rows).sum() / whole) if whole > 0 else None
