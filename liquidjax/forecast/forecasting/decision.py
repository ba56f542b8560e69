"""What a stream gives for one instrument's bar."""

from collections.abc import Mapping
from typing import Any, Self

from liquidjax.market.forecast_columns import FORECAST


class Decision(tuple):
    """The pair `(forecast, position)`, which also has the columns of `predict` by name."""

    row: dict[str, float]

    @classmethod
    def of(cls, forecasts: Mapping[str, Any], position: float) -> Self:
        row = {name: float(value) for name, value in forecasts.items()}
        decision = cls((row.get(FORECAST, tuple(row.values())), position))
        decision.row = row | {"position": position}
        return decision

    def __getitem__(self, key: Any) -> Any:
        return self.row[key] if isinstance(key, str) else super().__getitem__(key)

    def __getattr__(self, name: str) -> float:
        if name not in vars(self).get("row", ()):
            raise AttributeError(f"This model's decisions have no {name!r}.")
        return self.row[name]
