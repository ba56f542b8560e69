"""A metric's latest values, and their statistics.

The arithmetic is written once, for either array library: JAX inside a compiled step, and NumPy on
the host, where it then needs no compiling.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Number = Float[Array | np.ndarray, ""] | float
Values = Float[Array | np.ndarray, " window"]

TRENDS = {-1: "falling", 0: "flat", 1: "rising"}


class Window(NamedTuple):
    """Values, oldest first. Places that are not `filled` come before all that are."""

    values: Values
    filled: Bool[Array | np.ndarray, " window"]

    @classmethod
    def of(cls, values: Float[np.ndarray, " n"]) -> "Window":
        if not len(values):
            return cls(np.zeros(1), np.zeros(1, bool))
        return cls(values, np.ones(len(values), bool))

    @property
    def xp(self) -> Any:
        return jnp if isinstance(self.values, jax.Array) else np


class Ring(NamedTuple):
    """A fixed-size buffer in which the newest value replaces the oldest. A pytree."""

    values: Float[Array, " window"]
    pushed: Int[Array, ""]

    @classmethod
    def empty(cls, size: int) -> "Ring":
        return cls(jnp.zeros(size), jnp.zeros((), jnp.int32))

    def push(self, value: Number) -> "Ring":
        value = jnp.asarray(value, self.values.dtype)
        return Ring(self.values.at[self.pushed % len(self.values)].set(value), self.pushed + 1)

    def window(self) -> Window:
        xp, size = jnp if isinstance(self.values, jax.Array) else np, len(self.values)
        return Window(xp.roll(self.values, -self.pushed), xp.arange(size) >= size - self.pushed)


class Statistics(NamedTuple):
    """One metric over one window. With no samples, all but `samples` and `direction` are NaN.

    Attributes:
        samples: How many values the window holds.
        current: The latest.
        mean, minimum, maximum: Of those values.
        std: The population standard deviation.
        slope: Of the least-squares line, for one step.
        direction: The slope's sign, or 0 if it is negligible against the values' scale or noise.
    """

    samples: Any
    current: Any
    mean: Any
    std: Any
    minimum: Any
    maximum: Any
    slope: Any
    direction: Any

    @property
    def trend(self) -> str:
        """The direction as a word: "falling", "flat" or "rising"."""
        return TRENDS[int(self.direction)]


class Line(NamedTuple):
    """The least-squares line through a window, and what it leaves unexplained."""

    samples: Any
    mean: Any
    slope: Any
    slope_error: Any
    residuals: Values  # Zero where the window is not filled.
    runs_away: Any  # Whether the newest value dwarfs all of the older half.

    @classmethod
    @np.errstate(all="ignore")
    def through(cls, window: Window) -> "Line":
        (values, filled), xp = window, window.xp
        n = filled.sum().astype(values.dtype)
        # Measured from the newest value, a constant is exactly zero in any precision.
        y = xp.where(filled, values - values[-1], 0)
        offset = y.sum() / n
        x = xp.where(filled, xp.arange(len(values)) - (len(values) - (n + 1) / 2), 0)
        spread = xp.maximum(n * (n * n - 1) / 12, 0.5)  # The sum of x², kept from zero.
        slope = (x * y).sum() / spread
        residuals = xp.where(filled, y - offset - slope * x, 0)
        error = xp.sqrt((residuals**2).sum() / xp.maximum(n - 2, 1) / spread)
        runs_away = abs(values[-1]) > 10 * xp.where(x < 0, abs(values), 0).max()
        return cls(n, values[-1] + offset, slope, error, residuals, runs_away)

    @np.errstate(all="ignore")
    def is_flat(self, tolerance: float, sigmas: float) -> Any:
        """Whether it moves by under `tolerance` of its level, or within `sigmas` of chance."""
        is_slight = abs(self.slope) * (self.samples - 1) <= tolerance * abs(self.mean)
        # A blow-up is so far from any line that its own residuals would pass for noise.
        return is_slight | ((abs(self.slope) <= sigmas * self.slope_error) & ~self.runs_away)


@np.errstate(all="ignore")
def statistics(window: Window, tolerance: float, sigmas: float) -> Statistics:
    (values, filled), xp, line = window, window.xp, Line.through(window)
    figures = (
        values[-1],
        line.mean,
        xp.sqrt((xp.where(filled, values - line.mean, 0) ** 2).sum() / line.samples),
        xp.where(filled, values, xp.inf).min(),
        xp.where(filled, values, -xp.inf).max(),
        line.slope,
    )
    sign = (line.slope > 0).astype(int) - (line.slope < 0).astype(int)
    return Statistics._make(
        [
            filled.sum(),
            *(xp.where(filled[-1], figure, xp.nan) for figure in figures),
            xp.where(line.is_flat(tolerance, sigmas), 0, sign),
        ]
    )
