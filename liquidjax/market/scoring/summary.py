"""A scorecard beside its intervals and its baselines, for our forecasts and for anyone's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from liquidjax.market.bars import Bars
from liquidjax.market.returns import Series
from liquidjax.market.scoring import intervals
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import (
    OF_FORECASTS,
    Figures,
    Scorecard,
    explain_nulls,
    score_returns,
)
from liquidjax.market.scoring.verdict import fewest_bars


def summarise(
    card: Scorecard,
    baselines: Mapping[str, Scorecard],
    horizon: int,
    is_judged: Bool[np.ndarray, " rows"],
    reference: Series | float = 0.0,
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
    return {
        "verdict": card.verdict,
        "holdout": figures,
        "intervals": {name: None if figures[name] is None else ends[name] for name in ends},
        "baselines": {name: _credible(c.figures, horizon) for name, c in baselines.items()},
        "reasons": reasons,
    }


def passive_baselines(bars: Bars, rows: slice, horizon: int, rules: Rules) -> dict[str, Scorecard]:
    """Never trading, and holding throughout. Of the rules, they keep only the costs."""
    zero, costs = np.zeros(rows.stop - rows.start), Rules(rules.cost_bps, rules.cost_points)
    flat, held = (score_returns(bars, rows, zero, zero + size, horizon, costs) for size in (0, 1))
    held.figures.update(dict.fromkeys((*OF_FORECASTS, "alpha_t")))
    return {"zero": flat, "buy_and_hold": held}


def _credible(figures: Figures, horizon: int) -> Figures:
    """A ratio from a handful of bars would only mislead."""
    if figures["judged_bars"] >= fewest_bars(horizon):
        return figures
    return figures | dict.fromkeys((*OF_FORECASTS, "sharpe"))
