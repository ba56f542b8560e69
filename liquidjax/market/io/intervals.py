"""How long a bar is, and longer bars from shorter ones or from trades."""

import dataclasses

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES, Bars
from liquidjax.market.io.rows import TRADES, Rows
from liquidjax.market.io.tables.zones import Times
from liquidjax.market.times import DAY, MONDAY, SECOND, describe_interval

_MINUTE = 60 * SECOND
_COMBINE = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}
_COMBINE |= {"contract": "last", "roll_gap": "first"}
_ENOUGH = 100  # So many bars show their interval by themselves.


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


def with_own_interval(rows: Rows, earlier: Times, wanted: np.timedelta64 | None) -> Rows:
    """`rows` are in time order. Where they are too few to show it, `earlier` times help."""
    if rows.interval is not None:
        return rows
    times = rows.frame["time"].to_numpy()
    if len(times) < _ENOUGH:
        times = np.concatenate([np.unique(earlier), times])[-_ENOUGH:]
    return dataclasses.replace(rows, interval=infer(times, wanted))


def at_interval(rows: Rows, wanted: np.timedelta64 | None, end: np.datetime64 | None) -> Rows:
    """Rows in time order, as bars of their own interval or of the `wanted` one."""
    assert rows.interval is not None
    if rows.are_trades:
        return _resample(rows, _MINUTE if wanted is None else wanted, end)
    if wanted is None or wanted == rows.interval:
        return rows
    if wanted % rows.interval:
        raise DataError(
            f"{describe_interval(wanted)} bars cannot be made from"
            f" {describe_interval(rows.interval)} bars."
            " Choose an --interval that is a multiple of theirs."
        )
    return _resample(rows, wanted, end)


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


def _resample(rows: Rows, interval: np.timedelta64, end: np.datetime64 | None) -> Rows:
    """A bar that `end` cuts through is left out, since a part of it is not the same bar."""
    if end is not None:
        rows = rows.keep(rows.frame["time"].to_numpy() < end - (end - MONDAY) % interval)
    time = rows.frame["time"].to_numpy()
    frame = rows.frame.assign(time=time - (time - MONDAY) % interval)
    newest = frame.groupby("time")["contract"].transform("last")
    is_old = (frame["contract"] != newest).to_numpy()
    rows = rows.replace(frame).drop(is_old, "the old contract's part of a bar that spans a roll")
    rules = {name: rule for name, rule in _COMBINE.items() if name in frame}
    rules |= dict.fromkeys(rows.own_columns, "last")  # The last that is known.
    bars: pd.DataFrame = rows.frame.groupby("time").agg(rules).copy()  # A copy is not in fragments.
    return dataclasses.replace(rows, frame=bars.reset_index(), interval=interval)


def warn_of_sunday_stubs(bars: Bars) -> None:
    if bars.interval == DAY and not ((bars.time - MONDAY) % DAY).any():
        weekdays = np.bincount((bars.time - MONDAY) // DAY % 7, minlength=7)
        has_sundays = weekdays[6] > 2 * weekdays[5]
        if has_sundays and weekdays[4]:
            warn(
                f"{weekdays[6]:,} of these daily bars are Sundays: thin stubs, because days are cut"
                " at midnight UTC. Hourly bars avoid them."
            )
