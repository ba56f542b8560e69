"""How long a bar is, and longer bars from shorter ones or from trades."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import PurePath

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import Bars
from liquidjax.market.io.rows import Rows
from liquidjax.market.times import DAY, MONDAY, SECOND, describe_interval

_FOR_TRADES = 60 * SECOND
_COMBINE = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}


def at_interval(rows: Rows, wanted: np.timedelta64 | None) -> Rows:
    """Rows in time order, as bars of their own interval or of the `wanted` one."""
    if rows.are_trades:
        return _resample(rows, _FOR_TRADES if wanted is None else wanted)
    own = _infer(rows.frame["time"].to_numpy(), wanted) if rows.interval is None else rows.interval
    if wanted is None or wanted == own:
        return dataclasses.replace(rows, interval=own)
    if wanted % own:
        raise DataError(
            f"{describe_interval(wanted)} bars cannot be made from {describe_interval(own)} bars."
            " Choose an --interval that is a multiple of theirs."
        )
    return _resample(rows, wanted)


def _infer(times: np.ndarray, wanted: np.timedelta64 | None) -> np.timedelta64:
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


def check_alike(parts: Mapping[str, Rows]) -> None:
    """Tables do not state their interval or symbol, so a folder could mix them unseen."""
    steps = {}
    for name, rows in parts.items():
        times = rows.frame["time"].dropna().drop_duplicates().sort_values().to_numpy()
        if not rows.are_trades and len(times) >= 10:
            steps[name] = np.diff(times).min(), _infer(times, None)
    if steps:
        coarse, fine = max(steps, key=lambda n: steps[n][0]), min(steps, key=lambda n: steps[n][1])
        if steps[coarse][0] >= 4 * steps[fine][1]:
            raise DataError(
                f"The files mix {describe_interval(steps[fine][1])} bars ({fine}) and"
                f" {describe_interval(steps[coarse][1])} bars ({coarse}). Give files of one kind."
            )
    unnamed = (name for name, rows in parts.items() if (rows.frame["symbol"] == "").all())
    stems = {
        re.sub(r"[\W\d_]", "", PurePath(name).name.partition(".")[0]): name for name in unnamed
    }
    if len(stems) > 1:
        first, second, *_ = stems.values()
        if _disagree(parts[first].frame, parts[second].frame):
            raise DataError(
                f"{first} and {second} name no symbol, and have different prices for the same"
                " times. Give one instrument's files."
            )
        warn(f"{first} and {second} name no symbol, and are joined as one instrument's bars.")


def _disagree(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Whether most shared times have closes too far apart to be one's revision of the other."""
    one, other = (frame.groupby("time")["close"].last() for frame in (first, second))
    apart = (one / other - 1).dropna().abs()
    return len(apart) >= 10 and bool(apart.median() > 0.02)


def _resample(rows: Rows, interval: np.timedelta64) -> Rows:
    time = rows.frame["time"].to_numpy()
    frame = rows.frame.assign(time=time - (time - MONDAY) % interval)
    newest = frame.groupby("time")["contract"].transform("last")
    is_old = (frame["contract"] != newest).to_numpy()
    rows = rows.replace(frame).drop(is_old, "the old contract's part of a bar that spans a roll")
    bars: pd.DataFrame = rows.frame.groupby("time").agg(_COMBINE | {"contract": "last"})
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
