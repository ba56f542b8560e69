"""The cell over a tile of sequences, with a cheaper gradient than autodiff's.

Differentiating a scan adds to every weight's gradient at every time step: thin matrix products that
each rewrite a whole kernel. Here the backward scan only carries the state's gradient, and collects
each layer's output gradients. A kernel's gradient is then one large product over all steps.

The forward scan writes the state and each affine map's output, and nothing else. A step is replayed
from those, for each map's input and for the slopes of its activations and update. An accelerator
replays all steps at once, so that its backward scan only multiplies.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from liquidjax import cfc, machine
from liquidjax.cfc import cell
from liquidjax.cfc.parameters import Params
from liquidjax.networks.scans import over_time

Unrolled = Float[Array, "time tile width"]
ByLayer = dict[str, Float[Array, "*time tile width"]]
Slopes = dict[str, PyTree]  # For each pointwise function of a step, by each of its arguments.


class Conditions(NamedTuple):
    """All that the recurrence reads and is not differentiated by."""

    traced: cell.TracedSpec
    gains: Float[Array, "depth #tile width"]
    timings: cell.StepTiming


class _Tape(NamedTuple):
    """What the backward pass is given: the arguments, each step's state and its maps' outputs."""

    layers: Params
    x: Unrolled
    conditions: Conditions
    after: Unrolled
    outputs: ByLayer


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def states(spec: cfc.Spec, layers: Params, x: Unrolled, conditions: Conditions) -> Unrolled:
    """The state after each step, from zero. `conditions` get no gradient."""
    return _forward(spec, layers, x, conditions)[0]


def _forward(
    spec: cfc.Spec, layers: Params, x: Unrolled, conditions: Conditions
) -> tuple[Unrolled, _Tape]:
    def advance(state: Array, inputs: tuple[ByLayer, cell.StepTiming]) -> tuple[Array, Any]:
        projections, timing = inputs
        outputs: ByLayer = {}

        def record(name: str, z: Array) -> Array:
            y = cell.dense(name, layers[name], z)
            outputs[name] = y + projections[name] if name in projections else y
            return outputs[name]

        after, _ = cell.step(spec, conditions.traced, conditions.gains, record, state, timing)
        return after, (after, outputs)

    projections = cell.input_projections(layers, x)
    start = jnp.zeros_like(projections["recurrent"], shape=(x.shape[1], spec.state_size))
    _, (after, outputs) = over_time(advance, start, (projections, conditions.timings))
    return after, _Tape(layers, x, conditions, after, outputs)


def _backward(spec: cfc.Spec, tape: _Tape, d_after: Unrolled) -> tuple[Params, Unrolled, None]:
    layers = tape.layers
    inputs, d_outputs = _scan_back(spec, tape, d_after)

    for recurrent in cell.INPUT_LAYERS.keys() & layers.keys():
        inputs[cell.INPUT_LAYERS[recurrent]] = tape.x
        d_outputs[cell.INPUT_LAYERS[recurrent]] = d_outputs[recurrent]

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


def _scan_back(spec: cfc.Spec, tape: _Tape, d_after: Unrolled) -> tuple[ByLayer, ByLayer]:
    """Each map's inputs, and the gradients of its outputs."""
    conditions, start = tape.conditions, jnp.zeros_like(d_after[0])
    kernels = {name: tape.layers[name].get("kernel") for name in tape.outputs}
    replay = functools.partial(_replay, spec, conditions)
    step_back = functools.partial(_step_back, spec, conditions, jax.tree.map(_transposed, kernels))
    before = jnp.concatenate([jnp.zeros_like(tape.after[:1]), tape.after[:-1]])
    steps = tape.outputs, conditions.timings

    def multiplying(d_state: Array, own: tuple) -> tuple[Array, ByLayer]:
        d_output, slopes, step = own
        return step_back(d_state + d_output, slopes, *step)

    def replaying(d_state: Array, own: tuple) -> tuple[Array, tuple[ByLayer, ByLayer]]:
        d_output, state, step = own
        inputs, slopes = replay(state, *step)
        d_state, d_outputs = step_back(d_state + d_output, slopes, *step)
        return d_state, (inputs, d_outputs)

    if not machine.has_accelerator():  # A CPU would lose more to copying the slopes than it gains.
        return over_time(replaying, start, (d_after, before, steps), reverse=True)[1]
    inputs, slopes = jax.vmap(replay)(before, *steps)
    return inputs, over_time(multiplying, start, (d_after, slopes, steps), reverse=True)[1]


def _replay(
    spec: cfc.Spec, conditions: Conditions, state: Array, outputs: ByLayer, timing: cell.StepTiming
) -> tuple[ByLayer, Slopes]:
    """A step again, from its maps' known outputs: what went into each map, and the slopes."""
    inputs: ByLayer = {}
    slopes: Slopes = {}

    def known(name: str, z: Array) -> Array:
        inputs[name] = z
        return outputs[name]

    def with_slopes(name: str, function: Callable, *arguments: PyTree, has_aux: Any = False) -> Any:
        value, pull_back, *others = jax.vjp(function, *arguments, has_aux=has_aux)
        # Each element depends on the same one of each argument alone, so this is all its Jacobian.
        slopes[name] = pull_back(jnp.ones_like(value))
        return (value, *others) if has_aux else value

    cell.step(spec, conditions.traced, conditions.gains, known, state, timing, with_slopes)
    return inputs, slopes


def _step_back(
    spec: cfc.Spec,
    conditions: Conditions,
    transposed: dict[str, Array | None],
    d_after: Float[Array, "tile state"],
    slopes: Slopes,
    outputs: ByLayer,
    timing: cell.StepTiming,
) -> tuple[Float[Array, "tile state"], ByLayer]:
    """The gradients of the state before a step, and of its maps' `outputs`.

    With slopes in place of its functions a step is linear, and this is its transpose.
    """

    def by_slopes(name: str, _: Callable, *arguments: PyTree, has_aux: bool = False) -> Any:
        change = jax.tree.reduce(operator.add, jax.tree.map(operator.mul, slopes[name], arguments))
        return (change, None) if has_aux else change

    def linear(state: Array, shifts: ByLayer) -> Array:
        """How the next state moves, as the state and each map's output are shifted."""

        def product(name: str, z: Array) -> Array:
            if (kernel := transposed[name]) is None:
                return shifts[name]
            return shifts[name] + jnp.einsum("ti,oi->to", z, kernel)

        traced, gains, _ = conditions
        return cell.step(spec, traced, gains, product, state, timing, by_slopes)[0]

    return jax.linear_transpose(linear, d_after, outputs)(d_after)


def _transposed(matrix: Float[Array, "a b"]) -> Float[Array, "b a"]:
    """On a CPU, a real copy. XLA would fold the transpose into a product, which is slow there."""
    return matrix.T if machine.has_accelerator() else jax.lax.optimization_barrier(matrix.T)
