"""What a stream gives for one instrument's bar."""

from collections.abc import Mapping
from typing import Any

from liquidjax.market.forecast_columns import FORECAST, VOLATILITY


class Decision(tuple):
    """The pair `(forecast, position)`. For quantiles, the forecast is a tuple of them.

    Attributes:
        row: The columns of `predict` by name, which `decision["q0.01"]` gives too.
    """

    row: dict[str, float]

    def __getitem__(self, key: Any) -> Any:
        """Returns the column that `key` names, or the item at that place."""
        return self.row[key] if isinstance(key, str) else super().__getitem__(key)

    @property
    def volatility_bps(self) -> float:
        """Of a volatility model, that column."""
        return self.row[VOLATILITY]


def decided(forecasts: Mapping[str, Any], position: float) -> Decision:
    row = {name: float(value) for name, value in forecasts.items()}
    found = Decision((row.get(FORECAST, tuple(row.values())), position))
    found.row = row | {"position": position}
    return found
