"""GJR-GARCH (Glosten, Jagannathan and Runkle 1993), the usual baseline of a forecast of risk.

    r = μ + σ z        σ'² = ω + (α + γ [r < μ]) (r − μ)² + β σ²

The package `arch` fits it, with Student's t for z. Its quantiles come from filtered historical
simulation (Barone-Adesi et al. 1999), which draws each z from those that the fit left.
"""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float64

from liquidjax.market.bars import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series, close_to_close
from liquidjax.market.universe.panel import Panel

_FEWEST_RETURNS, _MOST_RETURNS = 250, 50_000
_FEWEST_PATHS, _STARTS = 10_000, 12
_MOST_VARIANCE = 1e12  # Of a path. Heavy tails can make one explode over a long horizon.
_LEAST_SCALE_BPS = 1e-6
_ERRORS = ("t", "normal")
_MOST_BIAS, _MOST_SWAY = 1.5, 0.05  # Of the mean z², and the most that one z adds to it.
_MOVING_AVERAGE = (0.0, 0.01, 0.06, 0.0, 0.93)


def why_unavailable() -> str | None:
    if importlib.util.find_spec("arch") is None:
        return 'arch is not installed. Add it with pip install "arch>=7", the extra `garch`'
    return None


class Garch(NamedTuple):
    """One instrument's fit, for returns in units of `scale_bps`."""

    mu: float
    omega: float
    alpha: float
    gamma: float
    beta: float
    residuals: Series
    scale_bps: float

    @classmethod
    def fit(cls, returns_bps: Series) -> "Garch":
        """Student's t breaks down where the price often stands still, and the normal does not.

        If both fits fail, it is a plain moving average of the squares.
        """
        from arch import arch_model  # It is slow to import.

        returns = returns_bps / (scale := _root_mean_square(returns_bps))
        with warnings.catch_warnings(action="ignore"):
            for errors in _ERRORS:
                model = arch_model(returns, o=1, dist=errors, rescale=False)
                fit: Any = model.fit(disp="off", show_warning=False)
                size = np.mean(np.minimum(fit.std_resid**2, len(returns) * _MOST_SWAY))
                if not fit.convergence_flag and 1 / _MOST_BIAS < size < _MOST_BIAS:
                    break
            else:
                fit = model.fix(_MOVING_AVERAGE)
        mu, omega, alpha, gamma, beta = fit.params.tolist()[:5]
        return cls(mu, omega, alpha, gamma, beta, np.asarray(fit.std_resid), scale)

    def next_variances(self, bars: Bars) -> Series:
        """At each close, σ² of the bar that follows."""
        from scipy import signal  # It is slow to import.

        news = self._news(close_to_close(bars) / self.scale_bps - self.mu)
        return signal.lfilter([1], [1, -self.beta], news, zi=[self.beta])[0].clip(min=1e-12)

    def volatility_bps(self, variances: Series, horizon: int) -> Series:
        """The root of the expected mean square of the `horizon` returns after those closes."""
        kept = min(1, self.alpha + self.gamma / 2 + self.beta) ** np.arange(horizon)
        renewed = self.omega * (kept.cumsum() - kept)
        return self.scale_bps * np.sqrt(kept.mean() * variances + renewed.mean() + self.mu**2)

    def quantiles_bps(
        self, variances: Series, horizon: int, levels: Sequence[float]
    ) -> Float64[np.ndarray, "rows levels"]:
        """Of the return over `horizon` bars.

        A path depends on the past only through its first σ, and smoothly. So paths are drawn from
        a few values of it, and the rest is interpolated.
        """
        rng, starts = np.random.default_rng(0), np.geomspace(1e-3, 1e3, _STARTS)
        draws = np.tile(self.residuals, -(-_FEWEST_PATHS // len(self.residuals)))
        variance, total = starts[:, None], np.zeros((_STARTS, len(draws)))
        for _ in range(horizon):
            surprise = np.sqrt(variance) * rng.permutation(draws)
            total += surprise
            variance = (self._news(surprise) + self.beta * variance).clip(0, _MOST_VARIANCE)
        in_units = np.quantile(total, levels, axis=1) / self.volatility_bps(starts, horizon)
        found = [np.interp(np.log(variances), np.log(starts), own) for own in in_units]
        spread = np.column_stack(found) * self.volatility_bps(variances, horizon)[:, None]
        return self.scale_bps * (horizon * self.mu + spread)

    def _news(self, surprise: np.ndarray) -> np.ndarray:
        return self.omega + (self.alpha + self.gamma * (surprise < 0)) * surprise**2


class Garches:
    """A fit for each instrument that has enough bars. Any other borrows the median one's shape."""

    def __init__(self, known: Panel) -> None:
        returns = {b.symbol: close_to_close(b)[: rows.stop][-_MOST_RETURNS:] for b, rows in known}
        fewest = min(_FEWEST_RETURNS, max(map(len, returns.values())))
        self._fits = {
            symbol: Garch.fit(own)
            for symbol, own in returns.items()
            if len(own) >= fewest and own.any()
        }

    def of(self, bars: Bars) -> Garch:
        """For forecasts after the bars of warm-up."""
        if bars.symbol in self._fits:
            return self._fits[bars.symbol]
        ordered = sorted(self._fits.values(), key=lambda fit: fit.beta)
        scale = _root_mean_square(close_to_close(bars[:WARM_UP]))
        return ordered[len(ordered) // 2]._replace(mu=0.0, scale_bps=scale)


def _root_mean_square(returns_bps: Series) -> float:
    return max(float(np.sqrt(np.mean(returns_bps**2))), _LEAST_SCALE_BPS)
