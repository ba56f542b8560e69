"""The one way to score a model against its rivals: in a holdout, a backtest, an adapter or a walk.

Every contender's forecasts are in one table, as `forecast_columns.named` has them, and so are the
target's references. One that trades also has the positions that it asks for, as NAME_request.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.market.forecast_columns import (
    FORECAST,
    Forecasts,
    contenders_in,
    named,
    of_contender,
)
from liquidjax.market.returns import Series
from liquidjax.market.scoring import losses, portfolio, summary
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.targets import Claim
from liquidjax.market.universe.panel import Panel

_REQUEST = "_request"


def entry(
    name: str, forecasts: Forecasts, thresholds: SignalThresholds | None, rules: Rules
) -> dict[str, Series]:
    """One contender's columns."""
    columns = named(name, forecasts)
    if thresholds is not None:
        columns[name + _REQUEST] = portfolio.requests(forecasts[FORECAST], thresholds, rules)
    return columns


def columns_of(models: Mapping[str, ForecastModel], panel: Panel) -> dict[str, Series]:
    """Some models' columns, from all the bars before, and the first one's references."""
    found = {model: model.forecast(panel) for model in set(models.values())}
    columns: dict[str, Series] = {}
    for name, model in models.items():
        columns |= entry(name, found[model], model.thresholds, model.rules)
    return columns | panel.each_named(next(iter(models.values())).target.references)


def score(model: ForecastModel, panel: Panel, table: pd.DataFrame) -> dict[str, Scorecard]:
    """Each contender's scorecard, by this model's rules. The table may have more rows."""
    lead, rules = panel.with_lead_in(model.horizon), model.rules
    places, is_scored = lead.locate(table), lead.is_in(panel)
    names = [name for name in table if name not in ("time", "symbol") and _REQUEST not in name]
    columns = {name: table[name].to_numpy()[places[is_scored]] for name in names}
    sizes = portfolio.sizes(panel, rules)

    def card(name: str) -> Scorecard:
        position = np.full(len(panel), np.nan)
        if name + _REQUEST in table:
            requests = np.where(places >= 0, table[name + _REQUEST].to_numpy()[places], 0.0)
            asked = lead.layout.rolling_mean(requests, model.horizon)[is_scored]
            position = portfolio.positions(asked, sizes, panel.layout, rules)
        claim = Claim(of_contender(name, columns), position, columns)
        return model.target.score(panel, claim, rules)

    return {name: card(name) for name in contenders_in(names)}


def score_models(models: Mapping[str, ForecastModel], panel: Panel) -> dict[str, Scorecard]:
    """The scorecards of models that share the first one's target and rules."""
    first = next(iter(models.values()))
    lead = panel.with_lead_in(first.horizon)
    cards = score(first, panel, lead.table(**columns_of(models, lead)))
    return {name: cards[name] for name in models}


def p_value_against(ours: Scorecard, theirs: Scorecard, horizon: int) -> float | None:
    """Under a half if our losses are the lower. None if too few of them differ."""
    rows, rivals = (card.rows.dropna(subset="actual") for card in (ours, theirs))
    return summary.p_value_against(losses.of_rows(rows), losses.of_rows(rivals), rows, horizon)
