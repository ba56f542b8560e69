"""The cell over a tile of sequences, with a cheaper gradient than autodiff's.

Differentiating a scan adds to every weight's gradient at every time step: thin matrix products that
each rewrite a whole kernel. Here the backward scan only carries the state's gradient, and collects
each layer's output gradients. A kernel's gradient is then one large product over all steps.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from liquidjax import cfc
from liquidjax.cfc import cell
from liquidjax.cfc.parameters import Params

Steps = Float[Array, "time tile width"]


class Conditions(NamedTuple):
    """All that the recurrence reads and is not differentiated by."""

    dials: cell.Dials
    gains: Float[Array, "depth #tile width"]
    moments: cell.Moment


class _Tape(NamedTuple):
    """What went into, and came out of, each layer's affine map."""

    inputs: dict[str, Steps]
    outputs: dict[str, Steps]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def states(spec: cfc.Spec, layers: Params, x: Steps, conditions: Conditions) -> Steps:
    """The state after each step, from zero. Only `layers` gets a gradient."""
    return _forward(spec, layers, x, conditions)[0]


def _forward(spec: cfc.Spec, layers: Params, x: Steps, conditions: Conditions) -> tuple[Steps, Any]:
    def advance(state: Array, inputs: tuple[dict[str, Array], cell.Moment]) -> tuple[Array, Any]:
        drives, moment = inputs
        tape = _Tape({}, {})

        def record(name: str, z: Array) -> Array:
            y = cell.dense(name, layers[name], z)
            tape.inputs[name], tape.outputs[name] = z, y + drives[name] if name in drives else y
            return tape.outputs[name]

        after, _ = cell.step(spec, conditions.dials, conditions.gains, record, state, moment)
        # Without mixed memory, the tape has the state already.
        return after, (after, state if spec.mixed_memory else None, tape)

    drives = cell.drives(layers, x)
    start = jnp.zeros_like(drives["recurrent"], shape=(x.shape[1], spec.state_size))
    _, (after, before, tape) = jax.lax.scan(advance, start, (drives, conditions.moments))
    before = tape.inputs["recurrent"] if before is None else before
    return after, (layers, conditions, x, before, tape)


def _backward(
    spec: cfc.Spec, saved: tuple[Params, Conditions, Steps, Steps, _Tape], d_after: Steps
) -> tuple[Params, None, None]:
    layers, conditions, x, before, tape = saved
    mapping = [name for name in tape.outputs if "kernel" in layers[name]]
    transposed = {name: _transposed(layers[name]["kernel"]) for name in mapping}

    def retreat(d_state: Array, inputs: tuple) -> tuple[Array, dict[str, Array]]:
        d_output, state, outputs, moment = inputs

        def replayed(state: Array, outputs: dict[str, Array]) -> Array:
            def replay(name: str, z: Array) -> Array:
                y = outputs[name]
                return _known_product(y, z, transposed[name]) if name in transposed else y

            return cell.step(spec, conditions.dials, conditions.gains, replay, state, moment)[0]

        return jax.vjp(replayed, state, outputs)[1](d_state + d_output)

    steps = (d_after, before, tape.outputs, conditions.moments)
    _, d_outputs = jax.lax.scan(retreat, jnp.zeros_like(d_after[0]), steps, reverse=True)

    inputs = dict(tape.inputs)
    for driven in cell.DRIVERS.keys() & layers.keys():
        inputs[cell.DRIVERS[driven]], d_outputs[cell.DRIVERS[driven]] = x, d_outputs[driven]

    def gradient(name: str, part: str) -> Array:
        z, d_y = (jax.lax.collapse(steps[name], 0, 2) for steps in (inputs, d_outputs))
        return d_y.sum(axis=0) if part == "bias" else _transposed(z) @ d_y

    d_layers = {name: {part: gradient(name, part) for part in layers[name]} for name in layers}
    return d_layers, None, None


states.defvjp(_forward, _backward)


def _transposed(matrix: Float[Array, "a b"]) -> Float[Array, "b a"]:
    """A real copy. XLA would fold the transpose into a product, which is slow on a CPU."""
    return jax.lax.optimization_barrier(matrix.T)


@jax.custom_vjp
def _known_product(y: Array, z: Array, transposed: Array) -> Array:
    """`y`, which is known to be `z @ kernel` plus a constant, differentiable in `y` and `z`."""
    return y


_known_product.defvjp(
    lambda y, z, transposed: (y, transposed), lambda transposed, d_y: (d_y, d_y @ transposed, None)
)
