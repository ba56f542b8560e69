"""A saved model, put to use a bar at a time."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from liquidjax.errors import DataError, warn
from liquidjax.market import Bars
from liquidjax.market.bars import COLUMNS, as_markets, closed, find_name, own_column
from liquidjax.market.features import WARM_UP
from liquidjax.market.io.symbols import is_continuous
from liquidjax.market.times import describe_interval, iso, to_time
from liquidjax.workflows.forecasting import inference
from liquidjax.workflows.forecasting.model import ForecastModel


class Stream:
    """A forecaster's live state. It gives what `predict` would on the history so far."""

    def __init__(self, model: ForecastModel, history: Bars) -> None:
        inference.check_bars(model, history, fewest=WARM_UP)
        inference.warn_of_symbol(model, history)
        inference.warn_of_history(model, history)
        forecasts, self._state = inference.forecast(model, history)
        self._wants_contract = history.is_roll.any() or is_continuous(history.symbol or "")
        model.inputs.warn_of_markets(history[-1:])
        recent = history[-WARM_UP:]
        extra = {name: own_column(recent, name) for name in model.inputs.columns}
        also = [_latest(other, recent) for other in recent.also]
        self._model, self._bars = model, dataclasses.replace(recent, extra=extra, also=also)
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
        *,
        extra: Mapping[str, float | None] | None = None,
        also: Sequence[Bars] = (),
    ) -> tuple[float, float]:
        """Takes the bar that has just closed. A bar that is refused changes nothing.

        Args:
            time: When the bar started: a date-time, ISO 8601 text or epoch nanoseconds.
            open, high, low, close, volume: The bar.
            contract: Its id as in `Bars.contract`; a new one marks a roll. Default: unchanged.
            extra: The bar's value of each of the model's own columns; None or NaN for a gap.
            also: Each other market's bars since the last update, which may be none. Any that the
                stream has seen, or that have not yet closed, are passed over.

        Returns:
            The forecast, and the position to hold from the next open (NaN if it is not traded).
        """
        model, time, last = self._model, to_time(time), self._bars.time[-1]
        if time <= last:
            raise DataError(f"The bar at {iso(time)} is not after the last one, at {iso(last)}.")
        if 2 * (time - last) < model.interval:
            raise DataError(
                f"The bar at {iso(time)} is too soon after {iso(last)} for a model of"
                f" {describe_interval(model.interval)} bars."
            )
        if contract is None:
            contract = self._bars.contract[-1]
            if self._wants_contract:
                warn(
                    "This series rolls from one contract to the next, so give `update` each bar's"
                    " contract=. Without it, the jump at a roll is taken for a move of the market."
                )
                self._wants_contract = False
        new = dict(zip(COLUMNS, (time, open, high, low, close, volume, contract), strict=True))
        columns: dict[str, Any] = {n: np.append(getattr(self._bars, n), new[n]) for n in COLUMNS}
        bars = dataclasses.replace(self._bars, **columns, extra=self._with_values(extra))
        model.inputs.check_markets(also := as_markets(also))
        if also:
            pairs = zip(bars.also, also, strict=True)
            others = [_latest(_joined(kept, _latest(new, bars)), bars) for kept, new in pairs]
            bars = dataclasses.replace(bars, also=others)
        jump = bars.open[-1] / bars.close[-2]
        if not (bars.is_roll[-1] or 1e-3 < jump < 1e3):
            raise DataError(
                f"The bar at {iso(time)} opens at {jump:.3g} times the last close. Give prices in"
                " the history's units: Databento's records count in 1e-9."
            )

        forecast, state = inference.forecast(model, bars, self._state, chunk=1)
        forecasts = np.append(self._forecasts, forecast)[-model.horizon :]
        position = model.positions(bars, slice(WARM_UP, WARM_UP + 1), forecasts)[0]
        self._bars, self._state, self._forecasts = bars[1:], state, forecasts
        return float(forecast[0]), float(position)

    def _with_values(self, given: Mapping[str, float | None] | None) -> dict[str, Any]:
        values = {} if given is None else dict(given)
        names = list(map(str, values))
        found = {name: names[find_name(names, name, "`extra`")] for name in self._bars.extra}
        return {name: [*old, values[found[name]]] for name, old in self._bars.extra.items()}


def _latest(other: Bars, bars: Bars) -> Bars:
    """All that the other market's features need at the last of `bars`."""
    return dataclasses.replace(closed(other, bars)[-WARM_UP - 1 :], extra={}, also=())


def _joined(kept: Bars, given: Bars) -> Bars:
    """Bars that have closed are final, so any of `given` that were seen before are passed over."""
    given = given[given.time.searchsorted(kept.time[-1], "right") if len(kept) else 0 :]
    columns: dict[str, Any] = {n: np.r_[getattr(kept, n), getattr(given, n)] for n in COLUMNS}
    return dataclasses.replace(kept, **columns)
