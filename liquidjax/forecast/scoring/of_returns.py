"""Trades anyone's forecasts of returns, and scores them."""

import numpy as np
import pandas as pd

from liquidjax.errors import ConfigError, DataError
from liquidjax.forecast.scoring.judged import Judged
from liquidjax.market.returns import Series
from liquidjax.market.scoring import portfolio
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard, score_returns
from liquidjax.market.scoring.summary import judged_rows, passive_baselines
from liquidjax.market.scoring.verdict import is_significant
from liquidjax.market.times import iso
from liquidjax.market.universe.layout import Layout
from liquidjax.market.universe.panel import Panel

THRESHOLDS = ("hyperparameters.signal_low_bps", "hyperparameters.signal_high_bps")
_OWN_POSITIONS = "The positions are the table's own."


def judge(
    table: pd.DataFrame, panel: Panel, horizon: int, rules: Rules, thresholds: list[float]
) -> Judged:
    """`table` has a row for each of the panel's, and `thresholds` are those that the user set."""
    forecast, fills = table["forecast"].to_numpy(), Fills.of(panel, rules)
    if "position" in table and not thresholds and not rules.trades_ranks:
        position, how = _own_positions(table, panel, rules)
    else:
        asked, how = _asked(forecast, panel.layout, horizon, thresholds, rules)
        position = portfolio.positions(asked, fills.sizes, panel.layout, rules)
    card = score_returns(panel, forecast, position, horizon, rules)
    baselines = passive_baselines(panel, horizon, rules)
    return Judged(card, baselines, judged_rows(panel, card, fills), [how, *_of_units(card)])


def _own_positions(table: pd.DataFrame, panel: Panel, rules: Rules) -> tuple[Series, str]:
    """The table's positions under the rules, and a sentence that says so."""
    is_given = np.isfinite(table["position"])
    if (is_blank := table["forecast"].notna() & ~is_given).any():
        raise DataError(
            f"{is_blank.sum():,} forecasts have no position, first at {iso(is_blank.idxmax())},"
            " which could mean flat or unchanged. Fill them in, or trade the forecasts with"
            f" --config.{THRESHOLDS[1]}=0."
        )
    how = _OWN_POSITIONS
    if rules.volatility_target is not None:
        how += " The volatility target scales them, so leave it unset if they are already sized."
    return rules.allowed(np.where(is_given, table["position"], 0), panel.each(rules.sizes)), how


def _asked(
    forecast: Series, layout: Layout, horizon: int, thresholds: list[float], rules: Rules
) -> tuple[Series, str]:
    """What the forecasts ask for before the rules, and how. Nothing is tuned on these bars."""
    low, high = (thresholds[0], thresholds[-1]) if thresholds else (0.0, 0.0)
    if low > high:
        raise ConfigError(f"{THRESHOLDS[0]} ({low}) is above {THRESHOLDS[1]} ({high}).")
    how = (
        f"A forecast asks for half a position from {low:g} bps, and a whole one from {high:g}."
        if thresholds
        else f"Each forecast's sign is traded. To trade only large ones, set {THRESHOLDS[1]}."
    )
    requests = portfolio.requests(np.nan_to_num(forecast), SignalThresholds(low, high), rules)
    asked = layout.rolling_mean(requests, horizon)
    if rules.trades_ranks:  # A row with no forecast has no rank.
        return np.where(np.isnan(forecast), np.nan, asked), "The forecasts' ranks are traded."
    return asked, how


def _of_units(card: Scorecard) -> list[str]:
    """R² depends on the forecasts' scale, so a good forecast in other units can seem a bad one."""
    if not is_significant(card.figures["p_value"]):
        return []
    made = card.rows.dropna(subset=["forecast", "actual"])
    forecast, actual = made["forecast"], made["actual"]
    if 0.5 < (factor := forecast @ actual / (forecast @ forecast)) < 20:
        return []
    return [
        "A forecast is read as a log return in basis points, which R² depends on. These would have"
        f" fitted best multiplied by {factor:.2g}."
    ]
