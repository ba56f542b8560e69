"""Gives anyone's forecasts the holdout's scorecard and verdict. It does without JAX."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from liquidjax import config
from liquidjax.errors import ConfigError, DataError, warn
from liquidjax.market import Bars
from liquidjax.market.returns import Series
from liquidjax.market.scoring import backtest
from liquidjax.market.scoring.backtest import SignalThresholds
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard, score_returns
from liquidjax.market.scoring.summary import passive_baselines, summarise
from liquidjax.market.scoring.verdict import is_significant
from liquidjax.market.times import describe_interval, iso, to_time
from liquidjax.report import results

_THRESHOLDS = ("hyperparameters.signal_low_bps", "hyperparameters.signal_high_bps")
_RULES = tuple(key for key in config.ROWS if key.startswith("backtest."))
KEYS = ("target.horizon", *_RULES, *_THRESHOLDS)
READS = "target.horizon, the backtest keys and the two thresholds"

_TIME = (
    "A time is the start of the bar at whose close the forecast was made, and the order fills at"
    " the next open."
)
_OWN_POSITIONS = "The positions are the table's own."
_UNKNOWN_TRIALS = "the number of trials behind these forecasts is unknown"
_UNCHECKED = (
    "The verdict holds only if this is the one variant that was tried, and nothing after each bar's"
    " close went into its forecast. Neither can be checked: of twenty worthless variants, about one"
    " shows skill."
)


def score(
    forecasts: pd.DataFrame, bars: Bars, stated: Mapping[str, Any], start: Any = None
) -> dict[str, Any]:
    """A summary of `read_forecasts`'s table. `stated` has those of `KEYS` that the user set.

    With `start`, earlier forecasts are left out, and the bars before it only set the volatility.
    """
    given = config.flatten(stated)
    values = {key: config.ROWS[key].parse(key, given[key]) for key in KEYS}
    rules = Rules(**{key.removeprefix("backtest."): values[key] for key in _RULES}).for_bars(bars)
    horizon = values["target.horizon"]
    if start is not None and (forecasts := forecasts[forecasts["time"] >= to_time(start)]).empty:
        raise DataError(f"No forecast is left from {iso(to_time(start))} on.")
    rows, table = _align(forecasts, bars, horizon)
    forecast = table["forecast"].to_numpy()
    asked, how = _asked(table, horizon, [values[key] for key in _THRESHOLDS if key in stated])
    if rules.volatility_target is not None and how == _OWN_POSITIONS:
        how += " The volatility target scales them, so leave it unset if they are already sized."
    position = rules.allowed(asked, rules.sizes(bars)[rows])
    card = score_returns(bars, rows, forecast, position, horizon, rules)

    # Where no forecast was made, a position from earlier ones may still earn, but nothing errs.
    card.rows.loc[np.isnan(forecast), ["forecast", "actual"]] = 0.0
    summary = summarise(card, passive_baselines(bars, rows, horizon, rules), horizon)
    summary["reasons"] |= dict.fromkeys(("deflated_sharpe", "pbo"), _UNKNOWN_TRIALS)
    summary |= {
        "target": {"kind": "return", "horizon": horizon},
        "rules": rules.beyond_cost(),
        "deflated_sharpe": None,
        "pbo": None,
    }
    notes = [_TIME, how, *_of_units(card), *results.notes(results.complete(summary)), _UNCHECKED]
    return summary | {"notes": notes}


def _align(forecasts: pd.DataFrame, bars: Bars, horizon: int) -> tuple[slice, pd.DataFrame]:
    """The bars from the first forecast to the last whose outcome is known, and a row for each."""
    times, decidable = forecasts["time"].to_numpy(), bars.time[: max(0, len(bars) - horizon - 1)]
    within = (
        times[(times >= bars.time[0]) & (times <= decidable[-1])] if len(decidable) else times[:0]
    )
    if not len(within):
        raise DataError(
            f"No forecast has a known outcome. They run from {iso(times[0])} to {iso(times[-1])},"
            f" and there are {bars}."
        )
    places = decidable.searchsorted(within)
    strays = within[decidable[places] != within]
    if len(strays):
        fault = (
            f"{len(strays):,} of {len(within):,} forecasts are at no"
            f" {describe_interval(bars.interval)} bar's start, first {iso(strays[0])}"
        )
        if 2 * len(strays) >= len(within):
            raise DataError(f"{fault}. {_TIME} Check --timezone and --interval.")
        warn(f"{fault}, and are left out. {_TIME} Check --timezone.")
    if outside := np.count_nonzero((times < bars.time[0]) | (times > bars.time[-1])):
        warn(f"{outside:,} forecasts are before or after the bars, and are left out.")
    rows = slice(int(places[0]), int(places[-1]) + 1)
    table = forecasts.set_index("time").reindex(bars.time[rows])
    if missing := table["forecast"].isna().sum():
        warn(f"{missing:,} of the {len(table):,} bars have no forecast, and ask for no position.")
    return rows, table


def _asked(table: pd.DataFrame, horizon: int, thresholds: list[float]) -> tuple[Series, str]:
    """The positions before the rules, and where they came from. Nothing is tuned on these bars."""
    if "position" in table and not thresholds:
        return np.nan_to_num(table["position"], posinf=0, neginf=0), _OWN_POSITIONS
    low, high = (thresholds[0], thresholds[-1]) if thresholds else (0.0, 0.0)
    if low > high:
        raise ConfigError(f"{_THRESHOLDS[0]} ({low}) is above {_THRESHOLDS[1]} ({high}).")
    how = (
        f"A forecast asks for half a position from {low:g} bps, and a whole one from {high:g}."
        if thresholds
        else f"Each forecast's sign is traded. To trade only large ones, set {_THRESHOLDS[1]}."
    )
    forecast = table["forecast"].fillna(0).to_numpy()
    return backtest.positions(forecast, SignalThresholds(low, high), horizon), how


def _of_units(card: Scorecard) -> list[str]:
    """R² depends on the forecasts' scale, so a good forecast in other units can seem a bad one."""
    if not is_significant(card.figures["p_value"]):
        return []
    forecast, actual = card.rows["forecast"], card.rows["actual"]
    if 0.5 < (factor := forecast @ actual / (forecast @ forecast)) < 20:
        return []
    return [
        "A forecast is read as a log return in basis points, which R² depends on. These would have"
        f" fitted best multiplied by {factor:.2g}."
    ]
