"""The one way to score a model against its rivals: in a holdout, a backtest, an adapter or a walk.

Every contender's forecasts are a column of one table, by its name. One that trades also has the
positions that it asks for, as NAME_request. The target's references are columns too.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.market import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series, mean
from liquidjax.market.scoring import backtest, statistics, verdict
from liquidjax.market.scoring.backtest import SignalThresholds
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.targets import Claim

_REQUEST = "_request"


def lead_in(rows: slice, horizon: int) -> slice:
    """`rows`, after the bars just before them whose requests the first positions take in."""
    return slice(max(WARM_UP, rows.start - horizon + 1), rows.stop)


def entry(name: str, forecast: Series, thresholds: SignalThresholds | None) -> dict[str, Series]:
    """One contender's columns."""
    if thresholds is None:
        return {name: forecast}
    return {name: forecast, name + _REQUEST: backtest.requests(forecast, thresholds)}


def table_of(models: Mapping[str, ForecastModel], bars: Bars, rows: slice) -> pd.DataFrame:
    """Some models' columns at `rows`, from all the bars before, and the first one's references."""
    found = {model: model.forecast(bars[: rows.stop])[0] for model in set(models.values())}
    columns: dict[str, Series] = {}
    for name, model in models.items():
        columns |= entry(name, found[model][rows.start - WARM_UP :], model.thresholds)
    columns |= next(iter(models.values())).target.references(bars, rows)
    return pd.DataFrame({"time": pd.DatetimeIndex(bars.time[rows], tz="UTC"), **columns})


def score(
    model: ForecastModel, bars: Bars, rows: slice, table: pd.DataFrame
) -> dict[str, Scorecard]:
    """Each contender's scorecard on `rows`, with which the table ends, by this model's rules."""
    count, rules = rows.stop - rows.start, model.rules
    names = [name for name in table if name != "time" and not name.endswith(_REQUEST)]
    forecasts = {name: table[name].to_numpy()[-count:] for name in names}
    sizes = rules.sizes(bars, rows)

    def card(name: str) -> Scorecard:
        position = np.full(count, np.nan)
        if name + _REQUEST in table:
            asked = mean(table[name + _REQUEST].to_numpy(), model.horizon)[-count:]
            position = rules.allowed(asked, sizes)
        return model.target.score(bars, rows, Claim(forecasts[name], position, forecasts), rules)

    return {name: card(name) for name in names}


def score_models(
    models: Mapping[str, ForecastModel], bars: Bars, rows: slice
) -> dict[str, Scorecard]:
    """The scorecards of models that share the first one's target and rules."""
    first = next(iter(models.values()))
    cards = score(first, bars, rows, table_of(models, bars, lead_in(rows, first.horizon)))
    return {name: cards[name] for name in models}


def p_value_against(ours: Scorecard, theirs: Scorecard, horizon: int) -> float | None:
    """Under a half if our squared errors are the lower. None if too few of them differ."""
    errors, rivals = (
        (card.rows["actual"] - card.rows["forecast"]).to_numpy() ** 2 for card in (ours, theirs)
    )
    test = statistics.diebold_mariano(errors, rivals, horizon)
    return test.p_value if test and len(errors) >= verdict.fewest_bars(horizon) else None
