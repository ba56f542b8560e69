"""The CfC's update, unrolled over one sequence.

With `z = backbone([x, h])`, affine maps `u, v, a, b` of `z`, and `dt` the time since the last step:

    tau     h' = g + (h − g) exp(−dt / τ)     g = tanh(u), τ = tau_min + (tau_max − tau_min) σ(a)
    gated   h' = (1 − s) tanh(u) + s tanh(v)  s = σ(a dt + b)
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from liquidjax.cfc.parameters import Layer, Params
from liquidjax.cfc.spec import HEADS, Spec
from liquidjax.errors import DataError

# (a layer's name, its weights, inputs [..., in]) -> outputs [..., out]
Affine = Callable[[str, Layer, Array], Array]


class Dials(NamedTuple):
    """The parts of a `Spec` that may be traced, so that networks in one `vmap` can differ."""

    backbone_depth: Int[Array, ""] | int | None  # None runs every layer, with nothing to select.
    dropout: Float[Array, ""] | float
    tau_min: Float[Array, ""] | float
    tau_max: Float[Array, ""] | float

    @classmethod
    def of(cls, spec: Spec) -> "Dials":
        return cls(None, float(spec.dropout), float(spec.tau_min), float(spec.tau_max))


class Moment(NamedTuple):
    """A step's elapsed time and visibility, shaped to broadcast against the state."""

    dt: Float[Array, "*steps 1"]
    visible: Bool[Array, "*steps 1"] | None


def dense(name: str, layer: Layer, x: Float[Array, "*steps inputs"]) -> Float[Array, "*steps out"]:
    """The default affine map."""
    y = x @ layer["kernel"]
    return y + jnp.broadcast_to(layer["bias"], y.shape) if "bias" in layer else y


def unroll(
    spec: Spec,
    params: Params,
    x: Float[ArrayLike, "time features"],
    dt: Float[ArrayLike, " time"] | None = None,
    mask: Bool[ArrayLike, " time"] | None = None,
    state: Float[ArrayLike, " hidden"] | None = None,
    key: PRNGKeyArray | None = None,
    *,
    affine: Affine = dense,
) -> tuple[Float[Array, "time hidden"], Float[Array, " hidden"]]:
    """Runs one sequence; use `jax.vmap` for a batch.

    Args:
        spec: The network's description.
        params: Its weights.
        x: The inputs.
        dt: The time since the previous step, for each step or one value for all. Default: 1.
        mask: False where a step is hidden. There the state is held, and `x` and `dt` may be NaN.
        state: The state to go on from. Default: zeros.
        key: Turns dropout on, with one draw for the whole sequence.
        affine: Computes every affine map, as `affine(name, layer, inputs)`.

    Returns:
        The state after each step, and the last state.
    """
    _check_shapes(spec, x, dt, mask, state)
    x = jnp.asarray(x)
    dtype = jnp.result_type(x, params["input"]["kernel"])
    dials = Dials.of(spec)
    x, moments = hide(x, jnp.asarray(1 if dt is None else dt, dtype), mask)
    gains = dropout_gains(spec, dials.dropout, key if spec.dropout else None).astype(dtype)

    def advance(h: Array, inputs: tuple[Array, Moment]) -> tuple[Array, Array]:
        drive, moment = inputs

        def apply(name: str, z: Array) -> Array:
            y = affine(name, params[name], z)
            return y + drive if name == "recurrent" else y

        h = step(spec, dials, gains, apply, h, moment)
        return h, h

    # The inputs' share of the first layer needs no state, so it is one product for all steps.
    drive = affine("input", params["input"], x)
    state = jnp.zeros_like(drive, shape=spec.hidden_size) if state is None else state
    last, hidden = jax.lax.scan(advance, jnp.asarray(state, dtype), (drive, moments))
    return hidden, last


def hide(
    x: Float[Array, "*steps features"],
    dt: Float[Array, "*#steps"],
    mask: Bool[ArrayLike, "*steps"] | None,
) -> tuple[Float[Array, "*steps features"], Moment]:
    """Replaces hidden inputs before any use: a NaN that is only discarded poisons gradients."""
    dt = jnp.broadcast_to(dt, x.shape[:-1])[..., None]
    if mask is None:
        return x, Moment(dt, None)
    visible = jnp.asarray(mask, bool)[..., None]
    return jnp.where(visible, x, 0), Moment(jnp.where(visible, dt, 0), visible)


def step(
    spec: Spec,
    dials: Dials,
    gains: Float[Array, "depth *batch hidden"],
    apply: Callable[[str, Array], Array],
    h: Float[Array, "*batch hidden"],
    moment: Moment,
) -> Float[Array, "*batch hidden"]:
    """The next state. `apply(name, z)` is a layer's affine map; "recurrent" adds the input's."""
    z = gains[0] * jnp.tanh(0.666 * apply("recurrent", h))
    for i in range(1, spec.backbone_depth):
        deeper = gains[i] * jnp.tanh(0.666 * apply(f"backbone_{i}", z))
        z = (
            deeper
            if dials.backbone_depth is None
            else jnp.where(i < dials.backbone_depth, deeper, z)
        )
    heads = jnp.split(apply("heads", z), HEADS[spec.mode], axis=-1)
    updated = _UPDATES[spec.mode](h, moment.dt, dials, *heads)
    return updated if moment.visible is None else jnp.where(moment.visible, updated, h)


def readout(
    spec: Spec, params: Params, hidden: Float[Array, "*steps hidden"], *, affine: Affine = dense
) -> Float[Array, "*steps outputs"]:
    """Maps states linearly to outputs; the identity if the spec has no `output_size`."""
    return hidden if spec.output_size is None else affine("readout", params["readout"], hidden)


def _relax(h: Array, dt: Array, dials: Dials, u: Array, a: Array) -> Array:
    goal = jnp.tanh(u)
    tau = dials.tau_min + (dials.tau_max - dials.tau_min) * jax.nn.sigmoid(a)
    return goal + (h - goal) * jnp.exp(-dt / tau)


def _gate(h: Array, dt: Array, dials: Dials, u: Array, v: Array, a: Array, b: Array) -> Array:
    share = jax.nn.sigmoid(a * dt + b)
    return (1 - share) * jnp.tanh(u) + share * jnp.tanh(v)


_UPDATES: dict[str, Callable[..., Array]] = {"tau": _relax, "gated": _gate}


def dropout_gains(
    spec: Spec, rate: Float[Array, ""] | float, key: PRNGKeyArray | None
) -> Float[Array, "depth hidden"]:
    """The factor on each unit's tanh: LeCun's 1.7159, times the unit's dropout mask."""
    gains = jnp.full((spec.backbone_depth, spec.hidden_size), 1.7159)
    if key is None:
        return gains

    def draw(layer: Array) -> Float[Array, " hidden"]:
        # One 1-D draw a layer: its first values are the same however far it is padded.
        return jax.random.uniform(jax.random.fold_in(key, layer), (spec.hidden_size,))

    kept = jax.vmap(draw)(jnp.arange(spec.backbone_depth)) >= rate
    return jnp.where(kept, gains / (1 - rate), 0)


def _check_shapes(
    spec: Spec,
    x: ArrayLike,
    dt: ArrayLike | None,
    mask: ArrayLike | None,
    state: ArrayLike | None,
) -> None:
    shape = jnp.shape(x)
    if shape[1:] != (spec.input_size,):
        raise DataError(
            f"x must have shape [time, {spec.input_size}]; got {shape}. For a batch, use jax.vmap."
        )
    expected: list[tuple[str, ArrayLike | None, list[tuple[int, ...]]]] = [
        ("dt", dt, [shape[:1], ()]),
        ("mask", mask, [shape[:1]]),
        ("state", state, [(spec.hidden_size,)]),
    ]
    for name, value, allowed in expected:
        if value is not None and jnp.shape(value) not in allowed:
            raise DataError(f"{name} must have shape {allowed[0]}; got {jnp.shape(value)}.")
