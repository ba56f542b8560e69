"""One rule for each kind of dirty row. docs/data.md lists them."""

import numpy as np
import pandas as pd

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES, find_faults
from liquidjax.market.io.rows import Rows, repeated_trades
from liquidjax.market.times import iso

_REPLAY = 10  # So many repeats in a row are no late report of an equal trade.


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
            " If the data mixes instruments, or has the time of day in another column, name that"
            " column, as in --columns symbol=Name or --columns clock=2."
        )
    superseded = rows.frame.duplicated(["time", "publisher"], keep="last")
    rows = rows.drop(superseded.to_numpy(), "a different bar later for the same time")
    return _merge_publishers(rows) if _repeats_a_time(rows) else rows


def drop_replayed_trades(rows: Rows) -> Rows:
    """Equal trades are real, unless time steps back and a whole stretch comes again."""
    if not rows.are_trades or rows.frame["time"].is_monotonic_increasing:
        return rows
    times = rows.frame["time"].to_numpy()
    stretch = np.cumsum(np.r_[False, times[1:] < times[:-1]])
    repeats = repeated_trades(rows.frame, stretch)
    is_opening = np.arange(len(times)) - stretch.searchsorted(stretch) < _REPLAY
    is_replay = np.bincount(stretch, repeats & is_opening) == _REPLAY
    return rows.drop(repeats & is_replay[stretch], "an exact duplicate")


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
