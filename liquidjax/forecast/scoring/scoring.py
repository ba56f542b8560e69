"""Gives anyone's forecasts the holdout's scorecard and verdict."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from liquidjax import config as config_module
from liquidjax.config import Config, TargetSettings
from liquidjax.errors import ConfigError, DataError, keeping_warnings
from liquidjax.forecast.scoring import of_returns, of_risk
from liquidjax.forecast.scoring.of_returns import THRESHOLDS
from liquidjax.market import Bars, Universe
from liquidjax.market.baselines import garch
from liquidjax.market.forecast_columns import (
    FORECAST,
    VOLATILITY,
    columns_in,
    levels_in,
    quantile_name,
)
from liquidjax.market.io.options import Options
from liquidjax.market.io.tables.dates import Calendar
from liquidjax.market.io.tables.forecasts import read_forecasts
from liquidjax.market.scoring import alignment
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.summary import summarise
from liquidjax.market.targets import Target
from liquidjax.market.times import iso, to_time
from liquidjax.report import results, tables
from liquidjax.store.paths import local_path

_RULES = tuple(key for key in config_module.KEYS if key.startswith("backtest."))
_TARGET = ("target.kind", "target.horizon", "target.quantiles", "target.column")
READ_KEYS = (*_TARGET, *_RULES, *THRESHOLDS)
READS = "the target's kind, horizon and quantiles, the backtest keys and the two thresholds"

_LAYOUT = ("timezone", "date_order", "decimal", "encoding")
_FIRST_FLOOR_BPS = 1e-3  # Until the bars before the forecasts have given the target its own.
_UNKNOWN_TRIALS = "the number of trials behind these forecasts is unknown"
_UNCHECKED = (
    "The verdict holds only if this is the one variant that was tried, and nothing after each bar's"
    " close went into its forecast. Neither can be checked: of twenty worthless variants, about one"
    " shows skill."
)


class Score:
    """What `score` found. Printed, it shows the scorecard and the verdict.

    Attributes:
        summary: The figures, the baselines and the verdict, as a run's summary has them.
        rows: The bars that were scored, as in `holdout.csv`.
    """

    def __init__(self, summary: dict[str, Any], rows: pd.DataFrame) -> None:
        self.summary: dict[str, Any] = summary
        self.rows: pd.DataFrame = rows

    def __repr__(self) -> str:
        return tables.score_text(self.summary)


def score(
    forecasts: pd.DataFrame | pd.Series | dict[str, Any] | str | os.PathLike,
    bars: Bars | Universe,
    config: Config = None,
    *,
    start: Any = None,
) -> Score:
    """Judges anyone's forecasts of returns, volatility or quantiles, as a holdout is judged.

    Args:
        forecasts: A table or its file, with `time` and either `forecast`, `volatility_bps` or
            quantiles such as `q0.01`. The times may be its index. A file is read as the bars' was.
        bars: Those that were forecast. The baselines of risk are fitted on the earlier ones.
        config: Only the `target` and `backtest` keys and the two thresholds are read. By default
            the table's columns say what kind of forecast it is.
        start: Earlier forecasts are left out.

    Returns:
        `.summary` and `.rows`. Printed, it shows the scorecard and the verdict.

    Examples:
        >>> bars = market.simulate(8000).bars
        >>> reversal = {"time": bars.time[1:], "forecast": -np.diff(np.log(bars.close))}
        >>> scorecard = str(liquidjax.score(reversal, bars))
    """
    universe, given = Universe.of(bars), config_module.flatten(config)
    values = {key: config_module.KEYS[key].parse(key, given[key]) for key in READ_KEYS}
    stated = config_module.stated(config)
    rules = Rules(**{key.removeprefix("backtest."): values[key] for key in _RULES})
    with keeping_warnings() as warned:
        table = _read(forecasts, universe, start)
        target, table = _target_of(table, values, stated)
        if not target.is_traded and (set_rules := rules.beyond_cost()):
            raise ConfigError(f"backtest.{min(set_rules)} needs a forecast of returns.")
        rules = rules.for_bars(universe)
        panel, table = alignment.align(table, universe, target.horizon, target.actual)
        if target.is_traded:
            thresholds = [values[key] for key in THRESHOLDS if key in stated]
            judged = of_returns.judge(table, panel, target.horizon, rules, thresholds)
        else:
            judged = of_risk.judge(table, panel, target, "target.horizon" in stated)
    card = judged.card
    if "leak" in table and (table["leak"] > 0).any():
        card = card.without_verdict("the table says that an input seems to know the future")

    summary = summarise(card, judged.baselines, target.horizon, judged.is_judged)
    summary["reasons"] |= dict.fromkeys(("deflated_sharpe", "pbo"), _UNKNOWN_TRIALS)
    if target.is_risk and (why := garch.why_unavailable()):
        summary["reasons"]["garch"] = why
    summary |= {
        "target": target.describe(),
        "rules": rules.beyond_cost(),
        "deflated_sharpe": None,
        "pbo": None,
        "warnings": [*universe.warnings, *warned],
    }
    ahead = "bar" if target.horizon == 1 else f"{target.horizon} bars"
    subject = f"They are judged as the {target.kind} of the next {ahead}, by target.horizon."
    notes = [subject, alignment.TIME, *judged.notes, _UNCHECKED, *results.notes(summary)]
    return Score(summary | {"notes": notes}, card.rows)


def _read(given: Any, universe: Universe, start: Any) -> pd.DataFrame:
    if isinstance(given, dict):
        given = pd.DataFrame(given)
    elif isinstance(given, pd.Series):
        given = given.to_frame(given.name if columns_in([str(given.name)]) else FORECAST)
    if not isinstance(given, pd.DataFrame | str | os.PathLike):
        raise DataError(f"Give the forecasts as a table with times; got {type(given).__name__}.")
    zone, order, decimal, encoding = map(universe.options.get, _LAYOUT)
    options = Options(Calendar(order), zone, decimal, encoding=encoding)
    table = read_forecasts(given if isinstance(given, pd.DataFrame) else local_path(given), options)
    if isinstance(given, pd.DataFrame) and zone:
        in_utc = read_forecasts(given, dataclasses.replace(options, timezone=None))
        if not in_utc["time"].equals(table["time"]):
            raise DataError(
                f"The forecasts' times have no zone. They could be in {zone}, as the bars' file"
                " was, or in UTC, as `bars.time` is. Give them theirs with pandas' tz_localize."
            )
    if start is not None and (table := table[table["time"] >= to_time(start)]).empty:
        raise DataError(f"No forecast is left from {iso(to_time(start))} on.")
    return table


def _target_of(
    table: pd.DataFrame, values: dict[str, Any], stated: Collection[str]
) -> tuple[Target, pd.DataFrame]:
    """What the table forecasts, and the table without any forecasts of other things."""
    if values["target.column"] is not None:
        raise ConfigError("`score` judges returns, volatility and quantiles, not target.column.")
    is_logarithm = FORECAST in table and _is_log_of_volatility(table)
    own = {
        "return": [] if is_logarithm else [*table.filter([FORECAST])],
        "volatility": [*table.filter([FORECAST, VOLATILITY])],
        "quantiles": [*levels_in(table)],
    }
    if VOLATILITY in table and not is_logarithm:
        own["volatility"] = [VOLATILITY]
    if "target.quantiles" in stated:
        own["quantiles"] = [quantile_name(level) for level in sorted(values["target.quantiles"])]
    kind = "quantiles" if "target.quantiles" in stated else next(filter(own.get, own))
    kind = values["target.kind"] if "target.kind" in stated else kind
    if not own.get(kind) or not {*own[kind]} <= {*table}:
        raise DataError(
            f"The table's forecasts are {', '.join(columns_in(table))}, which are not those of"
            f" target.kind={kind}{' at target.quantiles' * ('target.quantiles' in stated)}."
        )
    wanted = TargetSettings(kind, horizon=values["target.horizon"])
    if kind == "quantiles":
        wanted = dataclasses.replace(wanted, quantiles=tuple(levels_in(own[kind]).values()))
    table = table.drop(columns=[name for name in columns_in(table) if name not in own[kind]])
    return dataclasses.replace(wanted.unfitted(), floor_bps=_FIRST_FLOOR_BPS), table


def _is_log_of_volatility(table: pd.DataFrame) -> bool:
    """As in a volatility model's table, and unlike a forecast of the return beside its risk."""
    if VOLATILITY not in table:
        return False
    logs = np.log(table[VOLATILITY].where(table[VOLATILITY] > 0))
    return bool((logs - table[FORECAST]).abs().quantile(0.9) < 1)
