"""Everything that is measured on the holdout: the model, and the baselines beside it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from liquidjax.market import Bars
from liquidjax.market.returns import Series
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.backtest import Fills, rows_traded
from liquidjax.market.scoring.scorecard import Figures, Scorecard
from liquidjax.market.scoring.summary import summarise
from liquidjax.store.folder import Record
from liquidjax.search.space import Space
from liquidjax.forecast.forecasting.forecaster import Forecaster
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.tuning.baselines import score_baselines, training_mean
from liquidjax.forecast.tuning.study import Study


class Findings(NamedTuple):
    rows: pd.DataFrame  # holdout.csv
    baselines: pd.DataFrame  # baselines.csv
    summary: Record


def examine(model: ForecastModel, study: Study, space: Space, bars: Bars, rows: slice) -> Findings:
    card = Forecaster(model).backtest(bars, start=bars.time[rows.start])
    rivals = score_baselines(study, space, model, bars, rows)
    found = findings(model, bars, rows, card, rivals.cards, training_mean(model))
    found.summary["reasons"] |= rivals.reasons
    found.summary["thresholds_bps"] = model.thresholds and model.thresholds._asdict()
    found.summary["ridge_penalty"] = rivals.ridge_penalty
    return found


def findings(
    model: ForecastModel,
    bars: Bars,
    rows: slice,
    card: Scorecard,
    rivals: Mapping[str, Scorecard],
    reference: Series | float,
) -> Findings:
    """From scorecards of `rows`, under the model's target and rules. R² is against `reference`."""
    is_judged = judged_rows(model, bars, rows, card)
    summary = summarise(card, rivals, model.horizon, is_judged, reference)
    figures, own = summary["holdout"], {"column": model.column.name} if model.column else {}
    summary |= {
        "target": {"kind": model.kind, "horizon": model.horizon, **own},
        "rules": model.rules.beyond_cost(),
        "costs": None,
    }
    if figures["sharpe"] is not None:
        summary["costs"] = _costs(card.rows, Fills.of(bars, rows, model.rules), figures)
    column = "pnl_bps" if model.target.is_traded else "forecast"
    columns = {f"{name}_{column}": rival.rows[column] for name, rival in rivals.items()}
    return Findings(card.rows, card.rows[["time"]].assign(**columns), summary)


def judged_rows(
    model: ForecastModel, bars: Bars, rows: slice, card: Scorecard
) -> Bool[np.ndarray, " rows"]:
    """Which of the scorecard's rows count towards skill."""
    if model.target.is_traded:
        return Fills.of(bars, rows, model.rules).can_trade
    return np.ones(len(card.rows), bool)


def _costs(table: pd.DataFrame, fills: Fills, figures: Figures) -> Record:
    """The same positions at other `cost_bps`, up to past the one at which they break even."""
    position, paid = table["position"].to_numpy(), figures["cost_bps"]

    def profit(cost: float) -> Series:
        return fills._replace(cost_bps=fills.cost_bps + (cost - paid)).profit(position)

    gross = profit(0)
    break_even = float(gross.sum() / fills.turnover(position)[: rows_traded(gross)].sum())
    costs = np.linspace(0, max(2 * paid, 1.5 * break_even) or 1, 13).tolist()
    profits = list(map(profit, costs))
    return {
        "break_even_bps": break_even if break_even > 0 else None,
        "cost_bps": costs,
        "sharpe": [statistics.sharpe(pnl, figures["bars_per_year"]) for pnl in profits],
        "total_pnl_bps": [float(pnl.sum()) for pnl in profits],
    }
