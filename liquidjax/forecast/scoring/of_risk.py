"""Scores anyone's volatility or quantiles, against baselines fitted on the bars before them."""

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.forecast.scoring.judged import Judged
from liquidjax.market import targets
from liquidjax.market.features import WARM_UP
from liquidjax.market.forecast_columns import (
    FORECAST,
    VOLATILITY,
    Forecasts,
    columns_in,
    contenders_in,
    of_contender,
    values_in,
)
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import Scorecard
from liquidjax.market.targets import Claim, Target, Volatility
from liquidjax.market.times import iso
from liquidjax.market.universe.panel import Panel

_FEWEST_TO_FIT = 250
_MOST_FACTOR = 4.0  # Forecasts that are usually further than this from HAR's are in other units.
_UNITS = {
    FORECAST: "the natural log of a bar's volatility in basis points. Name one in basis points"
    " volatility_bps",
    VOLATILITY: "the root mean square log return of one bar, in basis points, and is not annual",
    "quantiles": "of the log return over target.horizon bars, in basis points",
}


def judge(table: pd.DataFrame, panel: Panel, unfitted: Target) -> Judged:
    """`table` has a row for each of the panel's."""
    known, is_late = _split(panel, unfitted.horizon)
    is_made = table[columns_in(table)].notna().all(axis=1).to_numpy()
    if not (is_kept := is_made & is_late).any() or not known.parts:
        raise DataError(
            f"The baselines need {WARM_UP + _FEWEST_TO_FIT} bars before the forecasts, to be"
            f" fitted on. Give earlier bars. There are {panel.universe}."
        )
    if early := np.count_nonzero(is_made & ~is_late):
        warn(f"{early:,} forecasts are left out, since the baselines need the bars before them.")

    target = targets.fitted(unfitted, known)
    rivals = panel.each_named(target.references) | panel.each_named(
        targets.fit_garch(target, known)
    )
    rivals = {name: np.where(is_kept, own, np.nan) for name, own in rivals.items()}
    ours = {name: np.where(is_kept, table[name], np.nan) for name in columns_in(table)}
    _check(ours, of_contender("har", rivals))
    notes = [f"The baselines are fitted on the bars up to {iso(known.time.max())}."]
    if isinstance(target, Volatility) and FORECAST not in ours:
        ours = {FORECAST: np.log(ours[VOLATILITY] / (target.har_factor or 1))} | ours
        notes.append("R² is of logs, for which volatility_bps is first divided by HAR's factor.")

    def card(forecasts: Forecasts) -> Scorecard:
        return target.score(panel, Claim(forecasts, np.full(len(panel), np.nan), rivals), Rules())

    found = card(ours)
    if found.rows.empty:
        raise DataError(f"No forecast has a known outcome. There are {panel.universe}.")
    baselines = {name: card(of_contender(name, rivals)) for name in contenders_in(rivals)}
    return Judged(found, baselines, np.ones(len(found.rows), bool), notes)


def _split(panel: Panel, horizon: int) -> tuple[Panel, np.ndarray]:
    """The rows that the baselines learn from, and which of the panel's are late enough to judge."""
    universe = panel.universe
    places = universe.time.searchsorted(panel.time)
    first = max(int(places.min()), WARM_UP + _FEWEST_TO_FIT)
    is_warm = panel.gather(lambda bars: np.arange(len(bars)) >= WARM_UP)
    return Panel.purged(universe, slice(0, first - horizon), horizon), is_warm & (places >= first)


def _check(ours: Forecasts, har: Forecasts) -> None:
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
    is_tail = np.abs([float(name[1:]) - 0.5 for name in ours]) >= 0.25
    sizes = [np.nanmedian(np.abs(own[:, is_tail])) for own in (quantiles, usual) if any(is_tail)]
    if sizes and sizes[1] > 0:
        _check_size("quantiles", sizes[0] / sizes[1])


def _check_size(name: str, factor: float) -> None:
    if not 1 / _MOST_FACTOR < factor < _MOST_FACTOR:
        raise DataError(
            f"By the table's {name}, these bars are {factor:.2g} times as volatile as HAR has them,"
            f" so it seems to be in other units. It must be {_UNITS[name]}."
        )
