"""Gives anyone's forecasts the holdout's scorecard and verdict. It does without JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from liquidjax import config
from liquidjax.errors import ConfigError, DataError, keeping_warnings
from liquidjax.market import Bars, Universe
from liquidjax.market.returns import Series
from liquidjax.market.scoring import alignment, portfolio
from liquidjax.market.scoring.backtest import Fills
from liquidjax.market.scoring.portfolio import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard, score_returns
from liquidjax.market.scoring.summary import judged_rows, passive_baselines, summarise
from liquidjax.market.scoring.verdict import is_significant
from liquidjax.market.times import iso, to_time
from liquidjax.market.universe.layout import Layout
from liquidjax.market.universe.panel import Panel
from liquidjax.report import results

_THRESHOLDS = ("hyperparameters.signal_low_bps", "hyperparameters.signal_high_bps")
_RULES = tuple(key for key in config.KEYS if key.startswith("backtest."))
READ_KEYS = ("target.horizon", *_RULES, *_THRESHOLDS)
READS = "target.horizon, the backtest keys and the two thresholds"

_OWN_POSITIONS = "The positions are the table's own."
_UNKNOWN_TRIALS = "the number of trials behind these forecasts is unknown"
_UNCHECKED = (
    "The verdict holds only if this is the one variant that was tried, and nothing after each bar's"
    " close went into its forecast. Neither can be checked: of twenty worthless variants, about one"
    " shows skill."
)


def score(
    forecasts: pd.DataFrame, bars: Bars | Universe, stated: Mapping[str, Any], start: Any = None
) -> dict[str, Any]:
    """A summary of `read_forecasts`'s table. `stated` has those of `READ_KEYS` that the user set.

    With `start`, earlier forecasts are left out, and the bars before it only set the volatility.
    """
    given = config.flatten(stated)
    values = {key: config.KEYS[key].parse(key, given[key]) for key in READ_KEYS}
    rules = Rules(**{key.removeprefix("backtest."): values[key] for key in _RULES})
    horizon = values["target.horizon"]
    if start is not None and (forecasts := forecasts[forecasts["time"] >= to_time(start)]).empty:
        raise DataError(f"No forecast is left from {iso(to_time(start))} on.")
    with keeping_warnings() as warned:
        rules = rules.for_bars(universe := Universe.of(bars))
        panel, table = alignment.align(forecasts, universe, horizon)
    forecast, fills = table["forecast"].to_numpy(), Fills.of(panel, rules)
    thresholds = [values[key] for key in _THRESHOLDS if key in stated]
    if "position" in table and not thresholds and not rules.trades_ranks:
        position, how = _own_positions(table, panel, rules)
    else:
        asked, how = _asked(forecast, panel.layout, horizon, thresholds, rules)
        position = portfolio.positions(asked, fills.sizes, panel.layout, rules)
    card = score_returns(panel, forecast, position, horizon, rules)
    if "leak" in table and (table["leak"] > 0).any():
        card = card.without_verdict("the table says that an input seems to know the future")

    baselines, is_judged = passive_baselines(panel, horizon, rules), judged_rows(panel, card, fills)
    summary = summarise(card, baselines, horizon, is_judged, np.zeros(len(panel)))
    summary["reasons"] |= dict.fromkeys(("deflated_sharpe", "pbo"), _UNKNOWN_TRIALS)
    summary |= {
        "target": {"kind": "return", "horizon": horizon},
        "rules": rules.beyond_cost(),
        "deflated_sharpe": None,
        "pbo": None,
        "warnings": [*universe.warnings, *warned],
    }
    notes = [alignment.TIME, how, *_of_units(card), _UNCHECKED]
    notes += results.notes(summary)
    return summary | {"notes": notes}


def _own_positions(table: pd.DataFrame, panel: Panel, rules: Rules) -> tuple[Series, str]:
    """The table's positions under the rules, and a sentence that says so."""
    is_given = np.isfinite(table["position"])
    if (is_blank := table["forecast"].notna() & ~is_given).any():
        raise DataError(
            f"{is_blank.sum():,} forecasts have no position, first at {iso(is_blank.idxmax())},"
            " which could mean flat or unchanged. Fill them in, or trade the forecasts with"
            f" --config.{_THRESHOLDS[1]}=0."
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
        raise ConfigError(f"{_THRESHOLDS[0]} ({low}) is above {_THRESHOLDS[1]} ({high}).")
    how = (
        f"A forecast asks for half a position from {low:g} bps, and a whole one from {high:g}."
        if thresholds
        else f"Each forecast's sign is traded. To trade only large ones, set {_THRESHOLDS[1]}."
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
