"""The figures that only a universe has: of its instruments, and of its portfolio."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from liquidjax.market.forecast_columns import FORECAST, Values, levels_in
from liquidjax.market.returns import Series
from liquidjax.market.scoring import losses, statistics
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.verdict import fewest_bars
from liquidjax.market.times import iso
from liquidjax.market.universe.layout import Layout, times_of

BEST_DAYS, BEST_NAMES = 5, 3
OF_RANKS = ("cross_sectional_ic", "cross_sectional_t")
OF_SHARES = ("best_days_share", "best_names_share")


def of_forecasts(
    layout: Layout, rows: pd.DataFrame, reference: Values, horizon: int
) -> dict[str, Any]:
    """From the rows that are judged."""
    places = rows.groupby(layout.member).indices.values()
    each = [_merit(rows.iloc[own], reference[own], horizon) for own in places]
    known = [merit for merit in each if merit is not None]
    figures: dict[str, Any] = {"instruments": len(each), "times": len(layout.times)}
    figures[f"mean_{losses.merit_name(rows)}"] = float(np.mean(known)) if known else None
    if FORECAST not in rows:
        return figures
    actual, forecast = (rows[name].to_numpy() - reference for name in ("actual", FORECAST))
    by_time = statistics.cross_sectional_ics(actual, forecast, layout)
    return figures | {
        "cross_sectional_ic": float(by_time.mean()) if len(by_time) else None,
        "cross_sectional_t": statistics.t_of_mean(by_time, layout.reach(horizon)),
    }


def of_portfolio(fills: Fills, position: Series, pnl: Series, per_year: float) -> dict[str, Any]:
    """Exposures and turnover are in multiples of the equity."""
    layout, is_solvent = fills.layout, fills.is_solvent(pnl)
    held, traded = fills.held(position) * is_solvent, fills.turnover(position) * is_solvent
    days = layout.times.astype("datetime64[D]")[layout.moment]
    return {
        "turnover": float(traded.sum() * per_year / len(layout.times)),
        "gross_exposure": float(fills.standing(np.abs(held)).mean()),
        "net_exposure": float(fills.standing(held).mean()),
        "costs_paid_bps": float(traded @ fills.cost_bps),
        "best_days_share": _share_of_best(pnl, days, BEST_DAYS),
        "best_names_share": _share_of_best(pnl, layout.member, BEST_NAMES),
    }


def by_instrument(
    tables: Mapping[str, pd.DataFrame], is_judged: np.ndarray, reference: Values, horizon: int
) -> list[dict[str, Any]]:
    """A record for each instrument, from the scorecards' rows of the "model" and its rivals."""
    model, records = tables["model"], []
    merit = losses.merit_name(model)
    for symbol, rows in sorted(model.groupby("symbol").indices.items()):
        judged, pnl = rows[is_judged[rows]], model["pnl_bps"].to_numpy()[rows]
        own = {name: table.iloc[judged] for name, table in tables.items()}
        merits = {name: _merit(table, reference[judged], horizon) for name, table in own.items()}
        record = {
            "symbol": symbol,
            "bars": len(rows),
            "last_time": iso(times_of(model.iloc[rows[-1:]])[0]),
            merit: merits.pop("model"),
            "total_pnl_bps": None if np.isnan(pnl).all() else float(pnl.sum()),
            f"baselines_{merit}": merits,
        }
        if FORECAST in model:
            pair = (own["model"][name].to_numpy() for name in ("actual", FORECAST))
            is_credible = record[merit] is not None
            record["ic"] = statistics.information_coefficient(*pair) if is_credible else None
        if levels := levels_in(model):
            below = own["model"]["actual"] < own["model"][next(iter(levels))]
            record["below_lowest"] = float(below.mean())
        records.append(record)
    return records


def _merit(rows: pd.DataFrame, reference: Values, horizon: int) -> float | None:
    return losses.merit(rows, reference) if len(rows) >= fewest_bars(horizon) else None


def _share_of_best(pnl: Series, groups: np.ndarray, count: int) -> float | None:
    """Above 1 if the others lost money together."""
    if (total := pnl.sum()) <= 0:
        return None
    return float(pd.Series(pnl).groupby(groups).sum().nlargest(count).clip(lower=0).sum() / total)
