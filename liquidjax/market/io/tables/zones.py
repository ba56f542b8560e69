"""Time zones and UTC offsets, as files state them or as the user does."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from liquidjax.errors import DataError, warn
from liquidjax.market.io.options import Options, is_zone
from liquidjax.market.times import iso

Times = Shaped[np.ndarray, " rows"]

PATTERN = (
    r"(?P<utc>Z|UTC|GMT)?\s*(?:(?P<sign>[-+−])(?P<east>\d\d?):?(?P<extra>\d\d)?)?"
    r"|(?P<name>[A-Z][\w/+-]+)"
)
ABBREVIATIONS = "[ecmp][sd]?t|[ce]es?t|[bijk]st|hkt|sgt|ae[sd]t|msk"
# An abbreviation has several meanings, and one offset may not hold all year.
_UNCLEAR = re.compile(
    r"\([A-Z]{1,3}T\)|(?:GMT|UTC)\s*[-+]\s*\d+|\([-+](?!00:?00)\d\d:?\d\d\)"
    rf"|(?i:(?<![a-z])(?:{ABBREVIATIONS})(?![a-z]))"
)


def read_zone(source: str, text: str, options: Options) -> tuple[int, str | None]:
    """The minutes to take from a time that ends in `text`, and the zone in which it then is."""
    match = re.fullmatch(PATTERN, text, re.IGNORECASE)
    if match is None or int(match["east"] or 0) > 14:
        raise DataError(f"{source}: {text!r} is not a UTC offset. Write it as -05:00.")
    if match["utc"] or match["sign"]:
        minutes = 60 * int(match["east"] or 0) + int(match["extra"] or 0)
        return minutes if match["sign"] == "+" else -minutes, "UTC"
    if "/" in text and is_zone(text):
        return 0, text
    if match["name"] and options.timezone is None:
        raise _unclear_zone(source, text)
    return 0, options.timezone


def in_stated_zone(
    source: str, label: str, options: Options, parse: Callable[[Options], Times]
) -> Times:
    """Heeds a zone in the time column's name, such as "Gmt time" or "Time (Europe/Berlin)"."""

    def in_zone(zone: str | None) -> Times:
        return parse(dataclasses.replace(options, timezone=zone))

    if re.search(r"(?i)(?<![a-z])(gmt|utc)(?![a-z]|\s*[-+]\s*\d)", label):
        return in_zone(None)
    named = next(filter(is_zone, re.findall(r"[A-Z]\w+/[\w/+-]+", label)), None)
    times = in_zone(zone := options.timezone or named)
    # Epochs and times with offsets come out the same in any zone, and so need none.
    unclear = None if zone else _UNCLEAR.search(label)
    if unclear and not np.array_equal(times, in_zone("Etc/GMT+5"), equal_nan=True):
        raise _unclear_zone(source, unclear[0].strip("()"))
    return times


def _unclear_zone(source: str, zone: str) -> DataError:
    return DataError(
        f"{source} gives its zone as {zone!r}. Name it with --timezone, as in America/New_York."
    )


def localize(source: str, times: Times, zone: str | None) -> Times:
    """The hour that repeats when clocks go back is told apart by the order of the rows."""
    if zone in (None, "UTC") or not len(times):
        return times
    order = slice(None, None, -1 if times[0] > times[-1] else 1)
    local = pd.DatetimeIndex(times[order])
    try:
        return local.tz_localize(zone, ambiguous="infer").tz_convert(None).to_numpy()[order]
    except Exception as error:  # Its kind depends on the version of pandas.
        placed = local.tz_localize(zone, ambiguous=np.ones(len(local), bool), nonexistent="NaT")
        if (skipped := placed.isna() & local.notna()).any():
            raise DataError(
                f"{source}: {iso(local.to_numpy()[skipped][0])[:-1]} was skipped by a"
                f" clock change in {zone}. Check --timezone; Etc/GMT+5 is a fixed UTC−5."
            ) from error
    warn(
        f"{source} has times in the hour that {zone} repeats. They could be either, so are dropped."
    )
    return local.tz_localize(zone, ambiguous="NaT").tz_convert(None).to_numpy()[order]
