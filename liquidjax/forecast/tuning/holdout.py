"""Everything that is measured on the holdout: the model, and the baselines beside it."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from liquidjax.forecast.forecasting import contest
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.forecast.tuning.rivals import Learners
from liquidjax.market.baselines import garch, trees
from liquidjax.market.forecast_columns import Values, columns_in
from liquidjax.market.returns import Series
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.scorecard import Figures, Scorecard
from liquidjax.market.scoring.summary import judged_rows, passive_baselines, reference_of, summarise
from liquidjax.market.universe.panel import Panel
from liquidjax.store.records import Json

_WAS_MISSING = "it was missing when some periods were forecast"


class Findings(NamedTuple):
    """A contest's results, as a folder keeps them.

    Attributes:
        is_judged: Which of the `rows` count towards skill.
        reference: What R² or D² is against at each of them.
    """

    rows: pd.DataFrame  # holdout.csv
    baselines: pd.DataFrame  # baselines.csv
    summary: Json
    is_judged: Bool[np.ndarray, " rows"]
    reference: Values


def examine(model: ForecastModel, learners: Learners, panel: Panel) -> Findings:
    lead = panel.with_lead_in(model.horizon)
    table = lead.table(**contest.columns_of({"model": model}, lead), **learners.columns(lead))
    cards = contest.score(model, panel, table)
    cards["model"] = model.unless_leaky(cards["model"], panel.universe)
    found = findings(model, panel, cards)
    found.summary["thresholds_bps"] = model.thresholds and model.thresholds._asdict()
    found.summary["ridge_penalty"] = learners.ridge_penalty
    return found


def findings(model: ForecastModel, panel: Panel, cards: dict[str, Scorecard]) -> Findings:
    """From scorecards of "model" and its rivals on the panel, by the model's target and rules."""
    rivals, target, fills = dict(cards), model.target, Fills.of(panel, model.rules)
    card, frozen = rivals.pop("model"), {n: rivals.pop(n) for n in rivals.keys() & {"frozen"}}
    is_judged = np.ones(len(card.rows), bool)
    if target.is_traded:
        is_judged = judged_rows(panel, card, fills)
        rivals = passive_baselines(panel, model.horizon, model.rules) | rivals
    rivals = frozen | rivals
    summary = summarise(card, rivals, model.horizon, is_judged)
    summary |= {"target": target.describe(), "rules": model.rules.beyond_cost(), "costs": None}
    if summary["holdout"]["sharpe"] is not None:
        position = card.rows["position"].to_numpy()[panel.locate(card.rows)]
        summary["costs"] = _costs(position, fills, summary["holdout"])
    if "trees" not in rivals and not target.levels:
        summary["reasons"]["trees"] = trees.why_unavailable() or _WAS_MISSING
    if "garch" not in rivals and target.is_risk:
        summary["reasons"]["garch"] = garch.why_unavailable() or _WAS_MISSING
    columns = {
        f"{name}_{column}": rival.rows[column]
        for name, rival in rivals.items()
        for column in (["pnl_bps"] if target.is_traded else columns_in(rival.rows))
    }
    baselines = card.rows.filter(["time", "symbol"]).assign(**columns)
    return Findings(card.rows, baselines, summary, is_judged, reference_of(card, rivals))


def _costs(position: Series, fills: Fills, figures: Figures) -> Json:
    """The same positions at other `cost_bps`, up to past the one at which they break even."""
    paid = figures["cost_bps"]

    def profit(cost: float) -> Series:
        return fills._replace(cost_bps=fills.cost_bps + (cost - paid)).profit(position)

    gross = profit(0)
    break_even = float(gross.sum() / fills.turnover(position)[fills.is_solvent(gross)].sum())
    costs = np.linspace(0, max(2 * paid, 1.5 * break_even) or 1, 13).tolist()
    profits = [fills.layout.total(profit(cost)) for cost in costs]
    return {
        "break_even_bps": break_even if break_even > 0 else None,
        "cost_bps": costs,
        "sharpe": [statistics.sharpe(pnl, figures["bars_per_year"]) for pnl in profits],
        "total_pnl_bps": [float(pnl.sum()) for pnl in profits],
    }
