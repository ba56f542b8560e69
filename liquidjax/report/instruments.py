"""A universe's results: its portfolio at each time, and a row for each instrument."""

import math
from typing import NamedTuple

import pandas as pd

from liquidjax.report.results import Row, Summary, merit, shown

_AT_EACH_END = 8


class Tables(NamedTuple):
    """The instruments, best first. If that leaves some out, `whole` has all, by symbol."""

    shown: list[Row]
    whole: list[Row] | None


def portfolio(table: pd.DataFrame) -> pd.DataFrame:
    """From a holdout of returns with its baselines, the P&L and the gross position at each time."""
    if "symbol" not in table:
        return table
    parts = table.filter(regex="pnl_bps$").assign(position=table["position"].abs())
    return parts.groupby(table["time"]).sum().reset_index()


def tables(summary: Summary) -> Tables | None:
    if not (each := summary.get("instruments")):
        return None
    name, label = merit(summary)
    labels = {name: (label, "{:.4f}"), "ic": ("IC", "{:.4f}")}
    if summary["target"]["kind"] == "return":
        labels = {"total_pnl_bps": ("P&L, bps", "{:,.0f}")} | labels
    if levels := summary["target"].get("quantiles"):
        labels = {name: labels[name], "below_lowest": (f"below q{levels[0]:g}", "{:.2%}")}
    ranking, baselines = next(iter(labels)), f"baselines_{name}"
    rivals = (f"{label} of {rival}" for rival in each[0][baselines])
    heading = ("Symbol", *(label for label, _ in labels.values()), *rivals, "bars", "last bar")

    def row(own: Summary) -> Row:
        ours = (shown(own[name], form) for name, (_, form) in labels.items())
        theirs = (shown(value, "{:.4f}") for value in own[baselines].values())
        last = own["last_time"].removesuffix("T00:00:00Z")
        return (own["symbol"], *ours, *theirs, f"{own['bars']:,}", last)

    ranked = sorted(each, key=lambda own: math.inf if own[ranking] is None else -own[ranking])
    rows = list(map(row, ranked))
    if (hidden := len(rows) - 2 * _AT_EACH_END) <= 1:
        return Tables([heading, *rows], None)
    rows[_AT_EACH_END:-_AT_EACH_END] = [(f"{hidden:,} more", *[""] * (len(heading) - 1))]
    return Tables([heading, *rows], [heading, *map(row, each)])
