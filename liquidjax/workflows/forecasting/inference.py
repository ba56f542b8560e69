"""The one rule by which the holdout, `predict` and the live stream all forecast."""

import functools
import math

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from liquidjax import cfc
from liquidjax.cfc.parameters import Params
from liquidjax.errors import DataError, warn
from liquidjax.market import Bars, compute_features
from liquidjax.market.bars import elapsed
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series
from liquidjax.market.times import describe_interval, iso
from liquidjax.workflows.forecasting.model import ForecastModel

State = Float[Array | np.ndarray, " hidden"]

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
    if model.sequence_length > 1:
        taus = [n.spec.tau_max for n in model.networks if n.spec.mode == "tau"]
        decay = math.ceil(_TIME_CONSTANTS_TO_FORGET * max(taus, default=0))
        memory = model.sequence_length + decay
    return WARM_UP + memory + model.horizon - 1


def decide(model: ForecastModel, bars: Bars, rows: slice) -> tuple[Series, Series]:
    """The forecast and the position at each of `rows`, given all the bars before it."""
    forecasts, _ = forecast(model, bars[: rows.stop])
    first = rows.start - WARM_UP
    return forecasts[first:], model.positions(forecasts)[first:]


def forecast(
    model: ForecastModel, bars: Bars, states: list[State] | None = None, chunk: int = 4096
) -> tuple[Series, list[State]]:
    """A forecast for each bar after warm-up, and each network's state after the last.

    Bars go through in padded chunks of one size, so one compiled program serves any history, and
    a forecast does not change, even in its last bit, with the number of bars that follow.
    """
    networks, carries_state = model.networks, model.sequence_length > 1
    dtype = jax.dtypes.canonicalize_dtype(networks[0].params["input"]["kernel"].dtype)
    states = states or [np.zeros(network.spec.hidden_size, dtype) for network in networks]
    forecasts = [np.zeros(0)]
    for start in range(WARM_UP, len(bars), chunk):
        part = bars[start - WARM_UP : start + chunk]
        count = len(part) - WARM_UP
        x, dt = np.zeros((chunk, networks[0].spec.input_size), dtype), np.zeros(chunk, dtype)
        x[:count] = model.scaler.apply_in_place(compute_features(part)[WARM_UP:])
        dt[:count] = elapsed(part)[WARM_UP:]
        results = [
            _advance(n.spec, carries_state, n.params, state, x, dt, np.arange(chunk) < count)
            for n, state in zip(networks, states, strict=True)
        ]
        states = [state for _, state in results]
        scaled = np.array([outputs for outputs, _ in results], np.float64).mean(axis=0)[:count]
        forecasts.append(model.target.frame(part).restore(scaled, slice(WARM_UP, None)))
    return np.concatenate(forecasts), states


@functools.partial(jax.jit, static_argnums=(0, 1))
def _advance(
    spec: cfc.Spec,
    carries_state: bool,
    params: Params,
    state: State,
    x: Float[Array, "chunk features"],
    dt: Float[Array, " chunk"],
    mask: Bool[Array, " chunk"],
) -> tuple[Float[Array, " chunk"], State]:
    with jax.default_matmul_precision("highest"):  # Else a GPU's answer shifts with the chunk.
        if carries_state:
            hidden, state = cfc.unroll(spec, params, x, dt, mask, state)
        else:  # A network trained on single bars has only ever started from zero.
            _, hidden = jax.vmap(functools.partial(cfc.unroll, spec, params))(x[:, None], dt)
        return cfc.readout(spec, params, hidden)[:, 0], state
