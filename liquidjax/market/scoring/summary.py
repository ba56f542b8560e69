"""A scorecard beside its intervals and its baselines, for our forecasts and for anyone's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from liquidjax.market.returns import Series
from liquidjax.market.scoring import breadth, intervals, portfolio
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
from liquidjax.market.universe.panel import Panel

_PASSIVE = ("zero", "buy_and_hold", "mean")


def summarise(
    card: Scorecard,
    baselines: Mapping[str, Scorecard],
    horizon: int,
    is_judged: Bool[np.ndarray, " rows"],
    reference: Series,
) -> dict[str, Any]:
    """These keys of `summary.json`. R² is against `reference`, on the rows that are judged."""
    figures = _credible(card.figures, horizon)
    rows = card.rows.assign(forecast=card.rows["forecast"].where(is_judged))
    ends = intervals.bootstrap(rows, horizon, figures["bars_per_year"], reference)
    reasons = explain_nulls(figures, horizon)
    if figures["r2"] is not None and ends["r2"] is None:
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
    if "symbol" not in rows:
        return summary
    tables = {name: c.rows for name, c in baselines.items() if name not in _PASSIVE}
    each = breadth.by_instrument({"model": rows} | tables, is_judged, reference, horizon)
    return summary | {"instruments": each}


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
