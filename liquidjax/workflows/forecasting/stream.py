"""Forecasts a bar at a time."""

import dataclasses
from typing import Any

import numpy as np

from liquidjax.errors import DataError
from liquidjax.market import Bars
from liquidjax.market.bars import COLUMNS
from liquidjax.market.features import WARM_UP
from liquidjax.market.times import describe_interval, iso, to_time
from liquidjax.workflows.forecasting import inference
from liquidjax.workflows.forecasting.model import ForecastModel


class Stream:
    """A forecaster's live state. It gives what `predict` would on the history so far."""

    def __init__(self, model: ForecastModel, history: Bars) -> None:
        inference.check_bars(model, history, fewest=WARM_UP)
        forecasts, self._state = inference.forecast(model, history)
        self._model, self._bars = model, history[-WARM_UP:]
        self._forecasts = forecasts[-model.horizon :]

    def update(
        self,
        time: Any,
        open: float,
        high: float,
        low: float,
        close: float,
        volume: float,
        contract: int | None = None,
    ) -> tuple[float, float]:
        """Takes the bar that has just closed. A bar that is refused changes nothing.

        Args:
            time: When the bar started: a date-time, ISO 8601 text or epoch nanoseconds.
            open, high, low, close, volume: The bar.
            contract: Its id as in `Bars.contract`; a new one marks a roll. Default: unchanged.

        Returns:
            The forecast, and the position to hold from the next open (NaN for volatility).
        """
        model, time, last = self._model, to_time(time), self._bars.time[-1]
        if time <= last:
            raise DataError(f"The bar at {iso(time)} is not after the last one, at {iso(last)}.")
        if 2 * (time - last) < model.interval:
            raise DataError(
                f"The bar at {iso(time)} is too soon after {iso(last)} for a model of"
                f" {describe_interval(model.interval)} bars."
            )
        contract = self._bars.contract[-1] if contract is None else contract
        new = dict(zip(COLUMNS, (time, open, high, low, close, volume, contract), strict=True))
        columns: dict[str, Any] = {n: np.append(getattr(self._bars, n), new[n]) for n in COLUMNS}
        bars = dataclasses.replace(self._bars, **columns)
        jump = bars.open[-1] / bars.close[-2]
        if not (bars.is_roll[-1] or 1e-3 < jump < 1e3):
            raise DataError(
                f"The bar at {iso(time)} opens at {jump:.3g} times the last close. Give prices in"
                " the history's units: Databento's records count in 1e-9."
            )

        forecast, state = inference.forecast(model, bars, self._state, chunk=1)
        forecasts = np.append(self._forecasts, forecast)[-model.horizon :]
        position = model.positions(forecasts)[-1]
        self._bars, self._state, self._forecasts = bars[1:], state, forecasts
        return float(forecast[0]), float(position)
