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

Unrolled = Float[Array, "time tile width"]


class Conditions(NamedTuple):
    """All that the recurrence reads and is not differentiated by."""

    traced: cell.TracedSpec
    gains: Float[Array, "depth #tile width"]
    timings: cell.StepTiming


class _Tape(NamedTuple):
    """What went into, and came out of, each layer's affine map."""

    inputs: dict[str, Unrolled]
    outputs: dict[str, Unrolled]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def states(spec: cfc.Spec, layers: Params, x: Unrolled, conditions: Conditions) -> Unrolled:
    """The state after each step, from zero. `conditions` get no gradient."""
    return _forward(spec, layers, x, conditions)[0]


def _forward(
    spec: cfc.Spec, layers: Params, x: Unrolled, conditions: Conditions
) -> tuple[Unrolled, Any]:
    def advance(
        state: Array, inputs: tuple[dict[str, Array], cell.StepTiming]
    ) -> tuple[Array, Any]:
        projections, timing = inputs
        tape = _Tape({}, {})

        def record(name: str, z: Array) -> Array:
            y = cell.dense(name, layers[name], z)
            tape.inputs[name], tape.outputs[name] = (
                z,
                y + projections[name] if name in projections else y,
            )
            return tape.outputs[name]

        after, _ = cell.step(spec, conditions.traced, conditions.gains, record, state, timing)
        # Without mixed memory or a wiring, the tape has the state already.
        return after, (after, state if spec.mixed_memory or spec.wiring else None, tape)

    projections = cell.input_projections(layers, x)
    start = jnp.zeros_like(projections["recurrent"], shape=(x.shape[1], spec.state_size))
    _, (after, before, tape) = jax.lax.scan(advance, start, (projections, conditions.timings))
    before = tape.inputs["recurrent"] if before is None else before
    return after, (layers, conditions, x, before, tape)


def _backward(
    spec: cfc.Spec, saved: tuple[Params, Conditions, Unrolled, Unrolled, _Tape], d_after: Unrolled
) -> tuple[Params, Unrolled, None]:
    layers, conditions, x, before, tape = saved
    mapping = [name for name in tape.outputs if "kernel" in layers[name]]
    transposed = {name: _transposed(layers[name]["kernel"]) for name in mapping}

    def step_back(d_state: Array, inputs: tuple) -> tuple[Array, dict[str, Array]]:
        d_output, state, outputs, timing = inputs

        def replayed(state: Array, outputs: dict[str, Array]) -> Array:
            def replay(name: str, z: Array) -> Array:
                y = outputs[name]
                return _known_product(y, z, transposed[name]) if name in transposed else y

            return cell.step(spec, conditions.traced, conditions.gains, replay, state, timing)[0]

        return jax.vjp(replayed, state, outputs)[1](d_state + d_output)

    steps = (d_after, before, tape.outputs, conditions.timings)
    _, d_outputs = jax.lax.scan(step_back, jnp.zeros_like(d_after[0]), steps, reverse=True)

    inputs = dict(tape.inputs)
    for recurrent in cell.INPUT_LAYERS.keys() & layers.keys():
        inputs[cell.INPUT_LAYERS[recurrent]], d_outputs[cell.INPUT_LAYERS[recurrent]] = (
            x,
            d_outputs[recurrent],
        )

    def gradient(name: str, part: str) -> Array:
        z, d_y = (jax.lax.collapse(steps[name], 0, 2) for steps in (inputs, d_outputs))
        return d_y.sum(axis=0) if part == "bias" else _transposed(z) @ d_y

    d_layers = {name: {part: gradient(name, part) for part in layers[name]} for name in layers}
    # Only a stack needs this. Elsewhere XLA drops it.
    d_x = sum(
        d_outputs[n] @ layers[n]["kernel"].T for n in cell.INPUT_LAYERS.values() if n in layers
    )
    return d_layers, jnp.asarray(d_x), None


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
