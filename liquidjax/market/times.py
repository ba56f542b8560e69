"""Times in and out: nanoseconds in UTC within, ISO 8601 without."""

import datetime
import numbers
import re
from typing import Any, cast

import numpy as np
import pandas as pd

from liquidjax.errors import DataError

SECOND = np.timedelta64(10**9, "ns")
DAY = 86_400 * SECOND
YEAR = 31_557_600 * SECOND
MONDAY = np.datetime64("1970-01-05", "ns")
_UNITS = {"s": SECOND, "m": 60 * SECOND, "h": 3_600 * SECOND, "d": DAY, "w": 7 * DAY}


def to_time(value: Any) -> np.datetime64:
    """One time, from text, a date-time or epoch nanoseconds. With no zone it is UTC."""
    try:
        if isinstance(value, str):
            value = pd.to_datetime(value, format="ISO8601")
        stamp = pd.Timestamp(value)
        # A small number is a year, a row or epoch seconds, and not a time in 1970.
        if stamp is pd.NaT or (isinstance(value, numbers.Real) and float(value) < 1e16):
            raise ValueError("no time")
        return stamp.as_unit("ns").to_datetime64()
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(
            f"{value!r} is not a time. Write it as 2024-01-31 or 2024-01-31T14:30:00Z."
        ) from error


def to_interval(value: Any) -> np.timedelta64:
    """A positive length of time, from text such as "5m" or from a time difference."""
    interval: Any = np.timedelta64(0, "ns")
    if isinstance(value, datetime.timedelta | np.timedelta64):
        interval = pd.Timedelta(value).as_unit("ns").to_timedelta64()
    elif match := re.fullmatch(r"(\d{1,4}) ?(s|m|min|[hHdDwW])", str(value)):
        interval = int(match[1]) * _UNITS[match[2][0].lower()]
    if not interval > np.timedelta64(0, "ns"):
        raise DataError(f"{value!r} is not an interval. Write it as 30s, 5m, 1h, 1d or 1w.")
    return interval


def nanoseconds(value: np.datetime64 | np.timedelta64) -> int:
    """Of a time or an interval that is held in them. Plain integers are far quicker one by one."""
    return cast(int, value.item())


def abbreviate(interval: np.timedelta64) -> str:
    """Such as "5m", which `to_interval` reads back."""
    unit = next((unit for unit in "dhm" if not interval % _UNITS[unit]), "s")
    return f"{interval / _UNITS[unit]:g}{unit}"


def iso(times: Any) -> Any:
    """ISO 8601 text for one time or an array; fractions of a second only if there are any."""
    times = np.asarray(times, "datetime64[ns]")
    unit: Any = "ns" if (times.astype(np.int64) % 10**9).any() else "s"
    text = np.datetime_as_string(times, unit=unit, timezone="UTC")
    return text if times.ndim else str(text)


def describe_interval(interval: np.timedelta64) -> str:
    """Such as "5-minute", to go before "bars"."""
    seconds = interval / SECOND
    for name, length in (("day", 86_400), ("hour", 3_600), ("minute", 60)):
        if seconds % length == 0:
            return f"{seconds / length:g}-{name}"
    return f"{seconds:g}-second"
