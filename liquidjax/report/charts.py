"""The report's charts, each an image that the page can hold in itself."""

import base64
import functools
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib.style
import matplotlib.ticker
import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from liquidjax.hyperparameters import HYPERPARAMETERS
from liquidjax.market.returns import Series, as_simple
from liquidjax.market.scoring import statistics
from liquidjax.report.results import Summary, has_log_profits
from liquidjax.store.folder import Record

OURS, FAINT, BAD = "#1558b0", "#8a94a0", "#c0392b"
RIVALS = {
    "frozen": BAD,
    "buy_and_hold": "#d98200",
    "har": "#d98200",
    "ridge": "#1a936f",
    "trees": "#8e5bb5",
}

_MOST_POINTS = 1000
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "liquidjax",  # With no date either, the same run gives the same bytes.
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": FAINT,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e9ecf0",
    "legend.framealpha": 0.7,
    "legend.edgecolor": "none",
    "legend.fontsize": 9,
    "lines.linewidth": 1.3,
}
_MEANS = 200


class Chart(NamedTuple):
    title: str
    source: str  # A data URL.
    is_small: bool


def draw(title: str, plot: Callable[[Axes], None], is_small: bool = False) -> Chart:
    """Each chart is an image of its own, so that a narrow page can stack them."""
    width, height = (3.0, 2.0) if is_small else (5.2, 3.0)
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(width, height))
        axes = figure.add_axes((0.2, 0.15, 0.75, 0.81) if is_small else (0.16, 0.17, 0.8, 0.8))
        axes.yaxis.set_major_locator(matplotlib.ticker.MaxNLocator(4 if is_small else 6))
        plot(axes)
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend()
        image = io.BytesIO()
        figure.savefig(image, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(image.getvalue()).decode()
    return Chart(title, f"data:image/svg+xml;base64,{encoded}", is_small)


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
    if has_log_profits(summary):
        profits = {name: as_simple(pnl) for name, pnl in profits.items()}
    growth = {name: 100 * statistics.gains(pnl) for name, pnl in profits.items()}
    drawdown = {name: -100 * statistics.drawdowns(pnl) for name, pnl in profits.items()}
    drawn = [
        draw("Equity after costs", _lines(table["time"], growth, "gain, %")),
        draw("Drawdown", _lines(table["time"], drawdown, "below the peak, %")),
    ]
    return drawn + (_costs(summary) if summary["costs"] else [])


def _contenders(table: pd.DataFrame, column: str) -> dict[str, Series]:
    names = {"model": column} | {
        name.removesuffix(f"_{column}"): name for name in table if name.endswith(f"_{column}")
    }
    return {name: table[names[name]].to_numpy() for name in names}


def _lines(time: pd.Series, lines: dict[str, Series], label: str) -> Callable[[Axes], None]:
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
        draw("Sharpe ratio against cost", against_cost("sharpe", "annual Sharpe ratio")),
        draw("Profit against cost", against_cost("total_pnl_bps", "total P&L, bps")),
    ]


def _untraded(table: pd.DataFrame, is_volatility: bool) -> list[Chart]:
    forecasts, actual = _contenders(table, "forecast"), table["actual"].to_numpy()
    size = max(1, len(table) // _MEANS)
    starts = np.arange(0, len(table) - size + 1, size)
    levels = {
        name: values[: len(starts) * size].reshape(-1, size).mean(axis=1)
        for name, values in {"actual": actual, "model": forecasts["model"]}.items()
    }
    subject, unit, rival, called = "The target", "value", "mean", "the training mean"
    if is_volatility:
        subject, unit, rival, called = "Volatility", "bps a bar", "har", "HAR"
        levels = {name: np.exp(values) for name, values in levels.items()}
    title = f"{subject} and its forecast" + (f", in means of {size} bars" if size > 1 else "")
    drawn = [draw(title, _lines(table["time"].iloc[starts], levels, unit))]
    if rival in forecasts:
        errors = {name: (values - actual) ** 2 for name, values in forecasts.items()}
        shown = (name for name in errors if name != "mean" or name == rival)
        saved = {name: np.cumsum(errors[rival] - errors[name]) for name in shown}
        title = f"Squared error saved over {called}"
        drawn.append(draw(title, _lines(table["time"], saved, "total")))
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

    return draw(title, plot)


def by_period(periods: Sequence[Record]) -> list[Chart]:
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

    labels = {"r2": "R²", "total_pnl_bps": "P&L after costs, bps"}
    return [
        draw(f"Each period's {label}", functools.partial(plot, name, label))
        for name, label in labels.items()
        if sum(period["model"][name] is not None for period in periods) > 1
    ]


def progress(trials: Sequence[Record], best: Record, label: str) -> Chart:
    def plot(axes: Axes) -> None:
        numbers = [trial["trial"] for trial in trials]
        _scatter(axes, trials, numbers, best, best["trial"])
        finished = [t["objective"] if t["status"] == "ok" else np.nan for t in trials]
        so_far = np.fmin.accumulate(finished)
        axes.step(numbers, so_far, where="post", color=OURS, label="best so far")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set(xlabel="trial", ylabel=label)

    return draw("The search's progress", plot)


def by_hyperparameter(trials: Sequence[Record], best: Record) -> list[Chart]:
    """A chart for each hyperparameter that varied."""
    scored = [trial for trial in trials if trial["objective"] is not None]

    def plot(name: str, axes: Axes) -> None:
        values = [trial["hyperparameters"][name] for trial in scored]
        _scatter(axes, scored, values, best, best["hyperparameters"][name], labelled=False)
        if (scale := HYPERPARAMETERS[name].scale) == "log" and max(values) > 10 * min(values):
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=scale == "integer"))

    return [
        draw(name, functools.partial(plot, name), is_small=True)
        for name in best["hyperparameters"]
        if len({trial["hyperparameters"][name] for trial in scored}) > 1
    ]


def learning_curves(best: Record) -> Chart:
    def plot(axes: Axes) -> None:
        epochs = np.arange(1, best["epochs"] + 1)
        train, validation = (np.array(best["curves"][n], float) for n in ("train_loss", "val_loss"))
        axes.plot(epochs, train, ".-", color=FAINT, label="training")
        axes.plot(epochs, validation, ".-", color=OURS, label="validation")
        kept = best["best_epoch"]
        axes.plot(kept, validation[kept - 1], "*", color=BAD, markersize=12, label="epoch kept")
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.set(xlabel="epoch", ylabel="loss")

    fold = ", in its last fold" if best.get("folds") else ""
    return draw(f"The winner's learning curves{fold}", plot)


def importance(sensitivity: Record) -> Chart:
    dimensions, floor = sensitivity["dimensions"][::-1], sensitivity["noise_floor"]

    def plot(axes: Axes) -> None:
        axes.set_position((0.29, 0.17, 0.67, 0.8))  # Room for the names.
        for row, d in enumerate(dimensions):
            axes.barh(row, d["importance"], 0.65, color=OURS if d["importance"] > floor else FAINT)
            if d["interval"]:
                axes.plot(d["interval"], [row, row], "|-", color="black", linewidth=1)
        axes.axvline(floor, color=BAD, linestyle="--")
        axes.set_yticks(range(len(dimensions)), [d["name"] for d in dimensions])
        axes.grid(axis="y", visible=False)
        axes.set(xlabel="importance", xlim=(0, None))

    return draw("Importance, with 95% intervals and the noise floor (dashed)", plot)


def _scatter(
    axes: Axes,
    trials: Sequence[Record],
    places: Sequence[float],
    best: Record,
    best_place: float,
    labelled: bool = True,
) -> None:
    """A trial that blew up would flatten all the others, so it is pinned to the top edge."""
    x, y = np.array(places, float), np.array([trial["objective"] for trial in trials], float)
    least, middle = np.nanquantile(y, [0, 0.5])
    top = min(np.nanmax(y), middle + 10 * (middle - least)) if middle > least else np.nanmax(y)

    def mark(x: object, y: object, label: str, **style: object) -> None:
        axes.scatter(x, y, label=label if labelled else None, **style)  # type: ignore[arg-type]

    mark(x[y <= top], y[y <= top], "a trial", color=FAINT, s=12)
    if (y > top).any():
        mark(
            x[y > top],
            np.full((y > top).sum(), top),
            "off the scale",
            color=FAINT,
            marker="^",
            s=16,
        )
    mark(best_place, best["objective"], "the winner", color=BAD, marker="*", s=90, zorder=3)
