"""One rule for each kind of dirty row. docs/reference/reading.md lists them."""

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES, find_faults
from liquidjax.market.io.outliers import check_positive
from liquidjax.market.io.rows import NOT_THE_SHARE, Rows, repeated_trades
from liquidjax.market.times import iso

_REPLAY = 10  # So many repeats in a row are no late report of an equal trade.
# Databento's publishers whose venue is XOFF. Its client lists them, but takes a second to import.
OFF_EXCHANGE = (84, 85, 98, 100, 103, 104, 106)


def clean(rows: Rows) -> Rows:
    """Returns valid bars of one series, in time order, with one bar for each time."""
    if not rows.frame["time"].is_monotonic_increasing:
        rows = rows.replace(rows.frame.sort_values("time", kind="stable"))
    if "rank" in rows.frame:
        best = rows.frame.groupby("time")["rank"].transform("min")
        if best.min() < NOT_THE_SHARE:  # A bond does not stand in on a day without the share.
            best = best.clip(upper=NOT_THE_SHARE - 1)
        rows = rows.drop((rows.frame["rank"] > best).to_numpy(), "another series than the share's")
    check_positive(rows.frame)
    if rows.are_trades and not rows.has_ids:
        rows = rows.replace(rows.frame.assign(volume=_trade_sizes(rows.frame)))
    # A vendor that has no volume writes -1 again and again. A single one is a faulty row.
    if (has_none := rows.frame["volume"].to_numpy() == -1).sum() > 1:
        rows = rows.replace(rows.frame.assign(volume=rows.frame["volume"].mask(has_none, 0)))
    is_kept = np.ones(len(rows.frame), bool)
    for fault, has_it in find_faults(rows.frame).items():
        rows = rows.drop(has_it[is_kept], fault)
        is_kept &= ~has_it
    if not rows.are_trades and _repeats_a_time(rows):
        rows = _one_for_each_publisher(rows)
    rows = _without_off_exchange_prices(rows)
    if rows.are_trades:
        return rows
    return drop_unpriced(_merge_publishers(rows) if _repeats_a_time(rows) else rows)


def _trade_sizes(frame: pd.DataFrame) -> pd.Series:
    """Some feeds give a sale a negative size, and some give the day's total so far."""
    sizes = frame["volume"]
    if ((sizes < 0) & (sizes != -1)).sum() >= max(2, 0.05 * len(sizes)):
        return sizes.abs()
    steps = sizes.diff().where(frame["contract"].diff() == 0, 0)
    if (steps > 0).sum() < 20 * (1 + (steps < 0).sum()):
        return sizes
    warn("The ticks' volume is a running total, so each one's size is taken as its rise.")
    return steps.mask(steps < -0.5 * sizes.shift(), sizes).clip(lower=0)  # It restarts each day.


def drop_unpriced(rows: Rows) -> Rows:
    return rows.drop(rows.frame["close"].isna().to_numpy(), "a bar with no trade on the exchange")


def _without_off_exchange_prices(rows: Rows) -> Rows:
    """A block is agreed away from the market, so only its volume counts."""
    if not rows.has_ids:
        return rows
    is_off = rows.frame["publisher"].isin(OFF_EXCHANGE).to_numpy()
    if is_off.all() or not is_off.any():
        return rows
    prices = {name: rows.frame[name].mask(is_off) for name in PRICES}
    # An exchange may give its blocks an id of their own, which is no roll.
    contract = rows.frame["contract"].mask(is_off).ffill().bfill().astype(np.int64)
    return rows.replace(rows.frame.assign(**prices, contract=contract))


def _one_for_each_publisher(rows: Rows) -> Rows:
    repeats = rows.frame.duplicated(["time", "publisher", *PRICES, "volume"])
    rows = rows.drop(repeats.to_numpy(), "an exact duplicate")
    conflicts = rows.frame.duplicated(["time", "publisher"], keep=False)
    if conflicts.mean() > 0.5:
        first = iso(rows.frame["time"].to_numpy()[conflicts][0])
        raise DataError(
            f"Most times have several different bars, first {first}."
            " If another column holds the instrument or the time of day, name it, as in --columns"
            " symbol=Name or --columns clock=2. If none does, save each instrument on its own."
        )
    superseded = rows.frame.duplicated(["time", "publisher"], keep="last")
    return rows.drop(superseded.to_numpy(), "a different bar later for the same time")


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
    order = rows.frame["close"].isna(), rows.frame["time"]
    frame: pd.DataFrame = rows.frame.iloc[np.lexsort((-rows.frame["volume"], *order))]
    same_time = frame.groupby("time")
    merged = frame.assign(
        high=same_time["high"].transform("max"),
        low=same_time["low"].transform("min"),
        volume=same_time["volume"].transform("sum"),
    )
    if "roll_gap" in frame:
        merged["roll_gap"] = same_time["roll_gap"].transform("first").to_numpy()
    extra = merged.duplicated("time").to_numpy()
    return rows.replace(merged).drop(extra, "another publisher's bar, merged into one")
