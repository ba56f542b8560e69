"""Scores anyone's volatility or quantiles, against baselines fitted on the bars before them."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.forecast.scoring.judged import Judged
from liquidjax.market import Universe, targets
from liquidjax.market.features import WARM_UP
from liquidjax.market.forecast_columns import (
    FORECAST,
    VOLATILITY,
    Forecasts,
    columns_in,
    contenders_in,
    levels_in,
    of_contender,
    values_in,
)
from liquidjax.market.scoring.backtest import Flags
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.targets import Claim, Target
from liquidjax.market.universe.panel import Panel

_FEWEST_TO_FIT, _GROWTH = WARM_UP + 500, 1.5
_NEAR_THE_MEDIAN, _LONGER_HORIZON = 0.15, 1.3
_MOST_FACTOR = 4.0  # Forecasts that are usually further than this from HAR's are in other units.
_UNITS = {
    FORECAST: "the natural log of a bar's volatility in basis points. Name one in basis points"
    " volatility_bps",
    VOLATILITY: "the root mean square log return of one bar, in basis points, and is not annual",
    "quantiles": "of the log return over target.horizon bars, in basis points",
}


def judge(table: pd.DataFrame, panel: Panel, unfitted: Target, knows_horizon: bool) -> Judged:
    """`table` has a row for each of the panel's."""
    is_kept = _late_enough(panel, table[columns_in(table)].notna().all(axis=1).to_numpy())
    floor = targets.volatility_floor(panel.with_history(), unfitted.horizon)
    target = dataclasses.replace(unfitted, floor_bps=floor)
    places = panel.universe.time.searchsorted(panel.time[is_kept])
    span = slice(int(places.min()), int(places.max()) + 1)
    stages = pd.concat(_stages(target, panel.universe, span), ignore_index=True)
    rows, names = panel.locate(stages), stages.columns.drop(["time", "symbol"], errors="ignore")
    rivals = {name: np.where(is_kept, stages[name].to_numpy()[rows], np.nan) for name in names}
    ours = {name: np.where(is_kept, table[name], np.nan) for name in columns_in(table)}
    _check(ours, har := of_contender("har", rivals), knows_horizon)
    notes = ["The baselines are fitted on earlier bars only, and again as those grow by half."]
    if VOLATILITY in ours and FORECAST not in ours:
        ours = {FORECAST: har[FORECAST] + np.log(ours[VOLATILITY] / har[VOLATILITY])} | ours
        notes.append("R² is of logs, for which volatility_bps is first divided by HAR's factor.")

    def card(forecasts: Forecasts) -> Scorecard:
        return target.score(panel, Claim(forecasts, np.full(len(panel), np.nan), rivals), Rules())

    found = card(ours)
    if found.rows.empty:
        raise DataError(f"No forecast has a known outcome. There are {panel.universe}.")
    baselines = {name: card(of_contender(name, rivals)) for name in contenders_in(rivals)}
    return Judged(found, baselines, np.ones(len(found.rows), bool), notes)


def _late_enough(panel: Panel, is_made: Flags) -> Flags:
    """Those of the forecasts that leave the baselines enough bars before them."""
    is_warm = panel.gather(lambda bars: np.arange(len(bars)) >= WARM_UP)
    is_late = is_warm & (panel.universe.time.searchsorted(panel.time) >= _FEWEST_TO_FIT)
    if not (is_made & is_late).any():
        raise DataError(
            f"The baselines need {_FEWEST_TO_FIT} bars before the forecasts, to be fitted on. Give"
            f" earlier bars. There are {panel.universe}."
        )
    if early := np.count_nonzero(is_made & ~is_late):
        warn(f"{early:,} forecasts are left out, since the baselines need the bars before them.")
    return is_made & is_late


def _stages(target: Target, universe: Universe, span: slice) -> Iterator[pd.DataFrame]:
    """The baselines' forecasts. One fit on a short history would soon be too easy to beat."""
    start = span.start
    while start < span.stop:
        stop = min(span.stop, round(start * _GROWTH))
        known = Panel.purged(universe, slice(0, start - target.horizon), target.horizon)
        panel, start = Panel.warm(universe, slice(start, stop)), stop
        if not known.parts:
            raise DataError(f"No instrument has warmed up before the forecasts, among {universe}.")
        if panel.parts:
            columns = panel.each_named(target.fit(known).references)
            yield panel.table(**columns, **panel.each_named(targets.fit_garch(target, known)))


def _check(ours: Forecasts, har: Forecasts, knows_horizon: bool) -> None:
    if count := np.count_nonzero(ours.get(VOLATILITY, np.ones(1)) <= 0):
        raise DataError(f"{VOLATILITY} must be above zero, and {count:,} of its values are not.")
    if FORECAST in har:
        for name, own in ours.items():
            logs = own - har[name] if name == FORECAST else np.log(own / har[name])
            _check_size(name, float(np.exp(np.nanmedian(logs).clip(-99, 99))))
        return
    quantiles, usual = values_in(ours), values_in(har)
    if crossed := np.count_nonzero((np.diff(quantiles) < 0).any(axis=1)):
        warn(f"The quantiles cross at {crossed:,} bars, and are scored as they stand.")
    levels = np.array([*levels_in(ours).values()])
    outermost = np.abs(levels - 0.5).argmax()
    size, expected = (np.nanmedian(np.abs(own[:, outermost])) for own in (quantiles, usual))
    if abs(levels[outermost] - 0.5) > _NEAR_THE_MEDIAN and expected > 0:
        _check_size("quantiles", factor := size / expected)
        if factor > _LONGER_HORIZON and not knows_horizon:
            raise DataError(
                f"These quantiles are {factor:.2g} times as wide as one bar's. Say how many bars"
                " ahead they look with --config.target.horizon, even if that is 1."
            )


def _check_size(name: str, factor: float) -> None:
    if not 1 / _MOST_FACTOR < factor < _MOST_FACTOR:
        raise DataError(
            f"By the table's {name}, these bars are {factor:.2g} times as volatile as HAR has them,"
            f" so it seems to be in other units. It must be {_UNITS[name]}."
        )
