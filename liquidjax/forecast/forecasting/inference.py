"""The one rule by which the holdout, `predict` and the live stream all forecast."""

import functools
import math

import jax
import numpy as np
from jaxtyping import Array, Float, PyTree

from liquidjax.errors import DataError, warn
from liquidjax.market import Bars
from liquidjax.market.bars import elapsed
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series
from liquidjax.market.times import describe_interval, iso
from liquidjax.networks import Family, Spec
from liquidjax.networks.family import Steps
from liquidjax.forecast.forecasting.model import ForecastModel, Network

State = Float[np.ndarray, " state"]

_CHUNK = 4096
_WIDTH_STEP = 32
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
    if model.sequence_length > 1:
        slowest = max(n.family.time_constant(n.spec) for n in model.networks)
        decay = math.ceil(_TIME_CONSTANTS_TO_FORGET * slowest)
        memory = model.sequence_length + decay
    return WARM_UP + memory + model.horizon - 1


def decide(model: ForecastModel, bars: Bars, rows: slice) -> tuple[Series, Series]:
    """The forecast and the position at each of `rows`, given all the bars before it."""
    forecasts, _ = forecast(model, bars[: rows.stop])
    return forecasts[rows.start - WARM_UP :], model.positions(bars, rows, forecasts)


def forecast(model: ForecastModel, bars: Bars) -> tuple[Series, list[State]]:
    """A forecast for each bar after warm-up, and each network's state after the last."""
    forecasts, states = [np.zeros(0)], _first_states(model)
    for start in range(WARM_UP, len(bars), _CHUNK):
        part, rows = bars[start - WARM_UP : start + _CHUNK], slice(WARM_UP, None)
        x, dt = model.scaled_inputs(part)[rows], elapsed(part)[rows]
        scaled, states = outputs(model, x, dt, states)
        forecasts.append(model.target.frame(part).restore(scaled, rows))
    return np.concatenate(forecasts), states


def outputs(
    model: ForecastModel,
    x: Float[np.ndarray, "rows inputs"],
    dt: Float[np.ndarray, " rows"],
    states: list[State] | None = None,
    chunk: int = _CHUNK,
) -> tuple[Series, list[State]]:
    """The networks' mean output for each row of scaled inputs, and their states after the last.

    Rows go through in padded chunks of one size, so one compiled program serves any history, and
    an output does not change, even in its last bit, with the number of rows that follow.
    """
    networks, carries_state = model.networks, model.sequence_length > 1
    dtype, states = _dtype(model), states or _first_states(model)
    means = []
    for start in range(0, len(x), chunk):
        count = min(chunk, len(x) - start)
        inputs, steps = np.zeros((chunk, x.shape[1]), dtype), np.zeros(chunk, dtype)
        inputs[:count], steps[:count] = x[start : start + count], dt[start : start + count]
        mask = np.arange(chunk) < count
        results = [
            _advance(network, carries_state, state, (inputs, steps, mask))
            for network, state in zip(networks, states, strict=True)
        ]
        states = [state for _, state in results]
        means.append(np.array([each for each, _ in results], np.float64).mean(axis=0)[:count])
    return np.concatenate(means), states


def _first_states(model: ForecastModel) -> list[State]:
    return [np.zeros(network.spec.state_size, _dtype(model)) for network in model.networks]


def _dtype(model: ForecastModel) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(model.networks[0].params["readout"]["kernel"].dtype)


def _advance(
    network: Network, carries_state: bool, state: State, steps: Steps
) -> tuple[Float[Array, " chunk"], State]:
    """The network is padded to a round width, so that those of any search share a few programs."""
    family, spec = network.family, network.spec
    envelope = family.envelope([spec], lambda width: width + -width % _WIDTH_STEP)
    [traced] = family.traced(envelope, [spec])
    padded = family.padded(network.params, spec, envelope)
    params = jax.tree.map(lambda leaf: leaf.astype(state.dtype), padded)
    units, more = spec.hidden_size, envelope.hidden_size - spec.hidden_size
    state = np.pad(state.reshape(-1, units), [(0, 0), (0, more)]).ravel()
    found, after = _advance_padded(family, envelope, carries_state, params, traced, state, steps)
    return found, np.asarray(after).reshape(-1, units + more)[:, :units].ravel()


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _advance_padded(
    family: Family,
    envelope: Spec,
    carries_state: bool,
    params: PyTree,
    traced: PyTree,
    state: Float[Array, " state"],
    steps: Steps,
) -> tuple[Float[Array, " chunk"], Float[Array, " state"]]:
    advance = functools.partial(family.advance, envelope, params, traced, state)
    with jax.default_matmul_precision("highest"):  # Else a GPU's answer shifts with the chunk.
        if carries_state:
            found, state = advance(steps)
        else:  # A network trained on single bars has only ever started from zero.
            x, dt = jax.tree.map(lambda array: array[:, None], steps[:2])
            found, _ = jax.vmap(advance)((x, dt, None))
        return found.ravel(), state
