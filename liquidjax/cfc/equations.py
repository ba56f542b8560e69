"""The equations of one step, given the affine maps `u, v, a, b` and the elapsed time `dt`.

tau       h' = g + (h − g) exp(−dt / τ)     g = tanh(u), τ = tau_min + (tau_max − tau_min) σ(a)
gated     h' = (1 − s) tanh(u) + s tanh(v)  s = σ(a dt + b)
no_gate   h' = tanh(u) + s tanh(v)
pure      h' = A − A u exp(−dt (|w| + |u|))   A and w are learned vectors
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Units = Float[Array, "*steps hidden"]


class Gates(NamedTuple):
    """How each unit responds to time.

    Attributes:
        time_constant: In the units of `dt`: τ in mode "tau", 1 / (|w| + |u|) in "pure", and
            otherwise 1 / |a|, the time in which the gate's logit moves by one.
        gate: From 0 to 1: exp(−dt / time_constant) in "tau" and "pure", and otherwise s.
    """

    time_constant: Units
    gate: Units


def relax(
    h: Units, dt: Array, tau_min: Array | float, tau_max: Array | float, u: Units, a: Units
) -> tuple[Units, Gates]:
    goal = jnp.tanh(u)
    tau = tau_min + (tau_max - tau_min) * jax.nn.sigmoid(a)
    kept = jnp.exp(-dt / tau)
    return goal + (h - goal) * kept, Gates(tau, kept)


def gated(dt: Array, u: Units, v: Units, a: Units, b: Units) -> tuple[Units, Gates]:
    share = jax.nn.sigmoid(a * dt + b)
    return (1 - share) * jnp.tanh(u) + share * jnp.tanh(v), Gates(1 / abs(a), share)


def no_gate(dt: Array, u: Units, v: Units, a: Units, b: Units) -> tuple[Units, Gates]:
    share = jax.nn.sigmoid(a * dt + b)
    return jnp.tanh(u) + share * jnp.tanh(v), Gates(1 / abs(a), share)


def pure(dt: Array, level: Units, leak: Units, u: Units) -> tuple[Units, Gates]:
    rate = abs(leak) + abs(u)
    kept = jnp.exp(-dt * rate)
    return level - level * u * kept, Gates(1 / rate, kept)


def remember(c: Units, candidate: Units, write: Units, forget: Units) -> Units:
    """The next cell of mixed memory's LSTM."""
    return c * jax.nn.sigmoid(forget + 1) + jnp.tanh(candidate) * jax.nn.sigmoid(write)


def recall(c: Units, read: Units) -> Units:
    """That LSTM's output, from its next cell."""
    return jnp.tanh(c) * jax.nn.sigmoid(read)


class Activation(NamedTuple):
    """`gain * function(x)`. The gain stands apart so that it can ride on the dropout mask."""

    function: Callable[[Array], Array]
    gain: float = 1.0


LECUN_SLOPE, LECUN_GAIN = 0.666, 1.7159
ACTIVATIONS = {
    "lecun_tanh": Activation(lambda x: jnp.tanh(LECUN_SLOPE * x), LECUN_GAIN),
    "silu": Activation(jax.nn.silu),
    "relu": Activation(jax.nn.relu),
    "tanh": Activation(jnp.tanh),
    "gelu": Activation(functools.partial(jax.nn.gelu, approximate=False)),
}
