"""The times of live bars: which zone they are in, and which cannot follow the bars so far."""

import datetime
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from liquidjax.errors import DataError
from liquidjax.market.bars import Bars
from liquidjax.market.times import DAY, describe_interval, iso, nanoseconds, to_time

_LONGEST_HOLIDAY = 14 * nanoseconds(DAY)


def read_time(value: Any, recent: Bars) -> int:
    """Epoch nanoseconds. Text or a date-time with no zone is in that of the history's reading."""
    time, zone = nanoseconds(to_time(value)), recent.options.get("timezone")
    if zone is None or not _is_local(value):
        return time
    if not (readings := _readings(time, zone)):
        raise DataError(f"{iso(time)[:-1]} was skipped by a clock change in {zone}.")
    # As in a file, the order tells which pass of a repeated hour it is.
    return readings[0] if readings[0] > recent.time.item(-1) else readings[-1]


def check_zone(value: Any, recent: Bars) -> None:
    """Refuses a time with no zone that is the very next bar's only if read the other way."""
    zone = recent.options.get("timezone")
    if zone is None or not (_is_local(value) or isinstance(value, np.datetime64)):
        return
    written, expected = nanoseconds(to_time(value)), nanoseconds(recent.time[-1] + recent.interval)
    if expected in (written, *_readings(written, zone)) and expected != read_time(value, recent):
        taken, meant = (zone, "UTC") if _is_local(value) else ("UTC", zone)
        raise DataError(
            f"The history was read in {zone}, so a {type(value).__name__} with no zone is taken to"
            f" be in {taken}. But {iso(written)[:-1]} is the next bar's time in {meant}. Give its"
            f" zone, as in pandas.Timestamp(time, tz={meant!r})."
        )


def check_order(time: int, recent: Bars) -> None:
    if time <= (last := recent.time.item(-1)):
        raise DataError(
            f"The bar at {iso(time)} is not after the last one, at {iso(last)}. If that one was"
            " misdated, start a new stream from history."
        )


def check_step(time: int, recent: Bars, is_uneven: bool) -> None:
    """Refuses a bar that comes far sooner or later than the history's bars did."""
    last, interval = recent.time.item(-1), nanoseconds(recent.interval)
    if 2 * (time - last) < interval and not is_uneven:
        fault = f"too soon after {iso(last)} for {describe_interval(recent.interval)} bars"
    elif outlasts_a_holiday(time - last, recent):
        fault = f"{(time - last) // nanoseconds(DAY):,} days after the last one, at {iso(last)}"
    else:
        return
    raise DataError(
        f"The bar at {iso(time)} is {fault}. If its time is right, give it again with"
        " settle='keep'."
    )


def are_uneven(times: Shaped[np.ndarray, " bars"], interval: np.timedelta64) -> bool:
    """Whether bars keep to no clock, as those that close on turnover do not."""
    steps = np.diff(times) / interval
    return bool(steps.min() < 0.5 or np.mean(steps % 1 != 0) > 0.5)


def longest_step(recent: Bars) -> int:
    """From one bar's start to the next one's, in nanoseconds."""
    return int(np.diff(recent.time.view(np.int64)).max(initial=nanoseconds(recent.interval)))


def outlasts_a_holiday(step: int, recent: Bars) -> bool:
    return step > _LONGEST_HOLIDAY and step > 2 * longest_step(recent)


def _is_local(value: Any) -> bool:
    """NumPy's times are in UTC, as those of `Bars` and of the stream itself are."""
    return isinstance(value, str | datetime.date) and pd.Timestamp(value).tz is None


def _readings(local: int, zone: str) -> list[int]:
    """The moments at which the zone's clocks showed this time, in order: none, one or two."""
    stamp = pd.Timestamp(local)
    both = (stamp.tz_localize(zone, ambiguous=dst, nonexistent="NaT") for dst in (True, False))
    return sorted({each.value for each in both if each is not pd.NaT})
