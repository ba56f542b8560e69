"""The one rule by which the holdout, `predict` and the live stream all forecast."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Bool, Float

from liquidjax import cfc
from liquidjax.cfc.parameters import Params
from liquidjax.errors import DataError
from liquidjax.market import Bars, compute_features
from liquidjax.market.bars import elapsed
from liquidjax.market.features import WARM_UP
from liquidjax.market.returns import Series
from liquidjax.market.times import describe_interval
from liquidjax.workflows.model import Model

State = Float[Array | np.ndarray, " hidden"]


def check_bars(model: Model, bars: Bars, fewest: int) -> None:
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


def forecast(
    model: Model, bars: Bars, state: State | None = None, chunk: int = 4096
) -> tuple[Series, State]:
    """A forecast in basis points for each bar after warm-up, and the state after the last.

    Bars go through in padded chunks of one size, so one compiled program serves any history, and
    a forecast does not change, even in its last bit, with the number of bars that follow.
    """
    dtype = jax.dtypes.canonicalize_dtype(model.params["input"]["kernel"].dtype)
    state = np.zeros(model.spec.hidden_size, dtype) if state is None else state
    outputs = [np.zeros(0)]
    for start in range(WARM_UP, len(bars), chunk):
        part = bars[start - WARM_UP : start + chunk]
        count = len(part) - WARM_UP
        x, dt = np.zeros((chunk, model.spec.input_size), dtype), np.zeros(chunk, dtype)
        x[:count] = model.scaler.apply_in_place(compute_features(part)[WARM_UP:])
        dt[:count] = elapsed(part)[WARM_UP:]
        scaled, state = _advance(
            model.spec,
            model.sequence_length > 1,
            model.params,
            state,
            x,
            dt,
            np.arange(chunk) < count,
        )
        unit = model.scaler.target_unit(part, model.horizon)[WARM_UP:]
        outputs.append(np.asarray(scaled)[:count] * unit)
    return np.concatenate(outputs), state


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
