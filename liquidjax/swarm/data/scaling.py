"""The map from a quantity's own units to about unit size, and its fitting."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from liquidjax.errors import ConfigError, check_number
from liquidjax.swarm.data.columns import as_floats

_TAIL = 0.01  # The share of values at each end that do not move an input's scale.
_MOST_SPREADS = 2**14
_ROUNDING = 1e-14


class Scaling(NamedTuple):
    """What turns raw inputs into those that the networks take.

    Attributes:
        mean, spread: Each feature's. An infinite spread hides the feature.
        clip: The most spreads from its mean that a value may lie.
    """

    mean: Float[np.ndarray, " features"]
    spread: Float[np.ndarray, " features"]
    clip: float

    def apply(self, x: Any) -> Any:
        """Returns `x`, a NumPy or a JAX array, scaled. A NaN becomes zero, which is the mean."""
        xp = jnp if isinstance(x, jax.Array) else np
        x = self.standardized(x)
        return xp.minimum(xp.maximum(xp.where(xp.isnan(x), 0, x), -self.clip), self.clip)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round any value by over a thousandth of its spread."""
        return bool((np.abs(self.mean) > _MOST_SPREADS * self.spread).any())

    def standardized(self, x: Any) -> Any:
        """Returns each value's distance from its mean, in spreads. A NaN stays one."""
        with np.errstate(over="ignore", invalid="ignore"):
            return (x - self.mean) / self.spread

    def restored(self, standardized: Any) -> Any:
        """Returns `standardized` values in their own units."""
        return self.mean + self.spread * standardized

    @classmethod
    def of_inputs(cls, x: Float[np.ndarray, "rows features"]) -> Self:
        """Returns a scaling that a few wild values of `x` do not move. It hides a constant."""
        mean, spread = np.array([_robust(column[~np.isnan(column)]) for column in x.T]).T
        return cls(mean, spread, math.inf)

    @classmethod
    def of_targets(cls, y: Float[np.ndarray, "rows outputs"]) -> Self:
        """Returns each column of `y`'s mean and standard deviation, as a scaling."""
        mean, spread = np.array([_moments(column[~np.isnan(column)]) for column in y.T]).T
        fallback = np.where(mean != 0, 1e-3 * np.abs(mean), 1)
        return cls(mean, np.where(spread < np.inf, spread, fallback), math.inf)


def _moments(values: Float[np.ndarray, " n"]) -> tuple[float, float]:
    """The spread of a constant is infinite."""
    if not len(values):
        return 0.0, math.inf
    mean, spread = values.mean(dtype=float), values.std(dtype=float)
    is_constant = np.ptp(values) <= _ROUNDING * abs(mean)
    return mean, math.inf if is_constant else spread


def _robust(values: Float[np.ndarray, " n"]) -> tuple[float, float]:
    mean, spread = _moments(values)
    if spread == math.inf:
        return mean, spread
    if np.isin(values, (values.min(), values.max())).all():  # A rare flag is no outlier.
        return mean, max(spread, float(np.ptp(values)) / 4)
    inner = _moments(values.clip(*np.quantile(values, [_TAIL, 1 - _TAIL])))
    return inner if inner[1] < math.inf else (mean, spread)


def checked(scaling: Scaling, features: int) -> Scaling:
    """With a NumPy vector for each of its mean and spread, however they were given."""
    if not isinstance(scaling, Scaling):
        raise ConfigError(f"scaling is a swarm.Scaling; got {type(scaling).__name__}.")

    def vector(name: str) -> Float[np.ndarray, " features"]:
        values = as_floats(name, getattr(scaling, name)).ravel()
        if len(values) not in (1, features):
            raise ConfigError(f"This model has {features} features, and {name} has {len(values)}.")
        return np.resize(values, features)

    mean, spread = vector("mean"), vector("spread")
    if not (np.isfinite(mean).all() and (spread >= 0).all()):  # A NaN would hide its feature.
        raise ConfigError(
            "A scaling's mean must be finite, and its spread neither NaN nor negative. For data"
            " with gaps, use np.nanmean and np.nanstd."
        )
    if scaling.clip != math.inf:
        check_number("clip", scaling.clip, above=0)
    return Scaling(mean, spread, float(scaling.clip))
