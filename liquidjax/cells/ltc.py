"""The liquid time-constant cell (Hasani et al. 2021), with ncps's solver, names and first weights.

    cm dv/dt = gleak (vleak − v) + Σ w σ(sigma (source − mu)) (erev − v)

The sum is over the synapses from every input and every unit. A step is six semi-implicit Euler
steps. A softplus keeps `cm`, `gleak` and `w` positive.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax.cells.cell import Cell, time_passed, uniform

Params = dict[str, Array]
Units = Float[Array, " hidden"]
Synapses = Float[Array, "sources hidden"]

UNFOLDS = 6
EPSILON = 1e-8
_UNIT_RANGES = {"gleak": (0.001, 1.0), "vleak": (-0.2, 0.2), "cm": (0.4, 0.6)}
_SYNAPSE_RANGES = {"w": (0.001, 1.0), "sigma": (3.0, 8.0), "mu": (0.3, 0.8), "erev": (-1.0, 2.0)}


def _init(key: PRNGKeyArray, input_size: int, hidden_size: int, units: Any = None) -> Params:
    rows: dict[str, Any] = {name: (0, ends) for name, ends in _UNIT_RANGES.items()}
    for prefix, sources in (("", hidden_size), ("sensory_", input_size)):
        rows |= {prefix + name: (slice(sources), ends) for name, ends in _SYNAPSE_RANGES.items()}
    draws = uniform(key, (len(rows), max(input_size, hidden_size), hidden_size))
    params = {
        name: low + (high - low) * draw[part]
        for (name, (part, (low, high))), draw in zip(rows.items(), draws, strict=True)
    }
    for name in ("erev", "sensory_erev"):  # A third of the synapses inhibit.
        params[name] = jnp.where(params[name] < 0, -1.0, 1.0)
    return params | {"input_w": jnp.ones(input_size), "input_b": jnp.zeros(input_size)}


def _synapses(params: Params, prefix: str) -> tuple[Synapses, ...]:
    w, sigma, mu, erev = (params[prefix + name] for name in _SYNAPSE_RANGES)
    # As in ncps's wirings, a synapse without a polarity is absent. So zeros can pad a network.
    return jnp.where(erev != 0, jax.nn.softplus(w), 0), sigma, mu, erev


# Computing each synapse again for the gradient is three times as fast as storing them all.
@functools.partial(jax.checkpoint, prevent_cse=False)
def _inflow(
    synapses: tuple[Synapses, ...], source: Float[Array, " sources"]
) -> tuple[Units, Units]:
    """The conductance into each unit, and that weighted by the reversal potentials."""
    w, sigma, mu, erev = synapses
    # On a CPU, a sigmoid written as a tanh and summed by a product trains twice as fast.
    opening = 0.5 + 0.5 * jnp.tanh(0.5 * sigma.T * (source[None] - mu.T))
    conductance, drive = jnp.einsum("us,uks->ku", opening, jnp.stack([w.T, (w * erev).T], axis=1))
    return conductance, drive


def _step(
    params: Params,
    v: Units,
    x: Float[Array, " features"],
    dt: Float[Array, ""],
    time_scale: Any = 1.0,
    dt_zero: Any = 0.0,
) -> Units:
    span = time_passed(dt, time_scale, dt_zero) / UNFOLDS
    cm, gleak = jax.nn.softplus(params["cm"]), jax.nn.softplus(params["gleak"])
    sensory, recurrent = _synapses(params, "sensory_"), _synapses(params, "")
    sensed, sensed_drive = _inflow(sensory, x * params["input_w"] + params["input_b"])
    steady, steady_drive = gleak + sensed + EPSILON, gleak * params["vleak"] + sensed_drive

    def unfold(v: Units, _: None) -> tuple[Units, None]:
        conductance, drive = _inflow(recurrent, v)
        return (cm * v + span * (steady_drive + drive)) / (cm + span * (steady + conductance)), None

    return jax.lax.scan(unfold, v, length=UNFOLDS)[0]


LTC = Cell("ltc", _init, _step, {"time_scale": 1.0, "dt_zero": 0.0}, pads=True)
"""The liquid time-constant cell (Hasani et al. 2021), as a `Cell`, with ncps's solver."""
