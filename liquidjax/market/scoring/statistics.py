"""Figures of merit, in float64. A figure that does not exist is None."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float64
from scipy import special

from liquidjax.market.returns import BPS, Series, lag, rolling
from liquidjax.market.universe.layout import Layout

ByBlock = Float64[np.ndarray, "blocks trials"]

# Values that differ by less than this share of their size differ by rounding alone.
_ROUNDING = 1e-9
_FEWEST_TO_RANK = 3
_MOST_LOG = 700.0  # A float holds little more than its exponential.


def r_squared(actual: Series, forecast: Series, reference: Series | float = 0.0) -> float | None:
    """Against always forecasting `reference`: `1 − Σ(y − f)² / Σ(y − reference)²`."""
    if _is_constant(np.r_[actual, reference]) or np.all(actual == reference):
        return None
    return float(1 - np.sum((actual - forecast) ** 2) / np.sum((actual - reference) ** 2))


def information_coefficient(actual: Series, forecast: Series) -> float | None:
    """Pearson's correlation over time."""
    if _is_constant(actual) or _is_constant(forecast):
        return None
    return float(np.corrcoef(actual, forecast)[0, 1])


def rank_information_coefficient(actual: Series, forecast: Series) -> float | None:
    """Spearman's correlation over time."""
    if _is_constant(actual) or _is_constant(forecast):  # Ranks would magnify their rounding.
        return None
    return information_coefficient(*(pd.Series(x).rank().to_numpy() for x in (actual, forecast)))


def cross_sectional_ics(actual: Series, forecast: Series, layout: Layout) -> Series:
    """Spearman's correlation across the instruments, at each time that has one."""
    ours, theirs = layout.ranks(forecast), layout.ranks(actual)
    scale = np.sqrt(layout.total(ours**2) * layout.total(theirs**2))
    exists = (scale > 0) & (layout.counts >= _FEWEST_TO_RANK)
    return layout.total(ours * theirs)[exists] / scale[exists]


def t_of_mean(values: Series, horizon: int) -> float | None:
    """With a Newey–West error, for values that overlap as a `horizon` makes them."""
    if _is_constant(values):
        return None
    return float(values.mean() / newey_west_error(values, _usual_lags(len(values), horizon)))


def sharpe(pnl: Series, periods_per_year: float = 1.0) -> float | None:
    if _is_constant(pnl):
        return None
    return float(pnl.mean() / pnl.std(ddof=1) * np.sqrt(periods_per_year))


def log_growth(pnl_bps: Series) -> Series:
    """What each row adds to the log of equity. Ruin takes so much that no equity is left."""
    return np.log1p(pnl_bps / BPS, out=np.full(len(pnl_bps), -_MOST_LOG), where=pnl_bps > -BPS)


def gains(pnl_bps: Series) -> Series:
    """The compounded return so far, as a fraction, after each row."""
    return np.expm1(np.minimum(np.cumsum(log_growth(pnl_bps)), _MOST_LOG))


def drawdowns(pnl_bps: Series) -> Series:
    """How far equity is below its peak after each row, as a fraction. The start is a peak."""
    log_equity = np.cumsum(log_growth(pnl_bps))
    return 1 - np.exp(log_equity - np.maximum.accumulate(np.maximum(log_equity, 0)))


def max_drawdown(pnl_bps: Series) -> float:
    return float(drawdowns(pnl_bps).max(initial=0))


def probabilistic_sharpe(
    ratio: float, periods: int, skewness: float, kurtosis: float, benchmark: float = 0.0
) -> float:
    """The chance that the true Sharpe ratio is above `benchmark` (Bailey and López de Prado 2012).

    Both ratios are per period, and the kurtosis is raw: 3 for a normal distribution.
    """
    variance = max(1 - skewness * ratio + (kurtosis - 1) * ratio**2 / 4, 1e-12)
    return float(special.ndtr((ratio - benchmark) * np.sqrt((periods - 1) / variance)))


def chance_sharpe_exceeds(pnl: Series, benchmark: float = 0.0) -> float | None:
    """`probabilistic_sharpe` of a series."""
    if (ratio := sharpe(pnl)) is None:
        return None
    standard = (pnl - pnl.mean()) / pnl.std()
    skewness, kurtosis = float(np.mean(standard**3)), float(np.mean(standard**4))
    return probabilistic_sharpe(ratio, len(pnl), skewness, kurtosis, benchmark)


def covariance_p_value(
    forecast: Series,
    outcome: Series,
    horizon: int,
    layout: Layout | None = None,
    *,
    across: bool = False,
) -> float | None:
    """One-sided, for a positive covariance. Each series is demeaned, so drift earns nothing.

    The means are each instrument's own, or else those `across` the instruments at each time.
    """
    if _is_constant(forecast) or _is_constant(outcome):
        return None
    layout = layout or Layout.of_series(len(forecast))
    ours, theirs = (
        layout.across(values) if across else layout.along(lambda x: x - x.mean(), values)
        for values in (forecast, outcome)
    )
    statistic = t_of_mean(layout.mean(ours * theirs), layout.reach(horizon))
    return None if statistic is None else float(special.ndtr(-statistic))


def hodrick_p_value(
    forecast: Series,
    returns: Series,
    horizon: int,
    layout: Layout | None = None,
    is_forecast: Bool[np.ndarray, " returns"] | None = None,
    *,
    across: bool = False,
) -> float | None:
    """The same question as `covariance_p_value`, in terms that do not overlap (Hodrick 1992).

    Each one-bar return meets the sum of the forecasts that covered it, and means are of the past
    alone. On a random walk the products are then a martingale's steps, however slow the forecast.
    `returns` has each forecast's next one, and may start earlier. The `layout` is theirs, and
    `is_forecast` says which have a forecast: by default the last ones. With `across`, the
    forecasts are centred ranks, and each return is measured from the others' at its time.
    """
    layout = layout or Layout.of_series(len(returns))
    if is_forecast is None:
        is_forecast = np.arange(len(returns)) >= len(returns) - len(forecast)
    # Returns that never vary still differ from the mean of earlier ones, always in one direction.
    if _is_constant(forecast) or _is_constant(returns[is_forecast]):
        return None

    def leans(own: Series) -> Series:
        usual = 0 if across else np.cumsum(own) / np.arange(1, len(own) + 1)
        return rolling(own - usual, horizon)

    # The mean is of all the instruments, since the errors of each one's own would add up.
    usual = lag(np.cumsum(layout.total(returns)) / np.cumsum(layout.counts), 1)
    surprise = layout.across(returns) if across else returns - usual[layout.moment]
    surprise, layout = surprise[is_forecast], layout[is_forecast]
    products = layout.mean(layout.along(leans, forecast) * surprise)
    if not products.any():
        return None
    return float(special.ndtr(-products.sum() / np.sqrt(products @ products)))


class Exposure(NamedTuple):
    """A P&L's regression on that of holding the market."""

    alpha_t: float | None
    beta: float | None


def against_holding(pnl: Series, held: Series, horizon: int) -> Exposure:
    """Least squares of `pnl = α + β · held`. The t-statistic of α has Newey–West errors."""
    if _is_constant(pnl) or _is_constant(held):
        return Exposure(None, None)
    moves = held - held.mean()
    beta = float(moves @ pnl / (moves @ moves))
    unexplained = pnl - beta * held
    if unexplained.std() <= _ROUNDING * pnl.std():
        return Exposure(None, beta)
    alpha = unexplained.mean()
    # What each row adds to the error of α, by itself and through that of β.
    errors = (unexplained - alpha) * (1 - held.mean() * moves / moves.var())
    return Exposure(float(alpha / newey_west_error(errors, _usual_lags(len(pnl), horizon))), beta)


class Comparison(NamedTuple):
    """The result of a test of one forecast's errors against another's."""

    statistic: float
    p_value: float


def diebold_mariano(
    losses: Series, rivals: Series, horizon: int, lags: int | None = None
) -> Comparison | None:
    """One-sided, for `losses` being the lower, in the small-sample form."""
    differences, count = losses - rivals, len(losses)
    if _is_constant(differences) or count <= horizon or np.allclose(losses, rivals, _ROUNDING, 0):
        return None
    error = newey_west_error(differences, _usual_lags(count, horizon) if lags is None else lags)
    correction = np.sqrt((count - horizon) * (count - horizon + 1)) / count
    statistic = float(correction * differences.mean() / error)
    return Comparison(statistic, float(special.stdtr(count - 1, statistic)))


def compare_losses(losses: Series, rivals: Series, horizon: int, layout: Layout) -> float | None:
    """The p-value of `diebold_mariano`, on the losses' means at each time."""
    test = diebold_mariano(layout.mean(losses), layout.mean(rivals), layout.reach(horizon))
    return test.p_value if test else None


def newey_west_error(values: Series, lags: int) -> float:
    """The standard error of a mean of values that may be correlated up to `lags` apart."""
    centred = values - values.mean()
    total = centred @ centred
    for gap in range(1, min(lags, len(values) - 1) + 1):
        total += 2 * (1 - gap / (lags + 1)) * (centred[gap:] @ centred[:-gap])
    return float(np.sqrt(max(total, 0)) / len(values))


def _usual_lags(count: int, horizon: int) -> int:
    return max(2 * horizon, int(4 * (count / 100) ** (2 / 9)))


def _is_constant(values: Series) -> bool:
    return len(values) < 2 or bool(np.ptp(values) <= _ROUNDING * np.abs(values).max())


def luckiest_sharpe(variance: float, tries: int) -> float:
    """The best Sharpe ratio expected of `tries` worthless ones (Bailey and López de Prado 2014)."""
    if tries < 2:
        return 0.0
    usual, extreme = special.ndtri(1 - 1 / (tries * np.array([1, np.e])))
    return float(np.sqrt(variance) * ((1 - np.euler_gamma) * usual + np.euler_gamma * extreme))


def holm(p_values: Series, tries: int) -> Series:
    """Each p-value, corrected for being among so many `tries` (Holm 1979).

    Any tries beyond those that are given count as having failed.
    """
    order, corrected = np.argsort(p_values), np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * (tries - np.arange(len(order))))
    return corrected.clip(max=1)


def overfitting_probability(
    counts: ByBlock, sums: ByBlock, squares: ByBlock | None = None
) -> float:
    """How often the best trial on half of the blocks is in the worse half of trials on the rest.

    Trials are ranked by their Sharpe ratio or, without sums of `squares`, by their mean.
    """
    blocks, trials = sums.shape
    chosen = np.array(list(itertools.combinations(range(blocks), blocks // 2)))
    halves = np.zeros((len(chosen), blocks))
    np.put_along_axis(halves, chosen, 1, axis=1)

    def merit(half: Float64[np.ndarray, "halves blocks"]) -> Float64[np.ndarray, "halves trials"]:
        count = half @ counts
        mean = half @ sums / count
        if squares is None:
            return mean
        spread = np.sqrt(np.maximum(half @ squares / count - mean**2, 0))
        return np.divide(mean, spread, out=np.zeros_like(mean), where=spread > 0)

    later = merit(1 - halves)
    picked = np.take_along_axis(later, merit(halves).argmax(axis=1, keepdims=True), axis=1)
    rank = (later < picked).sum(axis=1) + ((later == picked).sum(axis=1) + 1) / 2
    return float(np.mean(rank / (trials + 1) <= 0.5))
