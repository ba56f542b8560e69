"""What the Flax modules share: the network over any batch axes, and as a cell for an RNN."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from liquidjax.cfc.parameters import Params
from liquidjax.cfc.spec import Spec
from liquidjax.cfc.unrolling import readout, refuse_pair, unroll
from liquidjax.errors import DataError

State = Float[Array, "*batch state"]


def run(
    spec: Spec,
    params: Params,
    x: Float[ArrayLike, "*batch time features"],
    dt: Float[ArrayLike, "*#batch time"] | None = None,
    mask: Bool[ArrayLike, "*#batch time"] | None = None,
    state: Float[ArrayLike, "*#batch state"] | None = None,
    key: PRNGKeyArray | None = None,
) -> tuple[Float[Array, "*batch time outputs"], State]:
    """`unroll` and `readout` for each sequence, each with its own dropout."""
    x = jnp.asarray(x)
    if x.ndim < 2 or x.shape[-1] != spec.input_size:
        raise DataError(f"x must have shape [..., time, {spec.input_size}]; got {x.shape}.")
    refuse_pair(spec, state)
    *batch, time, _ = x.shape
    count = math.prod(batch)

    def rows(name: str, value: ArrayLike | None, size: int) -> Array | None:
        if value is None:
            return None
        value = jnp.asarray(value)
        if (shape := value.shape) not in [(*batch, size), (size,), ()]:
            raise DataError(f"{name} must have shape {(*batch, size)} or {(size,)}; got {shape}.")
        return jnp.broadcast_to(value, (*batch, size)).reshape(count, size)

    hidden, last = jax.vmap(functools.partial(unroll, spec, params))(
        x.reshape(count, time, spec.input_size),
        rows("dt", dt, time),
        rows("mask", mask, time),
        rows("state", state, spec.state_size),
        None if key is None else jax.random.split(key, count),
    )
    outputs = readout(spec, params, hidden)
    return outputs.reshape(*batch, *outputs.shape[1:]), last.reshape(*batch, spec.state_size)


def step(
    spec: Spec,
    params: Params,
    state: State,
    inputs: Float[ArrayLike, "*batch channels"],
    key: PRNGKeyArray | None = None,
) -> tuple[State, Float[Array, "*batch outputs"]]:
    """One step. Flax's RNNs pass a single array, so `dt` is a channel after the features."""
    inputs, features = jnp.asarray(inputs), spec.input_size
    if inputs.shape[-1:] not in [(features,), (features + 1,)]:
        raise DataError(
            f"The inputs must have {features} channels, or {features + 1} with dt as the last;"
            f" got shape {inputs.shape}."
        )
    dt = inputs[..., features:] if inputs.shape[-1] > features else None
    outputs, after = run(spec, params, inputs[..., None, :features], dt, None, state, key)
    # An RNN's scan needs its carry back in the same dtype, whatever the weights' is.
    return after.astype(jnp.result_type(state)), outputs[..., 0, :]


def first_state(spec: Spec, input_shape: tuple[int, ...]) -> State:
    return jnp.zeros((*input_shape[:-1], spec.state_size))
