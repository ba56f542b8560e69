"""A scorecard beside its intervals and its baselines, for our forecasts and for anyone's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from liquidjax.market.forecast_columns import FORECAST, Values, values_in
from liquidjax.market.returns import Series
from liquidjax.market.scoring import breadth, intervals, losses, portfolio, statistics
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import (
    OF_FORECASTS,
    Figures,
    Scorecard,
    explain_nulls,
    score_returns,
)
from liquidjax.market.scoring.verdict import fewest_bars, times_judged
from liquidjax.market.universe.layout import Layout
from liquidjax.market.universe.panel import Panel

_PASSIVE = ("zero", "buy_and_hold", "mean", "history")


def reference_of(card: Scorecard, baselines: Mapping[str, Scorecard]) -> Values:
    """What R² or D² is against, at each of the card's rows."""
    found = baselines.get("mean") or baselines.get("history")
    return values_in(found.rows) if found else np.zeros(len(card.rows))


def summarise(
    card: Scorecard,
    baselines: Mapping[str, Scorecard],
    horizon: int,
    is_judged: Bool[np.ndarray, " rows"],
) -> dict[str, Any]:
    """These keys of `summary.json`. Skill is of the rows that are judged."""
    figures, reference = _credible(card.figures, horizon), reference_of(card, baselines)
    rows = card.rows.assign(**card.rows.filter([FORECAST]).where(pd.Series(is_judged), axis=0))
    ends = intervals.bootstrap(rows, horizon, figures["bars_per_year"], reference)
    reasons, merit = explain_nulls(figures, horizon), losses.merit_name(rows)
    if figures[merit] is not None and ends[merit] is None:
        reasons["intervals"] = "the holdout is too short to be cut into ten blocks"
    elif figures["sharpe"] is not None and ends["sharpe"] is None:
        reasons["intervals"] = "for the Sharpe ratio, the trades fall in too few blocks"
    summary = {
        "verdict": card.verdict,
        "holdout": figures,
        "intervals": {name: None if figures[name] is None else ends[name] for name in ends},
        "baselines": {name: _credible(c.figures, horizon) for name, c in baselines.items()},
        "reasons": reasons,
    }
    if "garch" in baselines and losses.of_risk(rows):
        summary["against_garch"] = _against(rows, baselines["garch"].rows, horizon)
    if "symbol" not in rows:
        return summary
    tables = {name: c.rows for name, c in baselines.items() if name not in _PASSIVE}
    each = breadth.by_instrument({"model": rows} | tables, is_judged, reference, horizon)
    return summary | {"instruments": each}


def p_value_against(ours: Series, theirs: Series, rows: pd.DataFrame, horizon: int) -> float | None:
    """Under a half if our losses at a scorecard's `rows` are the lower. None for too few rows."""
    layout = Layout.of_table(rows)
    if len(layout.times) < fewest_bars(horizon):
        return None
    return statistics.compare_losses(ours, theirs, horizon, layout)


def _against(rows: pd.DataFrame, rival: pd.DataFrame, horizon: int) -> dict[str, Any]:
    """Our QLIKE or pinball loss as a share of a rival's, and the p-value of its being lower."""
    ours, theirs = (next(iter(losses.of_risk(table).values())) for table in (rows, rival))
    share = float(ours.sum() / theirs.sum()) if theirs.any() else None
    return {"share": share, "p_value": p_value_against(ours, theirs, rows, horizon)}


def judged_rows(panel: Panel, card: Scorecard, fills: Fills) -> Bool[np.ndarray, " rows"]:
    """Which of the rows of a scorecard of returns count towards skill."""
    can_trade = panel.table(can_trade=fills.can_trade)["can_trade"]
    return (can_trade & card.rows["forecast"].notna() & card.rows["actual"].notna()).to_numpy()


def passive_baselines(panel: Panel, horizon: int, rules: Rules) -> dict[str, Scorecard]:
    """Never trading, and holding all at equal risk. Of the rules, they keep only the costs."""
    zero, costs = np.zeros(len(panel)), Rules(rules.cost_bps, rules.cost_points)
    whole = portfolio.sizes(panel, costs)
    flat, held = (
        score_returns(panel, zero, position, horizon, costs) for position in (zero, whole)
    )
    held.figures.update(_blanked(held.figures, *OF_FORECASTS, "alpha_t"))
    return {"zero": flat, "buy_and_hold": held}


def _credible(figures: Figures, horizon: int) -> Figures:
    """A ratio from a handful of bars would only mislead."""
    if times_judged(figures) >= fewest_bars(horizon):
        return figures
    return _blanked(figures, *OF_FORECASTS, "sharpe")


def _blanked(figures: Figures, *names: str) -> Figures:
    return {name: None if name in names else value for name, value in figures.items()}
