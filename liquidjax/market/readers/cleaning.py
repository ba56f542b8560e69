"""One rule for each kind of dirty row. docs/data.md lists them."""

import numpy as np
import pandas as pd

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES, find_faults
from liquidjax.market.readers.rows import Rows
from liquidjax.market.times import iso


def clean(rows: Rows) -> Rows:
    """Returns valid bars of one series, in time order, with one bar for each time."""
    is_kept = np.ones(len(rows.frame), bool)
    for fault, has_it in find_faults(rows.frame).items():
        rows = rows.drop(has_it[is_kept], fault)
        is_kept &= ~has_it
    if not rows.frame["time"].is_monotonic_increasing:
        rows = rows.replace(rows.frame.sort_values("time", kind="stable"))
    if rows.are_trades or not _repeats_a_time(rows):
        return rows

    repeats = rows.frame.duplicated(["time", "publisher", *PRICES, "volume"])
    rows = rows.drop(repeats.to_numpy(), "an exact duplicate")
    conflicts = rows.frame.duplicated(["time", "publisher"], keep=False)
    if conflicts.mean() > 0.5:
        first = iso(rows.frame["time"].to_numpy()[conflicts][0])
        raise DataError(
            f"Most times have several different bars, first {first}."
            " The data may mix instruments, or its times may have lost their clock: see --columns."
        )
    superseded = rows.frame.duplicated(["time", "publisher"], keep="last")
    rows = rows.drop(superseded.to_numpy(), "a different bar later for the same time")
    return _merge_publishers(rows) if _repeats_a_time(rows) else rows


def _repeats_a_time(rows: Rows) -> bool:
    """Of rows in time order. `is_unique` would hash them, which is slow once past the cache."""
    times = rows.frame["time"].to_numpy()
    return bool((times[1:] == times[:-1]).any())


def _merge_publishers(rows: Rows) -> Rows:
    """One bar from several venues' bars: the busiest one's open and close, and all their volume."""
    frame: pd.DataFrame = rows.frame.sort_values(["time", "volume"], ascending=[True, False])
    same_time = frame.groupby("time")
    merged = frame.assign(
        high=same_time["high"].transform("max"),
        low=same_time["low"].transform("min"),
        volume=same_time["volume"].transform("sum"),
    )
    extra = merged.duplicated("time").to_numpy()
    return rows.replace(merged).drop(extra, "another publisher's bar, merged into one")
