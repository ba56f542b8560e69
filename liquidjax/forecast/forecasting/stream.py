"""A saved model, put to use a bar at a time."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, check_choice, warn
from liquidjax.forecast.forecasting.decision import Decision, decided
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.forecasting.stream_state import StreamState, Track
from liquidjax.market import Bars
from liquidjax.market.bars import (
    COLUMNS,
    as_markets,
    find_fault,
    find_name,
    plain_name,
    replace_unchecked,
)
from liquidjax.market.features import WARM_UP
from liquidjax.market.forecast_columns import Forecasts
from liquidjax.market.live import clock, recent
from liquidjax.market.live.gathering import Event
from liquidjax.market.live.jumps import SETTLEMENTS, StockSplit
from liquidjax.market.live.records import Bar
from liquidjax.market.other_markets import Market
from liquidjax.market.returns import Series, mean
from liquidjax.market.scoring import portfolio
from liquidjax.market.stalls import Pauses
from liquidjax.market.times import iso, nanoseconds
from liquidjax.market.universe import market_wide
from liquidjax.market.universe.layout import Layout
from liquidjax.market.windows import LAST_BAR
from liquidjax.store.paths import local_path
from liquidjax.terminal import printable

Extra = Mapping[str, float | None] | None

_REHEARSALS = 10
_NEWEST = slice(WARM_UP, WARM_UP + 1)


class _Given(NamedTuple):
    """What comes with a time's bars, or with a record."""

    also: tuple[Bars, ...]
    settle: str | None


class _Arrival(NamedTuple):
    """An instrument's new bar, with its own columns, and the track that it is to follow."""

    track: Track
    bar: Bar
    extra: dict[str, float]


class Stream:
    """A forecaster's live state. It gives what `predict` would on the history so far."""

    def __init__(self, model: ForecastModel, state: StreamState) -> None:
        self._model, self._state = model, state
        self._rolling = {name for name, own in state.tracks.items() if own.bars.is_roll.any()}
        if len(state.tracks) == 1 and state.gatherer.rolls:
            self._rolling = set(state.tracks)
        # Rehearsals compile the step and fill every cache, so the first real bar is quick too.
        self._is_zone_checked = True
        symbol, gaps = self._leader, dict.fromkeys(model.inputs.columns)
        figures = (*[state.tracks[symbol].bars.close[-1]] * 4, 0, 0)
        for _ in range(_REHEARSALS):
            arrival = self._arrival(symbol, self.next_time, figures, gaps, "keep")
            self._advance(state, {symbol: arrival}, self._given(state.others, "keep"))
        self._is_zone_checked = False

    @property
    def time(self) -> np.datetime64:
        """When the last complete bar started. The latest forecast was made at its close."""
        return max(track.bars.time[-1] for track in self._state.tracks.values())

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
            This pair also has `predict`'s columns by name, as in `decision["volatility_bps"]`. For
            quantiles, the forecast is a tuple of them.
        """
        (symbol, _), given = self._only_track(), self._given(also, settle)
        arrival = self._arrival(
            symbol, time, (open, high, low, close, volume, contract), extra, settle
        )
        self._state, decisions = self._advance(self._state, {symbol: arrival}, given)
        self._is_zone_checked = True
        return decisions[symbol]

    def update_all(
        self,
        time: Any,
        table: pd.DataFrame,
        *,
        also: Sequence[Bars] = (),
        settle: str | Mapping[str, str] | None = None,
    ) -> pd.DataFrame:
        """Takes one time's bars of a universe. If any is refused, nothing changes.

        An instrument that has no bar is left out. One that is new is forecast once it has had the
        200 bars of warm-up.

        Args:
            time, also: As for `update`.
            table: A row for each instrument: its `symbol`, which may be the index; `open`, `high`,
                `low`, `close` and `volume`; any `contract`; and the model's own columns.
            settle: As for `update`, for all the bars or by symbol.

        Returns:
            By symbol, `predict`'s forecasts and the `position` to hold from the next open. One
            that is not among them keeps the position that it has.
        """
        state, rows = self._state, _rows_by_symbol(table)
        settled = dict(settle) if isinstance(settle, Mapping) else dict.fromkeys(rows, settle)
        given = self._given(also, None if isinstance(settle, Mapping) else settle)
        latest = max((track.bars for track in state.tracks.values()), key=lambda b: b.time[-1])
        clock.check_order(clock.read_time(time, latest), latest)
        arrivals = {}
        for symbol, row in rows.items():
            figures = [row.get(name) for name in COLUMNS[1:]]
            try:
                arrivals[symbol] = self._arrival(symbol, time, figures, row, settled.get(symbol))
            except DataError as error:
                raise DataError(f"{printable(symbol)}: {error}") from error
        self._state, decisions = self._advance(state, arrivals, given)
        self._is_zone_checked = True
        index = pd.Index(list(decisions), name="symbol")
        names = [*self._model.columns, "position"]
        return pd.DataFrame([own.row for own in decisions.values()], index, names, float)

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
        given, bars = self._given(also, settle), self._only_track()[1].bars
        gatherer = self._state.gatherer
        return self._decide(lambda: gatherer.push(record, bars, settle), extra, given, record)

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
        given, bars = self._given(also, settle), self._only_track()[1].bars
        now = clock.read_time(time, bars)
        return self._decide(lambda: self._state.gatherer.flush(now, bars), extra, given)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the file `path`, for `Forecaster.resume`. A crash leaves the old or the new."""
        self._state.save(self._model, local_path(path))

    @property
    def _leader(self) -> str:
        """An instrument that is forecast, with as long a history as any."""
        tracks = self._state.tracks
        return max(tracks, key=lambda name: (len(tracks[name].forecasts), len(tracks[name].bars)))

    def _only_track(self) -> tuple[str, Track]:
        if len(tracks := self._state.tracks) > 1:
            raise DataError(
                f"This stream follows {len(tracks):,} instruments. Give all of a time's bars to"
                " `update_all`."
            )
        return next(iter(tracks.items()))

    def _given(self, also: Any, settle: str | None) -> _Given:
        if settle is not None:
            check_choice("settle", settle, SETTLEMENTS)
        self._model.inputs.check_markets(markets := as_markets(also))
        return _Given(markets, settle)

    def _own_columns(self, extra: Extra) -> dict[str, float]:
        named = {} if extra is None else {str(name): v for name, v in dict(extra).items()}
        names, values = list(named), {}
        for name in self._model.inputs.columns:
            value = _number(f"column {name!r}", named[names[find_name(names, name, "`extra`")]])
            values[name] = value if math.isfinite(value) else math.nan
        return values

    def _arrival(
        self, symbol: str, time: Any, figures: Sequence[Any], extra: Extra, settle: str | None
    ) -> _Arrival:
        """Checks a bar, whose `figures` end with its contract."""
        if settle is not None:
            check_choice("settle", settle, SETTLEMENTS)
        track, own = self._state.tracks.get(symbol), self._own_columns(extra)
        bars = (track or self._state.tracks[self._leader]).bars
        prices, contract = map(_number, COLUMNS[1:-1], figures[:-1]), figures[-1]
        id_ = None if contract is None else _number("contract", contract, np.int64)
        bar = Bar._make((clock.read_time(time, bars), *prices, id_))
        if not self._is_zone_checked:
            clock.check_zone(time, bars)
        if track is not None:
            clock.check_order(bar.time, bars)
            if settle != "keep":
                clock.check_step(bar.time, bars, track.is_uneven)
        if fault := find_fault(*bar[1:-1]):
            raise DataError(f"The bar at {iso(bar.time)} has {fault}.")
        if track is None:
            none = replace_unchecked(bars[:0], symbol=symbol)
            track = Track(none, self._model.start(), np.zeros(0), is_uneven=False)
            return _Arrival(track, bar._replace(contract=id_ or 0), own)
        track = track._replace(bars=recent.ready_for(bars, bar, settle))
        if contract is None and symbol in self._rolling:
            warn(
                "This series rolls from one contract to the next, so give `update` each bar's"
                " contract=. Without it, the jump at a roll is taken for a move of the market."
            )
            self._rolling.clear()
        return _Arrival(track, bar, own)

    def _decide(
        self, gather: Callable[[], Sequence[Event]], extra: Extra, given: _Given, record: Any = None
    ) -> Decision | None:
        """Takes all that the gatherer gives, or else leaves the stream as it was."""
        state, own, decision = self._state, self._own_columns(extra), None
        [symbol], mark = state.tracks, state.gatherer.mark()
        try:
            for event in (events := gather()):
                track = state.tracks[symbol]
                if isinstance(event, StockSplit):
                    track = track._replace(bars=recent.adjusted(track.bars, event))
                    state = state._replace(tracks={symbol: track})
                else:
                    arrival = _Arrival(track, event, own if event is events[-1] else {})
                    state, decisions = self._advance(state, {symbol: arrival}, given)
                    decision = decisions[symbol]
        except DataError:
            state.gatherer.rewind(mark, record)
            raise
        self._state = state
        return decision

    def _advance(
        self, state: StreamState, arrivals: Mapping[str, _Arrival], given: _Given
    ) -> tuple[StreamState, dict[str, Decision]]:
        """The state after one time's bars, and the decision for each that is forecast."""
        model, others, pauses = self._model, state.others, state.pauses
        new = {
            symbol: track._replace(bars=recent.followed_by(track.bars, bar, extra))
            for symbol, (track, bar, extra) in arrivals.items()
        }
        if given.also:
            longest = max((track.bars for track in new.values()), key=len)
            markets = zip(others, given.also, pauses, strict=True)
            followed = [_followed(*market, longest, given.settle) for market in markets]
            others, pauses = zip(*followed, strict=True)
        warm = {symbol: track for symbol, track in new.items() if len(track.bars) > WARM_UP}
        means: Any = ()
        if model.inputs.market_wide and warm:
            means = market_wide.last([track.bars for track in warm.values()])
        if model.is_pooled and model.symbol and len(state.tracks) > 1:  # It has that one's adapter.
            warm = {symbol: track for symbol, track in warm.items() if symbol == model.symbol}
        stepped, forecasts = {}, {}
        for symbol, track in warm.items():
            stepped[symbol], forecasts[symbol] = self._step(track, others, means)
        tracks = {**state.tracks, **new, **stepped}
        decisions = map(decided, forecasts.values(), self._positions(stepped, tracks).tolist())
        after = StreamState(tracks, others, pauses, state.gatherer)
        return after, dict(zip(stepped, decisions, strict=True))

    def _step(self, track: Track, others: tuple[Bars, ...], means: Any) -> tuple[Track, Forecasts]:
        """The track after its last bar, and the forecasts there."""
        model, target = self._model, self._model.target
        bars = replace_unchecked(track.bars, also=others) if others else track.bars
        dt = (bars.time.item(-1) - bars.time.item(-2)) / nanoseconds(model.interval)
        output, networks = model.step(track.networks, model.inputs.compute_last(bars, means), dt)
        found = target.forecasts(output.astype(float), target.volatility(bars, at=LAST_BAR))
        kept = recent.appended(track.forecasts, next(iter(found.values())))[-model.horizon :]
        return Track(track.bars, networks, kept, track.is_uneven), found

    def _positions(self, stepped: Mapping[str, Track], tracks: Mapping[str, Track]) -> Series:
        """Of the instruments that have just been forecast, in a portfolio of all that ever were."""
        model, rules, count = self._model, self._model.rules, len(stepped)
        if model.thresholds is None or not count:
            return np.full(count, np.nan)
        requests = (
            portfolio.requests(t.forecasts, model.thresholds, rules) for t in stepped.values()
        )
        asked = np.array([mean(own, model.horizon)[-1] for own in requests])
        sizes = np.concatenate([rules.sizes(track.bars, _NEWEST) for track in stepped.values()])
        now = next(iter(stepped.values())).bars.time[-1:]
        if len(members := {name: t.bars for name, t in tracks.items() if len(t.forecasts)}) > 1:
            risks = [portfolio.latest(b, portfolio.risk(b), now, WARM_UP) for b in members.values()]
            shares = dict(zip(members, portfolio.shares(np.concatenate(risks), rules), strict=True))
            sizes *= [shares[symbol] for symbol in stepped]
        layout = Layout(np.arange(count), np.zeros(count, np.int64), now, now.repeat(count))
        return portfolio.positions(asked, sizes, layout, rules)


def _rows_by_symbol(table: Any) -> dict[str, dict[str, Any]]:
    """Each row's values, with the bar's own under their plain names."""
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise DataError("Give a DataFrame with a row for each instrument that has a bar.")
    roles = {name: plain_name(str(name)) for name in table}
    table = table.rename(columns={n: r for n, r in roles.items() if r in ("symbol", *COLUMNS)})
    if "symbol" not in table and pd.api.types.is_numeric_dtype(table.index):
        raise DataError("The table has no column `symbol`, to say whose each bar is.")
    if absent := [name for name in COLUMNS[1:-1] if name not in table]:
        raise DataError(f"The table has no column {', '.join(map(repr, absent))}.")
    given = pd.Index(table.get("symbol", table.index))
    symbols = given.astype(str)
    if given.hasnans or (symbols.str.strip() == "").any():
        raise DataError("A row of the table has no symbol, to say whose bar it is.")
    if symbols.has_duplicates:
        raise DataError(
            f"The table has several bars of {printable(symbols[symbols.duplicated()][0])}. Give one"
            " time's bars, with one contract of each future."
        )
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    return dict(zip(symbols, rows, strict=True))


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
