"""A saved model, put to use a bar at a time."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from liquidjax.errors import DataError, warn
from liquidjax.market import Bars
from liquidjax.market.bars import COLUMNS, as_markets, find_fault, find_name, replace_unchecked
from liquidjax.market.features import WARM_UP
from liquidjax.market.live import MOST_JUMP, Bar
from liquidjax.market.times import describe_interval, iso, nanoseconds, to_time
from liquidjax.market.windows import LAST_BAR
from liquidjax.workflows.forecasting.model import ForecastModel
from liquidjax.workflows.forecasting.step import Step
from liquidjax.workflows.forecasting.stream_state import StreamState, latest

Extra = Mapping[str, float | None] | None
Decision = tuple[float, float]


class Stream:
    """A forecaster's live state. It gives what `predict` would on the history so far."""

    def __init__(self, model: ForecastModel, state: StreamState) -> None:
        self._model, self._state, self._step = model, state, Step(model, state.networks.dtype)
        self._target, self._wants_contract = model.target, state.gatherer.rolls
        # A rehearsal fills every cache, so that the first real bar is as quick as the rest.
        bars, gaps = state.bars, dict.fromkeys(model.inputs.columns)
        last = bars.close[-1]
        self.update(self.next_time, last, last, last, last, 0, 0, extra=gaps, also=bars.also)
        self._state = state

    @property
    def time(self) -> np.datetime64:
        """When the last complete bar started. The latest forecast was made at its close."""
        return self._state.bars.time[-1]

    @property
    def next_time(self) -> np.datetime64:
        """When that bar ended: where a feed should start, or replay from."""
        return self.time + self._model.interval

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
        extra: Extra = None,
        also: Sequence[Bars] = (),
    ) -> Decision:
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
        figures = map(_number, COLUMNS[1:-1], (open, high, low, close, volume))
        given = None if contract is None else _number("contract", contract, np.int64)
        self._check(bar := Bar._make((nanoseconds(to_time(time)), *figures, given)))
        if contract is None and self._wants_contract:
            warn(
                "This series rolls from one contract to the next, so give `update` each bar's"
                " contract=. Without it, the jump at a roll is taken for a move of the market."
            )
            self._wants_contract = False
        return self._advance(bar, *self._other_inputs(extra, also))

    def push(
        self, record: Any, *, extra: Extra = None, also: Sequence[Bars] = ()
    ) -> Decision | None:
        """Takes any of Databento's records, and gathers its bars and trades into the model's bars.

        Records that are late, repeated, or of another kind or instrument are passed over.

        Args:
            record: As `databento.Live` gives it. A symbol mapping tells the stream of a roll.
            extra, also: As for `update`. They count only if the record completes a bar.

        Returns:
            What `update` would, if the record completes a bar, and otherwise None. In a thin
            market it may complete two, and this is for the later.
        """
        inputs = self._other_inputs(extra, also)
        return self._decide(self._state.gatherer.push(record, self._state.bars), *inputs)

    def flush(
        self, time: Any, *, extra: Extra = None, also: Sequence[Bars] = ()
    ) -> Decision | None:
        """Completes the bar that `push` is gathering, without waiting for a later record.

        Args:
            time: The present time. The bar is completed only if it ends by then.
            extra, also: As for `push`.

        Returns:
            What `update` would, if that completes a bar, and otherwise None.
        """
        inputs, now = self._other_inputs(extra, also), nanoseconds(to_time(time))
        return self._decide(self._state.gatherer.flush(now, self._state.bars), *inputs)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the file `path`, for `Forecaster.resume`. A crash leaves the old or the new."""
        self._state.save(self._model, Path(path).expanduser())

    def _check(self, bar: Bar) -> None:
        bars = self._state.bars
        time, last = bar.time, bars.time.item(-1)
        if time <= last:
            raise DataError(f"The bar at {iso(time)} is not after the last one, at {iso(last)}.")
        if 2 * (time - last) < nanoseconds(bars.interval):
            raise DataError(
                f"The bar at {iso(time)} is too soon after {iso(last)} for a model of"
                f" {describe_interval(bars.interval)} bars."
            )
        if fault := find_fault(*bar[1:-1]):
            raise DataError(f"The bar at {iso(time)} has {fault}.")
        jump = bar.open / bars.close.item(-1)
        if not 1 / MOST_JUMP < jump < MOST_JUMP and bar.contract in (None, bars.contract[-1]):
            raise DataError(
                f"The bar at {iso(time)} opens at {jump:.3g} times the last close. Give prices in"
                " the history's units: Databento's records count in 1e-9."
            )

    def _other_inputs(self, extra: Extra, also: Any) -> tuple[dict[str, float], tuple[Bars, ...]]:
        given = {} if extra is None else {str(name): v for name, v in dict(extra).items()}
        names, values = list(given), {}
        for name in self._model.inputs.columns:
            value = _number(f"column {name!r}", given[names[find_name(names, name, "`extra`")]])
            values[name] = value if math.isfinite(value) else math.nan
        self._model.inputs.check_markets(markets := as_markets(also))
        return values, markets

    def _decide(
        self, bars: list[Bar], extra: dict[str, float], also: Sequence[Bars]
    ) -> Decision | None:
        for earlier in bars[:-1]:
            self._advance(earlier, {}, also)
        return self._advance(bars[-1], extra, also) if bars else None

    def _advance(self, bar: Bar, extra: dict[str, float], also: Sequence[Bars]) -> Decision:
        model, state = self._model, self._state
        bars = _followed_by(state.bars, bar, extra, also)
        x = model.scaler.apply_in_place(model.inputs.compute_last(bars))
        dt = (bar.time - bars.time.item(-2)) / nanoseconds(model.interval)
        output, networks = self._step(x, np.array([dt], state.networks.dtype), state.networks)
        origin, unit = self._target.origin_and_unit(self._target.volatility(bars, at=LAST_BAR))
        forecasts = _appended(state.forecasts, origin + output.item() * unit)[-model.horizon :]
        position = model.positions(bars, slice(WARM_UP, WARM_UP + 1), forecasts)
        self._state = StreamState(bars, networks, forecasts, state.gatherer)
        return forecasts.item(-1), position.item()


def _number(name: str, value: Any, kind: type = float) -> Any:
    try:
        return math.nan if value is None else kind(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"The bar's {name} is not usable: {error}.") from error


def _appended(values: np.ndarray, value: Any) -> np.ndarray:
    longer = np.empty(len(values) + 1, values.dtype)
    longer[:-1], longer[-1] = values, value
    return longer


def _followed_by(bars: Bars, bar: Bar, extra: dict[str, float], also: Sequence[Bars]) -> Bars:
    """The new bar, after the `WARM_UP` before it. An own column that is not given has a gap."""
    new = *bar[:-1], bars.contract[-1] if bar.contract is None else bar.contract
    pairs = zip(COLUMNS, new, strict=True)
    columns = {name: _appended(getattr(bars, name)[-WARM_UP:], value) for name, value in pairs}
    own = {n: _appended(old[-WARM_UP:], extra.get(n, math.nan)) for n, old in bars.extra.items()}
    bars = replace_unchecked(bars, **columns, extra=own)
    if not also:
        return bars
    others = (_joined(kept, latest(new, bars)) for kept, new in zip(bars.also, also, strict=True))
    return replace_unchecked(bars, also=tuple(other[-WARM_UP - 1 :] for other in others))


def _joined(kept: Bars, given: Bars) -> Bars:
    """Bars that have closed are final, so any of `given` that were seen before are passed over."""
    first = given.time.searchsorted(kept.time[-1], "right") if len(kept) else 0
    columns = {n: np.concatenate([getattr(kept, n), getattr(given, n)[first:]]) for n in COLUMNS}
    return replace_unchecked(kept, **columns)
