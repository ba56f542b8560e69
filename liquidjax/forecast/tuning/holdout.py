"""Everything that is measured on the holdout: the model, and the baselines beside it."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from liquidjax.forecast.forecasting import contest
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.tuning.rivals import Learners
from liquidjax.market import Bars, trees
from liquidjax.market.returns import Series
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.backtest import Fills, rows_traded
from liquidjax.market.scoring.scorecard import Figures, Scorecard
from liquidjax.market.scoring.summary import passive_baselines, summarise
from liquidjax.store.records import Json


class Findings(NamedTuple):
    """A contest's results, as a folder keeps them.

    Attributes:
        is_judged: Which of the `rows` count towards skill.
        reference: What R² is against at each of them.
    """

    rows: pd.DataFrame  # holdout.csv
    baselines: pd.DataFrame  # baselines.csv
    summary: Json
    is_judged: Bool[np.ndarray, " rows"]
    reference: Series


def examine(model: ForecastModel, learners: Learners, bars: Bars, rows: slice) -> Findings:
    span = contest.lead_in(rows, model.horizon)
    table = contest.table_of({"model": model}, bars, span).assign(**learners.columns(bars, span))
    cards = contest.score(model, bars, rows, table)
    found = findings(model, bars, rows, cards | {"model": model.unless_leaky(cards["model"], bars)})
    found.summary["thresholds_bps"] = model.thresholds and model.thresholds._asdict()
    found.summary["ridge_penalty"] = learners.ridge_penalty
    return found


def findings(
    model: ForecastModel, bars: Bars, rows: slice, cards: dict[str, Scorecard]
) -> Findings:
    """From scorecards of "model" and its rivals on `rows`, by the model's target and rules."""
    rivals, target, fills = dict(cards), model.target, Fills.of(bars, rows, model.rules)
    card, frozen = rivals.pop("model"), {n: rivals.pop(n) for n in rivals.keys() & {"frozen"}}
    is_judged, reference = np.ones(len(card.rows), bool), np.zeros(len(card.rows))
    if target.is_traded:
        is_judged = fills.can_trade
        rivals = passive_baselines(bars, rows, model.horizon, model.rules) | rivals
    if "mean" in rivals:
        reference = rivals["mean"].rows["forecast"].to_numpy()
    rivals = frozen | rivals
    summary = summarise(card, rivals, model.horizon, is_judged, reference)
    summary |= {"target": target.describe(), "rules": model.rules.beyond_cost(), "costs": None}
    if summary["holdout"]["sharpe"] is not None:
        summary["costs"] = _costs(card.rows, fills, summary["holdout"])
    if "trees" not in rivals:
        why = trees.why_unavailable() or "LightGBM was missing when some periods were forecast"
        summary["reasons"]["trees"] = why
    column = "pnl_bps" if target.is_traded else "forecast"
    columns = {f"{name}_{column}": rival.rows[column] for name, rival in rivals.items()}
    return Findings(card.rows, card.rows[["time"]].assign(**columns), summary, is_judged, reference)


def _costs(table: pd.DataFrame, fills: Fills, figures: Figures) -> Json:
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
