"""When the holdout's profit was made."""

from typing import NamedTuple

import pandas as pd

from liquidjax.report.results import Summary

_CONTENDERS = {"pnl_bps": "model", "buy_and_hold_pnl_bps": "buy_and_hold"}


class Profits(NamedTuple):
    """Each contender's P&L, summed by year or by hour."""

    totals: pd.DataFrame  # A row for each year or hour, and a column for each contender.
    title: str
    label: str


def profits(summary: Summary, table: pd.DataFrame) -> list[Profits]:
    """By year and, for bars within the day, by hour. `table` is as for `charts.holdout`."""
    if summary["target"]["kind"] != "return" or len(table) < 2:
        return []
    zone, step = summary["rules"].get("timezone", "UTC"), table["time"].diff().min()
    # A row's profit is made in the bar after the one that decided it.
    held = table["time"].shift(-1).fillna(table["time"] + step).dt.tz_convert(zone)
    pnl = table.filter(_CONTENDERS).rename(columns=_CONTENDERS)
    # A flat row has only the cost of leaving, which belongs to the last bar held.
    leaving = pnl["model"].where(table["position"] == 0, 0)
    pnl["model"] += leaving.shift(-1, fill_value=0) - leaving
    found = [Profits(pnl.groupby(held.dt.year).sum(), "The holdout's profit by year", "year")]
    if step < pd.Timedelta(hours=20):  # A day may be an hour short.
        label = f"the hour in which the bar starts, {zone}"
        found.append(Profits(pnl.groupby(held.dt.hour).sum(), "By hour of the day", label))
    return found
