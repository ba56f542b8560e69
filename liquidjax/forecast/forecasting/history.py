"""The checks that a history of bars suits a model, and is long enough for it."""

import math

from liquidjax.errors import DataError, warn
from liquidjax.forecast.forecasting.model import ForecastModel
from liquidjax.market import Bars
from liquidjax.market.features import WARM_UP
from liquidjax.market.times import describe_interval, iso

_TIME_CONSTANTS_TO_FORGET = 5  # They leave under 1% of the first state.


def check_bars(model: ForecastModel, bars: Bars, fewest: int) -> None:
    if not isinstance(bars, Bars):
        raise DataError(f"Expected bars from market.read_bars; got {type(bars).__name__}.")
    if bars.interval != model.interval:
        raise DataError(
            f"The model was trained on {describe_interval(model.interval)} bars,"
            f" and these are {describe_interval(bars.interval)} bars. Shorter bars can be"
            " made longer with --interval."
        )
    model.inputs.check(bars)
    if len(bars) < fewest:
        raise DataError(
            f"Too few bars: {len(bars)} were given, and at least {fewest} are needed"
            f" ({WARM_UP} only warm the features up)."
        )


def warn_of_symbol(model: ForecastModel, bars: Bars) -> None:
    if bars.symbol and model.symbol and bars.symbol != model.symbol:
        warn(f"The model was trained on {model.symbol}, and these bars are of {bars.symbol}.")


def warn_of_history(model: ForecastModel, bars: Bars) -> None:
    """Warns of whatever keeps the latest forecast from being the model's true one."""
    if len(bars) < (needed := settled_bars(model)):
        warn(
            f"A history of {len(bars)} bars is too short for this model's memory, so its forecasts"
            f" can be far from those of a longer one. Give at least {needed} bars."
        )
    if bars.may_end_unfinished:
        warn(
            f"The last bar, at {iso(bars.time[-1])}, may be unfinished: the rows that it was built"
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
