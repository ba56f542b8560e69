"""How long a bar is, and longer bars from shorter ones or from trades."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES, Bars
from liquidjax.market.io.options import Options
from liquidjax.market.io.rows import TRADES, Rows
from liquidjax.market.io.tables.zones import Times
from liquidjax.market.times import DAY, MONDAY, SECOND, describe_interval, iso

_MINUTE = 60 * SECOND
_COMBINE = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
_COMBINE |= {"contract": "last", "roll_gap": "first"}
_ENOUGH = 100  # So many bars show their interval by themselves.
_FEWEST_FOR_A_CLOCK = 10
_SHORTEST_STEP = 0.8  # Of an interval. February, a holiday and a clock change each take less off.
_WESTMOST_MIDNIGHT = 600 * _MINUTE  # Hawaii's. A later one begins the next day in the east.


def recognise_ticks(rows: Rows) -> Rows:
    """Rows of one price each are ticks laid out as bars, unless they keep to a bar's clock."""
    frame = rows.frame
    if rows.interval is not None:
        return rows
    # Sierra Chart gives a tick's quote as its high and low, and may mark it by an open of zero.
    if not ((is_marked := not frame["open"].any()) or frame["open"].equals(frame["close"])):
        return rows
    ordered = frame.sort_values("time", kind="stable")
    times = ordered["time"].to_numpy()
    steps, of_day = np.diff(times), (times - MONDAY) % DAY
    if len(np.unique(of_day)) < 3:
        return rows
    differs = (steps == TRADES) & np.diff(ordered[["close", "volume"]], axis=0).any(axis=1)
    if (of_day % _MINUTE).any() and (is_marked or frame["high"].equals(frame["low"])):
        usual = infer(np.unique(times), None)
        is_off = steps != usual if usual % SECOND else steps % usual != TRADES
        # A price that is polled each hour or day is stamped a few seconds late.
        is_polled = usual >= _MINUTE and np.mean(np.abs(steps - usual) < usual / 20) > 0.5
        is_uneven = is_off.mean() > (0.5 if usual % SECOND else 0.1) and not is_polled
        are_ticks = differs.any() or is_uneven
    else:
        are_ticks = differs.mean() > 0.05  # Fewer are a vendor's corrections.
    if not are_ticks:
        return rows
    prices = dict.fromkeys(PRICES, frame["close"])
    return dataclasses.replace(rows, frame=frame.assign(**prices), interval=TRADES)


def first_needed(times: Times, options: Options) -> np.datetime64 | None:
    """The start; or the eastern midnight before it, where that day belongs to a longer bar."""
    start = options.start
    if start is None or options.interval is None or options.interval <= DAY:
        return start
    near = np.unique(times[np.abs(times - start) < DAY])
    before = near[(near < start) & (near > start - DAY + _WESTMOST_MIDNIGHT)]
    return before[0] if len(before) == 1 and len(near) <= 2 else start


def with_own_interval(rows: Rows, earlier: Times, wanted: np.timedelta64 | None) -> Rows:
    """`rows` are in time order. Where they are too few to show it, `earlier` times help."""
    times = rows.frame["time"].to_numpy()
    if len(times) < _ENOUGH:
        times = np.concatenate([np.unique(earlier), times])[-_ENOUGH:]
    return dataclasses.replace(rows, interval=infer(times, wanted))


def fold_last_row(rows: Rows) -> Rows:
    """A download may end in the latest day or trade, on a row of its own inside the last bar."""
    if len(rows.frame) < _FEWEST_FOR_A_CLOCK:
        return rows
    steps = np.diff(rows.frame["time"].to_numpy()) / rows.interval
    shortest = steps[:-1].min()
    if shortest < _SHORTEST_STEP or steps[-1] >= min(shortest, 1):
        return rows
    pair = rows.frame[-2:]
    bar, last = pair.iloc[0], pair.iloc[1]
    is_within = bar["low"] <= last["low"] and last["high"] <= bar["high"]
    is_counted = is_within and last["close"] == bar["close"] and last["volume"] <= bar["volume"]
    if bar["contract"] != last["contract"] or (steps[-1] >= _SHORTEST_STEP and not is_counted):
        return rows
    is_last = np.arange(len(rows.frame)) == len(rows.frame) - 1
    rows = rows.drop(is_last, "a last row that is part of the bar before it")
    if is_counted:
        return rows
    whole = pair.groupby("contract").agg({name: _COMBINE[name] for name in (*PRICES, "volume")})
    is_bar = is_last[1:]
    folded = {name: rows.frame[name].mask(is_bar, whole[name].item()) for name in whole}
    return rows.replace(rows.frame.assign(**folded))


def at_interval(rows: Rows, options: Options) -> Rows:
    """Rows in time order, as bars of their own interval or of the one that is asked for."""
    assert rows.interval is not None
    wanted = options.interval
    if rows.are_trades:
        return _resample(rows, _MINUTE if wanted is None else wanted, options)
    if wanted is None or wanted == rows.interval:
        return rows
    if wanted % rows.interval:
        raise DataError(
            f"{describe_interval(wanted)} bars cannot be made from"
            f" {describe_interval(rows.interval)} bars."
            " Choose an --interval that is a multiple of theirs."
        )
    return _resample(rows, wanted, options)


def infer(times: Times, wanted: np.timedelta64 | None) -> np.timedelta64:
    """The commonest step, or in a thin market a nearly as common one that divides it."""
    steps, counts = np.unique(np.diff(times), return_counts=True)
    if not len(steps):
        if wanted is None:
            raise DataError("One bar does not show how long a bar is. Say so with --interval.")
        return wanted
    usual = steps[counts.argmax()]
    if wanted is not None and steps[0] == wanted < usual:
        return wanted
    return steps[(usual % steps == np.timedelta64(0, "ns")) & (2 * counts >= counts.max())][0]


def _longer_starts(rows: Rows, interval: np.timedelta64) -> Times:
    """For each row, the start of the longer bar in which it ends, and so is known.

    Those follow the UTC clock unless that would cut a row in two. Then they follow the rows' own.
    """
    assert rows.interval is not None
    times = rows.frame["time"].to_numpy()
    if rows.are_trades:
        return _floor(times, MONDAY, interval)
    ends = times + rows.interval
    ends[:-1] = np.minimum(ends[:-1], times[1:])  # A session may open with a short bar.
    last_moments = ends - np.timedelta64(1, "ns")
    is_cut = _floor(last_moments, MONDAY, interval) > times
    origin = MONDAY + _usual_offset(times, rows.interval) if is_cut.any() else MONDAY
    return _floor(last_moments, origin, interval)


def _floor(times: Times, origin: np.datetime64, interval: np.timedelta64) -> Times:
    return times - (times - origin) % interval


def _usual_offset(times: Times, length: np.timedelta64) -> np.timedelta64:
    """How long after the UTC clock bars of this length start. An eastern day is over before it."""
    offsets = pd.Series((times - MONDAY) % length)
    if length < DAY:
        return offsets.mode()[0].to_timedelta64()
    western = offsets.where(offsets <= _WESTMOST_MIDNIGHT, pd.Timedelta(0))
    return western.quantile(0.9, "higher").to_timedelta64()  # Winter's, but not a stray row's.


def _resample(rows: Rows, interval: np.timedelta64, options: Options) -> Rows:
    """A bar that a cut passes through is left out, since a part of it is not the same bar."""
    starts = _longer_starts(rows, interval)
    is_whole = np.ones(len(starts), bool)
    if options.start is not None:
        is_whole &= starts >= options.start
    if options.end is not None:
        is_whole &= starts + interval <= options.end
    frame = rows.frame.assign(time=starts)[is_whole]
    newest = frame.groupby("time")["contract"].transform("last")
    is_old = (frame["contract"] != newest).to_numpy()
    rows = rows.replace(frame).drop(is_old, "the old contract's part of a bar that spans a roll")
    rules = {name: rule for name, rule in _COMBINE.items() if name in frame}
    rules |= dict.fromkeys(rows.own_columns, "last")  # The last that is known.
    bars: pd.DataFrame = rows.frame.groupby("time").agg(rules).copy()  # A copy is not in fragments.
    return dataclasses.replace(rows, frame=bars.reset_index(), interval=interval)


def check_others_close_first(rows: Rows, interval: np.timedelta64, also: Sequence[Bars]) -> None:
    """A longer bar that opens before its time must not trade on what others did in between."""
    if not also or rows.are_trades or rows.interval is None or rows.interval >= min(interval, DAY):
        return
    times, starts = rows.frame["time"].to_numpy(), _longer_starts(rows, interval)
    for other in also:
        closes = other.time + other.interval
        is_seen = closes.searchsorted(starts, "right") > closes.searchsorted(times, "right")
        if 100 * is_seen.sum() > len(np.unique(starts)):
            raise DataError(
                f"The rows keep no one clock, so the bar of {iso(starts[is_seen][0])} opens at"
                f" {iso(times[is_seen][0])}, before a bar of another market that it would see."
                " Leave out --interval, or give shorter bars."
            )


def warn_of_sunday_stubs(bars: Bars) -> None:
    if bars.interval == DAY and not ((bars.time - MONDAY) % DAY).any():
        weekdays = np.bincount((bars.time - MONDAY) // DAY % 7, minlength=7)
        has_sundays = weekdays[6] > 2 * weekdays[5]
        if has_sundays and weekdays[4]:
            warn(
                f"{weekdays[6]:,} of these daily bars are Sundays: thin stubs, because days are cut"
                " at midnight UTC. Hourly bars avoid them."
            )
