"""The charts of a holdout of quantiles: the bands, the breaches and the calibration."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from liquidjax.market.forecast_columns import levels_in, of_contender, values_in
from liquidjax.market.scoring import losses
from liquidjax.market.scoring.verdict import percent
from liquidjax.market.universe.layout import Layout
from liquidjax.report import drawing
from liquidjax.report.charts import RIVALS, over_time
from liquidjax.report.drawing import BAD, FAINT, OURS, Chart
from liquidjax.report.results import Summary

_BARS_IN_BANDS = 250


def quantiles(summary: Summary, table: pd.DataFrame) -> list[Chart]:
    """`table` is `holdout.csv` with the columns of `baselines.csv`."""
    if len(table) < 2:
        return []
    levels, actual = list(levels_in(table).values()), table["actual"].to_numpy()
    rivals = {name: values_in(of_contender(name, table)) for name in summary["baselines"]}
    each = {"model": values_in(table)} | rivals
    layout, time = Layout.of_table(table).exact, table["time"].drop_duplicates()
    excess = {n: np.cumsum(layout.mean(actual < q[:, 0]) - levels[0]) for n, q in each.items()}
    loss = {name: layout.mean(losses.pinball(actual, own, levels)) for name, own in each.items()}
    saved = {name: np.cumsum(loss["history"] - loss[name]) for name in loss if name != "history"}
    breaches = f"Returns below the {percent(levels[0])} quantile"
    return [
        _bands(table),
        drawing.draw(breaches, over_time(time, excess, "beyond those expected")),
        _calibration(summary),
        drawing.draw(
            "Pinball loss saved over scaled history", over_time(time, saved, "total, bps")
        ),
    ]


def _bands(table: pd.DataFrame) -> Chart:
    """Of the last bars of one instrument, since more would be a blur."""
    whose = ""
    if "symbol" in table:
        table = table[table["symbol"] == (symbol := table["symbol"].mode()[0])]
        whose = f" of {symbol}"
    table = table[-_BARS_IN_BANDS:]
    bands, actual, rows = values_in(table).T, table["actual"].to_numpy(), np.arange(len(table))
    is_outside = (actual < bands[0]) | ((actual > bands[-1]) & (len(bands) > 1))

    def plot(axes: Axes) -> None:
        over_time(table["time"], {}, "return, bps")(axes)
        for low, high in zip(bands[: len(bands) // 2], bands[::-1], strict=False):
            axes.fill_between(rows, low, high, color=OURS, alpha=0.18, linewidth=0)
        if len(bands) % 2:
            axes.plot(rows, bands[len(bands) // 2], color=OURS, linewidth=0.8)
        axes.plot(rows[~is_outside], actual[~is_outside], ".", color="black", markersize=2)
        axes.plot(rows[is_outside], actual[is_outside], ".", color=BAD, markersize=6)

    return drawing.draw(
        f"The quantiles and the returns, at the last {len(table)} bars{whose}", plot
    )


def _calibration(summary: Summary) -> Chart:
    """As a ratio in the nearer tail, where a plot of share against level would show nothing."""
    levels = np.array(summary["target"]["quantiles"])

    def plot(axes: Axes) -> None:
        for name, figures in {"model": summary["holdout"], **summary["baselines"]}.items():
            below = np.array([own["below"] for own in figures["coverage"]])
            ratios = np.where(levels <= 0.5, below / levels, (1 - below) / (1 - levels))
            colour = OURS if name == "model" else RIVALS.get(name, FAINT)
            axes.plot(ratios, ".-", label=name, color=colour, zorder=2 + (name == "model"))
        axes.axhline(1, color="black", linewidth=0.8)
        ticks = range(0, len(levels), -(-len(levels) // 9))
        axes.set_xticks(ticks, [percent(levels[place]) for place in ticks])
        axes.set(xlabel="the quantile's level", ylabel="breaches over those expected")

    return drawing.draw("Calibration", plot)
