"""The checks that a history of bars suits a model, and is long enough for it."""

import dataclasses
import math

from liquidjax.errors import DataError, warn
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.market import Bars, Universe
from liquidjax.market.features import WARM_UP
from liquidjax.market.times import describe_interval, iso
from liquidjax.market.universe.members import listing

_TIME_CONSTANTS_TO_FORGET = 5  # They leave under 1% of the first state.
_FEWEST_OF_THE_MARKET = 0.25


def as_read_by(model: ForecastModel, data: Bars | Universe) -> Universe:
    universe = Universe.of(data)
    if universe.skips_absences == model.skips_absences:
        return universe
    whole = universe.whole and as_read_by(model, universe.whole)
    return dataclasses.replace(universe, skips_absences=model.skips_absences, whole=whole)


def checked(model: ForecastModel, data: Bars | Universe, fewest: int) -> Universe:
    """The instruments that the model is to forecast. The longest needs the `fewest` bars."""
    bars = as_read_by(model, data)
    if bars.interval != model.interval:
        raise DataError(
            f"The model was trained on {describe_interval(model.interval)} bars,"
            f" and these are {describe_interval(bars.interval)} bars. Shorter bars can be"
            " made longer with --interval."
        )
    model.inputs.check(bars)
    if model.is_pooled and model.symbol and len(bars) > 1:  # It has that one's adapter.
        bars = bars.only(model.symbol)
    if (count := len(bars.longest)) < fewest:
        raise DataError(
            f"Too few bars: {count} were given, and at least {fewest} are needed"
            f" ({WARM_UP} only warm the features up)."
        )
    return bars


def warn_of_members(model: ForecastModel, universe: Universe) -> None:
    """Warns of instruments that are not those that the model is for."""
    if model.symbol and (
        others := [name for name in universe.symbols if name not in ("", model.symbol)]
    ):
        warn(f"The model was trained on {model.symbol}, and these bars are of {listing(others)}.")
    count = len(universe.market)
    if model.inputs.market_wide and count < _FEWEST_OF_THE_MARKET * model.instruments:
        warn(
            f"The model learnt its market-wide inputs from {model.instruments:,} instruments. Those"
            f" of {count:,} are noisier, so its forecasts may be worse. Give the whole universe."
        )
    if model.rules.trades_ranks and len(universe) == 1:
        warn("The model trades ranks, so one instrument by itself is given no position.")


def warn_of_history(model: ForecastModel, universe: Universe) -> None:
    """Warns of whatever keeps the latest forecasts from being the model's true ones."""
    needed, last = settled_bars(model), universe.time[-1]
    latest = [bars for bars in universe if bars.time[-1] == last]
    if short := [bars for bars in latest if len(bars) < needed]:
        whose = "" if universe.is_lone else f" ({listing([b.symbol or '' for b in short])})"
        warn(
            f"A history of {max(map(len, short))} bars{whose} is too short for this model's memory,"
            f" so its forecasts can be far from those of a longer one. Give at least {needed} bars."
        )
    if any(bars.may_end_unfinished for bars in latest):
        warn(
            f"The last bar, at {iso(last)}, may be unfinished: the rows that it was built"
            " from stop before it ends. Its forecast can still change. Leave it out with --end"
            " (from Python, `bars[:-1]`)."
        )


def settled_bars(model: ForecastModel) -> int:
    """How many bars it takes until a position hardly depends on where the history began."""
    memory = 0
    if model.has_memory:
        slowest = max(network.time_constant for network in model.networks)
        decay = math.ceil(_TIME_CONSTANTS_TO_FORGET * slowest)
        memory = model.sequence_length + decay
    return WARM_UP + memory + model.horizon - 1
