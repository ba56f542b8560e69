"""The GRU and the LSTM. Their equations and their weights' names are Flax's, and neither reads dt.

GRU    r = σ(ir x + hr h)   z = σ(iz x + hz h)   h' = (1 − z) tanh(in x + r hn h) + z h
LSTM   c' = σ(if x + hf h) c + σ(ii x + hi h) tanh(ig x + hg h)   h' = σ(io x + ho h) tanh(c')
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax.cells.cell import Cell
from liquidjax.cells.dense import Layers, affine, constant, layers


def _init(
    gates: str,
    biases: dict[str, float],
    key: PRNGKeyArray,
    input_size: int,
    hidden_size: int,
    units: Any = None,
) -> Layers:
    from_inputs = {"i" + gate: input_size for gate in gates}
    from_units = {"h" + gate: hidden_size for gate in gates}
    params = layers(key, from_inputs | from_units, hidden_size, units)
    for name, value in biases.items():
        params[name]["bias"] = constant(key, hidden_size, value)
    return params


def _gru(params: Layers, h: Float[Array, " hidden"], x: Array, dt: Any) -> Float[Array, " hidden"]:
    (xr, xz, xn), (hr, hz, hn) = affine(params, "ir iz in", x), affine(params, "hr hz hn", h)
    reset, kept = jax.nn.sigmoid(xr + hr), jax.nn.sigmoid(xz + hz)
    return (1 - kept) * jnp.tanh(xn + reset * hn) + kept * h


def _lstm(params: Layers, state: Float[Array, " 2*hidden"], x: Array, dt: Any) -> Array:
    h, c = jnp.split(state, 2)
    i, f, g, o = map(jnp.add, affine(params, "ii if ig io", x), affine(params, "hi hf hg ho", h))
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jnp.concatenate([jax.nn.sigmoid(o) * jnp.tanh(c), c])


_GRU_BIASES = {"ir": 0.0, "iz": 0.0, "in": 0.0, "hn": 0.0}
_LSTM_BIASES = {"hi": 0.0, "hf": 1.0, "hg": 0.0, "ho": 0.0}  # It starts by remembering.

GRU = Cell("gru", functools.partial(_init, "rzn", _GRU_BIASES), _gru, pads=True)
"""The gated recurrent unit, as a `Cell`, with Flax's equations. It does not read `dt`."""
LSTM = Cell("lstm", functools.partial(_init, "ifgo", _LSTM_BIASES), _lstm, states=2, pads=True)
"""The long short-term memory, as a `Cell`, with Flax's equations. It does not read `dt`."""

# Each of these can be asked for by its name.
GATED = (GRU, LSTM)
