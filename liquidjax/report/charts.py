"""The charts of a market's holdout."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes

from liquidjax.market.returns import Series
from liquidjax.market.scoring import statistics
from liquidjax.market.universe.layout import Layout
from liquidjax.report import drawing
from liquidjax.report.drawing import BAD, FAINT, OURS, Chart
from liquidjax.report.results import Summary, merit

RIVALS = {
    "frozen": BAD,
    "buy_and_hold": "#d98200",
    "har": "#d98200",
    "garch": "#2a9fb8",
    "ridge": "#1a936f",
    "trees": "#8e5bb5",
}

_MOST_POINTS = 1000
_MEANS = 200


def extremes(values: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " points"]:
    """Few enough rows to draw, with every peak and trough that the eye could see."""
    size = max(1, 2 * len(values) // _MOST_POINTS)
    blocks = values[: len(values) // size * size].reshape(-1, size)
    starts = np.arange(len(blocks)) * size
    kept = [starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1), [0, len(values) - 1]]
    return np.unique(np.concatenate(kept))


def holdout(summary: Summary, table: pd.DataFrame) -> list[Chart]:
    """`table` is `holdout.csv` with the columns of `baselines.csv`."""
    if len(table) < 2:
        return []
    if summary["target"]["kind"] != "return":
        return _untraded(table, summary["target"]["kind"] == "volatility")
    profits = _contenders(table, "pnl_bps")
    growth = {name: 100 * statistics.gains(pnl) for name, pnl in profits.items()}
    drawdown = {name: -100 * statistics.drawdowns(pnl) for name, pnl in profits.items()}
    drawn = [
        drawing.draw("Equity after costs", over_time(table["time"], growth, "gain, %")),
        drawing.draw("Drawdown", over_time(table["time"], drawdown, "below the peak, %")),
    ]
    return drawn + (_costs(summary) if summary["costs"] else [])


def _contenders(table: pd.DataFrame, column: str) -> dict[str, Series]:
    names = {"model": column} | {
        name.removesuffix(f"_{column}"): name for name in table if name.endswith(f"_{column}")
    }
    return {name: table[names[name]].to_numpy() for name in names}


def over_time(time: pd.Series, lines: dict[str, Series], label: str) -> Callable[[Axes], None]:
    """The axis counts bars, so that nights and weekends take no room."""
    ticks = np.linspace(0, len(time) - 1, 7).round().astype(int)[1::2]
    is_long = time.iloc[-1] - time.iloc[0] > pd.Timedelta(days=7)

    def plot(axes: Axes) -> None:
        for name, values in lines.items():
            rows, is_ours = extremes(values), name == "model"
            colour = OURS if is_ours else RIVALS.get(name, FAINT)
            axes.plot(rows, values[rows], label=name, color=colour, zorder=2 + is_ours)
        form = "%Y-%m-%d" if is_long else "%b %d, %H:%M"
        axes.set_xticks(ticks, time.iloc[ticks].dt.strftime(form))
        axes.set_ylabel(label)

    return plot


def _costs(summary: Summary) -> list[Chart]:
    costs, paid = summary["costs"], summary["holdout"]["cost_bps"]

    def against_cost(name: str, label: str) -> Callable[[Axes], None]:
        def plot(axes: Axes) -> None:
            axes.plot(costs["cost_bps"], np.array(costs[name], float), color=OURS)
            axes.axhline(0, color=FAINT, linewidth=0.8)
            axes.plot(paid, summary["holdout"][name], "o", color=OURS, label="as scored")
            if (even := costs["break_even_bps"]) is not None:
                axes.plot(even, 0, "x", color="black", label=f"breaks even at {even:.3g}")
            axes.set(xlabel="cost to trade a position of 1, bps", ylabel=label)

        return plot

    return [
        drawing.draw("Sharpe ratio against cost", against_cost("sharpe", "annual Sharpe ratio")),
        drawing.draw("Profit against cost", against_cost("total_pnl_bps", "total P&L, bps")),
    ]


def _untraded(table: pd.DataFrame, is_volatility: bool) -> list[Chart]:
    forecasts, actual = _contenders(table, "forecast"), table["actual"].to_numpy()
    layout, time = Layout.of_table(table).exact, table["time"].drop_duplicates()
    size = max(1, len(time) // _MEANS)
    starts = np.arange(0, len(time) - size + 1, size)
    levels = {
        name: layout.mean(values)[: len(starts) * size].reshape(-1, size).mean(axis=1)
        for name, values in {"actual": actual, "model": forecasts["model"]}.items()
    }
    subject, unit, rival, called = "The target", "value", "mean", "the training mean"
    if is_volatility:
        subject, unit, rival, called = "Volatility", "bps a bar", "har", "HAR"
        levels = {name: np.exp(values) for name, values in levels.items()}
    title = f"{subject} and its forecast" + (f", in means of {size} bars" if size > 1 else "")
    drawn = [drawing.draw(title, over_time(time.iloc[starts], levels, unit))]
    if rival in forecasts:
        errors = {name: layout.mean((own - actual) ** 2) for name, own in forecasts.items()}
        shown = (name for name in errors if name != "mean" or name == rival)
        saved = {name: np.cumsum(errors[rival] - errors[name]) for name in shown}
        title = f"Squared error saved over {called}"
        drawn.append(drawing.draw(title, over_time(time, saved, "total")))
    return drawn


def profit(totals: pd.DataFrame, title: str, label: str) -> Chart:
    """`totals` has a row for each year or hour, and a column for each contender."""

    def plot(axes: Axes) -> None:
        width = 0.8 / totals.shape[1]
        for place, name in enumerate(totals):
            centres = totals.index + width * (place + 0.5) - 0.4
            axes.bar(centres, totals[name], width, label=name, color=RIVALS.get(name, OURS))
        axes.axhline(0, color=FAINT, linewidth=0.8)
        axes.set_xticks(totals.index[:: -(-len(totals) // 8)])
        axes.grid(axis="x", visible=False)
        axes.set(xlabel=label, ylabel="P&L after costs, bps")
        axes.set_xlim(totals.index[0] - 1, totals.index[-1] + 1)

    return drawing.draw(title, plot)


def by_instrument(summary: Summary) -> list[Chart]:
    """A universe's instruments in order of a figure, which reads as well for 500 as for 5."""
    each, (figure, called) = summary.get("instruments", []), merit(summary)
    merits = {"model": [own[figure] for own in each]}
    for name in each[0][f"baselines_{figure}"] if each else ():
        merits[name] = [own[f"baselines_{figure}"][name] for own in each]
    profits = {"model": [own["total_pnl_bps"] for own in each]}
    figures = {called: merits, "P&L after costs, bps": profits}

    def plot(label: str, axes: Axes) -> None:
        for name, values in figures[label].items():
            ordered = sorted((value for value in values if value is not None), reverse=True)
            places, colour = np.arange(len(ordered)) + 1, RIVALS.get(name, OURS)
            axes.plot(places, ordered, ".-", label=name, color=colour, markersize=3)
        axes.axhline(0, color=FAINT, linewidth=0.8)
        axes.locator_params(axis="x", integer=True)
        axes.set(xlabel="instruments, from best to worst", ylabel=label)

    return [
        drawing.draw(f"Each instrument's {label}", functools.partial(plot, label))
        for label in figures
        if sum(value is not None for value in figures[label]["model"]) > 1
    ]


def by_period(periods: Sequence[Summary]) -> list[Chart]:
    """A walk-forward's model in each period, beside any frozen one."""
    ticks = range(0, len(periods), -(-len(periods) // 4))

    def plot(name: str, label: str, axes: Axes) -> None:
        for side in ("frozen", "model"):
            if side in periods[0]:
                values = np.array([period[side][name] for period in periods], float)
                axes.plot(values, ".-", label=side, color=RIVALS.get(side, OURS))
        axes.axhline(0, color=FAINT, linewidth=0.8)
        axes.set_xticks(ticks, [periods[i]["start"][:10] for i in ticks])
        axes.set(xlabel="the period's start", ylabel=label)

    labels = {"r2": "R²", "d2": "D²", "total_pnl_bps": "P&L after costs, bps"}
    return [
        drawing.draw(f"Each period's {label}", functools.partial(plot, name, label))
        for name, label in labels.items()
        if sum(period["model"].get(name) is not None for period in periods) > 1
    ]
