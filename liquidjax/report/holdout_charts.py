"""Charts of the holdout."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from liquidjax.market.returns import BPS, Series
from liquidjax.report.canvas import FAINT, OURS, RIVALS, Chart, draw, extremes
from liquidjax.report.results import Summary

_VOLATILITY_POINTS = 200


def charts(summary: Summary, table: pd.DataFrame) -> list[Chart]:
    """`table` is `holdout.csv` with the columns of `baselines.csv`."""
    if len(table) < 2:
        return []
    if summary["target"]["kind"] == "volatility":
        return _volatility(table)
    equity = {name: np.cumsum(pnl) / BPS for name, pnl in _contenders(table, "pnl_bps").items()}

    def fall(log_equity: Series) -> Series:
        return log_equity - np.maximum.accumulate(np.maximum(log_equity, 0))

    growth = {name: 100 * np.expm1(path) for name, path in equity.items()}
    drawdown = {name: 100 * np.expm1(fall(path)) for name, path in equity.items()}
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
        axes.set_xticks(
            ticks, time.iloc[ticks].dt.strftime("%Y-%m-%d" if is_long else "%b %d, %H:%M")
        )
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


def _volatility(table: pd.DataFrame) -> list[Chart]:
    forecasts, actual = _contenders(table, "forecast"), table["actual"].to_numpy()
    size = max(1, len(table) // _VOLATILITY_POINTS)
    starts = np.arange(0, len(table) - size + 1, size)
    levels = {
        name: np.exp(values[: len(starts) * size].reshape(-1, size).mean(axis=1))
        for name, values in {"actual": actual, "model": forecasts["model"]}.items()
    }
    title = "Volatility and its forecast" + (f", in means of {size} bars" if size > 1 else "")
    drawn = [draw(title, _lines(table["time"].iloc[starts], levels, "bps a bar"))]
    if "har" in forecasts:
        errors = {name: (values - actual) ** 2 for name, values in forecasts.items()}
        saved = {n: np.cumsum(errors["har"] - errors[n]) for n in ("model", "har", "ridge")}
        drawn.append(draw("Squared error saved over HAR", _lines(table["time"], saved, "total")))
    return drawn
