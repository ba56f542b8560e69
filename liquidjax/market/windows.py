"""Two ways to evaluate a formula over windows of bars: at every bar, or at the last one alone."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float64

from liquidjax.market import returns
from liquidjax.market.returns import Series

Value = Any  # A series at every bar, or a number at the last.


class EveryBar:
    """The operations of which features are made, worked out at every bar."""

    math: Any = np  # Has the `log`, `log1p`, `sqrt`, `sin` and `cos` of a value.
    maximum: Any = np.maximum
    minimum: Any = np.minimum

    def now(self, values: np.ndarray) -> Value:
        return values

    def lag(self, values: Series, bars: int) -> Value:
        return returns.lag(values, bars)

    def sum(self, values: Series, window: int) -> Value:
        return returns.rolling(values, window)

    def sums(self, values: Series, *windows: int) -> dict[int, Value]:
        return {window: self.sum(values, window) for window in windows}

    def ratio(self, top: Value, bottom: Value) -> Value:
        """Zero where `bottom` is not positive."""
        return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)

    def heights(self, moves: Series, windows: Sequence[int]) -> Iterator[tuple[Value, ...]]:
        """The sum, most and least of how far the close stands above each close of a window.

        The windows must ascend, and each result holds only until the next is asked for.
        """
        above, total, most, least = np.zeros((4, len(moves)))
        for window in range(2, windows[-1] + 1):
            above[window - 2 :] += moves[: len(moves) - window + 2]
            total += above
            np.maximum(most, above, out=most)
            np.minimum(least, above, out=least)
            if window in windows:
                yield total, most, least


class LastBar(EveryBar):
    """Many times as quick for one bar. Its sums round differently, in float64's last bits."""

    math, maximum, minimum = math, max, min

    def now(self, values: np.ndarray) -> Value:
        return values.item(-1)

    def lag(self, values: Series, bars: int) -> Value:
        return values.item(-1 - bars)

    def sum(self, values: Series, window: int) -> Value:
        return _masks(len(values), window).dot(values).item()

    def sums(self, values: Series, *windows: int) -> dict[int, Value]:
        return dict(zip(windows, _masks(len(values), *windows).dot(values).tolist(), strict=True))

    def ratio(self, top: Value, bottom: Value) -> Value:
        return top / bottom if bottom > 0 else 0.0

    def heights(self, moves: Series, windows: Sequence[int]) -> Iterator[tuple[Value, ...]]:
        above = np.add.accumulate(moves[: -windows[-1] : -1]).tolist()
        for window in windows:
            heights = [0.0, *above[: window - 1]]
            yield sum(heights), max(heights), min(heights)


@functools.lru_cache
def _masks(length: int, *windows: int) -> Float64[np.ndarray, "windows length"]:
    """A product with these gives each window's sum, in less time than one call of `sum` takes."""
    return (np.arange(length, 0, -1) <= np.array(windows)[:, None]).astype(float)


EVERY_BAR, LAST_BAR = EveryBar(), LastBar()
