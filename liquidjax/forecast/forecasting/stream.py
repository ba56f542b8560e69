"""A saved model, put to use a bar at a time."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from liquidjax.errors import DataError, check_choice, warn
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.forecasting.stream_state import StreamState
from liquidjax.market import Bars
from liquidjax.market.bars import COLUMNS, as_markets, find_fault, find_name, replace_unchecked
from liquidjax.market.features import WARM_UP
from liquidjax.market.live import clock, recent
from liquidjax.market.live.gathering import Event
from liquidjax.market.live.jumps import SETTLEMENTS, StockSplit
from liquidjax.market.live.records import Bar
from liquidjax.market.other_markets import Market
from liquidjax.market.stalls import Pauses
from liquidjax.market.times import iso, nanoseconds
from liquidjax.market.windows import LAST_BAR
from liquidjax.store.paths import local_path

Extra = Mapping[str, float | None] | None
Decision = tuple[float, float]

_REHEARSALS = 10


class _Given(NamedTuple):
    """What comes with a bar or a record."""

    extra: dict[str, float]
    also: tuple[Bars, ...]
    settle: str | None


class Stream:
    """A forecaster's live state. It gives what `predict` would on the history so far."""

    def __init__(self, model: ForecastModel, state: StreamState) -> None:
        self._model, self._state = model, state
        self._target, self._wants_contract = model.target, state.gatherer.rolls
        # Rehearsals compile the step and fill every cache, so the first real bar is quick too.
        self._is_zone_checked = True
        bars, gaps = state.bars, dict.fromkeys(model.inputs.columns)
        flat = (bars.close[-1],) * 4
        for _ in range(_REHEARSALS):
            self.update(self.next_time, *flat, 0, 0, extra=gaps, also=bars.also, settle="keep")
            self._state = state
        self._is_zone_checked = False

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
        settle: str | None = None,
    ) -> Decision:
        """Takes the bar that has just closed. A bar that is refused changes nothing.

        Args:
            time: When the bar started: a date-time, ISO 8601 text or epoch nanoseconds. With no
                zone, it is in the `timezone` that the history was read in. A NumPy time is in UTC.
            open, high, low, close, volume: The bar.
            contract: Its id as in `Bars.contract`; a new one marks a roll. Default: unchanged.
            extra: The bar's value of each of the model's own columns; None or NaN for a gap.
            also: Each other market's bars since the last update, which may be none. Any that the
                stream has seen, or that have not yet closed, are passed over.
            settle: For a bar that was refused as doubtful. "adjust" takes its jump for a split.
                "keep" takes its prices and its time for real, and a silent other market for shut.

        Returns:
            The forecast, and the position to hold from the next open (NaN if it is not traded).
        """
        state, given = self._state, self._given(extra, also, settle)
        figures = map(_number, COLUMNS[1:-1], (open, high, low, close, volume))
        id_ = None if contract is None else _number("contract", contract, np.int64)
        bar = Bar._make((clock.read_time(time, state.bars), *figures, id_))
        if not self._is_zone_checked:
            clock.check_zone(time, state.bars)
        self._check(bar, settle)
        bars = recent.ready_for(state.bars, bar, settle)
        if contract is None and self._wants_contract:
            warn(
                "This series rolls from one contract to the next, so give `update` each bar's"
                " contract=. Without it, the jump at a roll is taken for a move of the market."
            )
            self._wants_contract = False
        self._state, decision = self._advance(state._replace(bars=bars), bar, given)
        self._is_zone_checked = True
        return decision

    def push(
        self,
        record: Any,
        *,
        extra: Extra = None,
        also: Sequence[Bars] = (),
        settle: str | None = None,
    ) -> Decision | None:
        """Takes any of Databento's records, and gathers its bars and trades into the model's bars.

        Records that are late, repeated, or of another kind or instrument are passed over, and so
        are bad ticks and misdated ones. A record that is refused changes nothing.

        Args:
            record: As `databento.Live` gives it. A symbol mapping tells the stream of a roll.
            extra, also: As for `update`. They count only if the record completes a bar.
            settle: As for `update`, for a record that was refused.

        Returns:
            What `update` would, if the record completes a bar, and otherwise None. In a thin
            market it may complete several, and this is for the last.
        """
        given, state = self._given(extra, also, settle), self._state
        return self._decide(lambda: state.gatherer.push(record, state.bars, settle), given, record)

    def flush(
        self,
        time: Any,
        *,
        extra: Extra = None,
        also: Sequence[Bars] = (),
        settle: str | None = None,
    ) -> Decision | None:
        """Completes the bar that `push` is gathering, without waiting for a later record.

        Args:
            time: The present time, as for `update`. The bar is completed only if it ends by then.
            extra, also, settle: As for `push`.

        Returns:
            What `update` would, if that completes a bar, and otherwise None.
        """
        given, state = self._given(extra, also, settle), self._state
        now = clock.read_time(time, state.bars)
        return self._decide(lambda: state.gatherer.flush(now, state.bars), given)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the file `path`, for `Forecaster.resume`. A crash leaves the old or the new."""
        self._state.save(self._model, local_path(path))

    def _check(self, bar: Bar, settle: str | None) -> None:
        clock.check_order(bar.time, self._state.bars)
        if settle != "keep":
            clock.check_step(bar.time, self._state.bars, self._state.is_uneven)
        if fault := find_fault(*bar[1:-1]):
            raise DataError(f"The bar at {iso(bar.time)} has {fault}.")

    def _given(self, extra: Extra, also: Any, settle: str | None) -> _Given:
        if settle is not None:
            check_choice("settle", settle, SETTLEMENTS)
        named = {} if extra is None else {str(name): v for name, v in dict(extra).items()}
        names, values = list(named), {}
        for name in self._model.inputs.columns:
            value = _number(f"column {name!r}", named[names[find_name(names, name, "`extra`")]])
            values[name] = value if math.isfinite(value) else math.nan
        self._model.inputs.check_markets(markets := as_markets(also))
        return _Given(values, markets, settle)

    def _decide(
        self, gather: Callable[[], Sequence[Event]], given: _Given, record: Any = None
    ) -> Decision | None:
        """Takes all that the gatherer gives, or else leaves the stream as it was."""
        state, decision = self._state, None
        mark = state.gatherer.mark()
        try:
            for event in (events := gather()):
                if isinstance(event, StockSplit):
                    state = state._replace(bars=recent.adjusted(state.bars, event))
                else:
                    its_own = given if event is events[-1] else given._replace(extra={})
                    state, decision = self._advance(state, event, its_own)
        except DataError:
            state.gatherer.rewind(mark, record)
            raise
        self._state = state
        return decision

    def _advance(self, state: StreamState, bar: Bar, given: _Given) -> tuple[StreamState, Decision]:
        model, pauses = self._model, state.pauses
        bars = recent.followed_by(state.bars, bar, given.extra)
        if given.also:
            markets = zip(bars.also, given.also, pauses, strict=True)
            followed = [_followed(*market, bars, given.settle) for market in markets]
            others, pauses = zip(*followed, strict=True)
            bars = replace_unchecked(bars, also=others)
        dt = (bar.time - bars.time.item(-2)) / nanoseconds(model.interval)
        output, networks = model.step(state.networks, model.inputs.compute_last(bars), dt)
        origin, unit = self._target.origin_and_unit(self._target.volatility(bars, at=LAST_BAR))
        forecast = origin + output.item() * unit
        forecasts = recent.appended(state.forecasts, forecast)[-model.horizon :]
        position = model.positions(bars, slice(WARM_UP, WARM_UP + 1), forecasts)
        after = StreamState(bars, networks, forecasts, state.gatherer, state.is_uneven, pauses)
        return after, (forecasts.item(-1), position.item())


def _followed(
    kept: Bars, given: Bars, pauses: Pauses, bars: Bars, settle: str | None
) -> tuple[Bars, Pauses]:
    """Another market at the last of `bars`. Refuses one that has stalled."""
    other = recent.joined(kept, recent.latest(given, bars), settle)
    if other is not kept:
        pauses = pauses.including(other.time)
    if not pauses.has_stalled(other, bars) or (len(given) and given.time[-1] > other.time[-1]):
        return other, pauses
    if settle != "keep":
        raise DataError(
            f"The other market {Market.of(given).name!r} has had no bar since"
            f" {iso(other.time[-1])}, which is too long before {iso(bars.time[-1])}. Give its newer"
            " bars in `also` or, if it is shut, give this again with settle='keep'."
        )
    return other, pauses._replace(shut_after=other.time.item(-1))


def _number(name: str, value: Any, kind: type = float) -> Any:
    try:
        return math.nan if value is None else kind(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"The bar's {name} is not usable: {error}.") from error
