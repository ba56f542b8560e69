"""A diagonal state-space cell, after S4D (Gu et al. 2022) and S5 (Smith et al. 2023).

    dz/dt = step (A z + B x)        A = −decay + i frequency, a complex diagonal
    z' = exp(A Δ) z + (exp(A Δ) − 1) / A · B x        Δ = step dt, a zero-order hold
    y = gelu(Re(C z') + D x)        output = y σ(gate y)

Each unit has one mode, with a step of its own. The state is the output, then the real part of z,
then its imaginary part.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax.cells.cell import Cell, time_passed
from liquidjax.cells.dense import Layers, affine, constant, layers

Units = Float[Array, " hidden"]

SLOWEST_STEP, FASTEST_STEP = 0.003, 1.0
HIGHEST_FREQUENCY = np.pi
DEPARTURES = ("log_decay", "frequency", "log_step")
_FORGOTTEN = 40.0  # After so many time constants, nothing is left of a mode even in float64.


class Modes(NamedTuple):
    """The diagonal of A, and the rate at which each mode's time passes."""

    decay: Float[Any, " hidden"]
    frequency: Float[Any, " hidden"]
    step: Float[Any, " hidden"]


def first_modes(units: int) -> Modes:
    """A fixed spread. Multiples of two irrational numbers fill its ranges evenly, at any width."""
    place = np.arange(units)
    slowness, pitch = place * (5**0.5 - 1) / 2 % 1, place * 2**0.5 % 1
    return Modes(
        decay=np.full(units, 0.5),
        frequency=HIGHEST_FREQUENCY * pitch,
        step=FASTEST_STEP * (SLOWEST_STEP / FASTEST_STEP) ** slowness,
    )


def modes(params: Layers) -> Modes:
    """The modes that these weights stand for.

    The weights are departures from `first_modes`, so weight decay pulls toward that spread, and
    not toward one short memory.
    """
    learnt = params["modes"]
    first = first_modes(len(learnt["log_step"]))
    return Modes(
        decay=first.decay * jnp.exp(learnt["log_decay"]),
        frequency=first.frequency + learnt["frequency"],
        step=first.step * jnp.exp(learnt["log_step"]),
    )


def _init(key: PRNGKeyArray, input_size: int, hidden_size: int, units: Any = None) -> Layers:
    from_inputs = dict.fromkeys(["b_real", "b_imag", "d"], input_size)
    from_units = dict.fromkeys(["c_real", "c_imag", "gate"], hidden_size)
    params = layers(key, from_inputs | from_units, hidden_size, units, biased=["d", "gate"])
    return params | {"modes": {name: constant(key, hidden_size) for name in DEPARTURES}}


def _times(a: tuple[Units, Units], b: tuple[Units, Units]) -> tuple[Units, Units]:
    """The product of two complex vectors, each a real and an imaginary part."""
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _growth(own: Modes, elapsed: Float[Array, ""]) -> tuple[Units, Units]:
    """exp(A Δ) − 1, in a form where nothing cancels if Δ is tiny, or overflows if it is huge."""
    longest = jax.lax.stop_gradient(_FORGOTTEN / (own.decay * own.step))
    span = own.step * jnp.minimum(elapsed, longest)
    shrinkage, half_angle = jnp.expm1(-own.decay * span), own.frequency * span / 2
    sine, cosine = jnp.sin(half_angle), jnp.cos(half_angle)
    chord = 2 * (1 + shrinkage) * sine
    return shrinkage - chord * sine, chord * cosine


def _step(
    params: Layers,
    state: Float[Array, " 3*hidden"],
    x: Float[Array, " features"],
    dt: Float[Array, ""],
    time_scale: Any = 1.0,
    dt_zero: Any = 0.0,
) -> Float[Array, " 3*hidden"]:
    _, real, imag = jnp.split(state, 3)
    own = modes(params)
    drive_real, drive_imag, direct = affine(params, "b_real b_imag d", x)

    # The hold, rearranged: z' = z + (exp(A Δ) − 1) (z + B x / A).
    norm = own.decay**2 + own.frequency**2
    offset = _times((drive_real, drive_imag), (-own.decay / norm, -own.frequency / norm))
    growth = _growth(own, time_passed(dt, time_scale, dt_zero))
    change = _times(growth, (real + offset[0], imag + offset[1]))
    real, imag = real + change[0], imag + change[1]

    y = jax.nn.gelu(real @ params["c_real"]["kernel"] - imag @ params["c_imag"]["kernel"] + direct)
    [gate] = affine(params, "gate", y)
    return jnp.concatenate([y * jax.nn.sigmoid(gate), real, imag])


SSM = Cell("ssm", _init, _step, {"time_scale": 1.0, "dt_zero": 0.0}, states=3, pads=True)
"""A diagonal state-space cell, after S4D and S5, as a `Cell`. It is solved exactly over `dt`."""
