"""A CfC over one sequence and, for the Flax modules, over any batch axes."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from liquidjax.cfc import cell
from liquidjax.cfc.cell import Affine, State, StepTiming, TracedSpec, dense
from liquidjax.cfc.equations import Gates
from liquidjax.cfc.layers import shapes
from liquidjax.cfc.parameters import Params, connected
from liquidjax.cfc.spec import Spec
from liquidjax.errors import ConfigError, DataError, warn


def unroll(
    spec: Spec,
    params: Params,
    x: Float[ArrayLike, "time features"],
    dt: Float[ArrayLike, " time"] | None = None,
    mask: Bool[ArrayLike, " time"] | None = None,
    state: Float[ArrayLike, " state"] | None = None,
    key: PRNGKeyArray | None = None,
    *,
    affine: Affine = dense,
) -> tuple[Float[Array, "time hidden"], Float[Array, " state"]]:
    """Runs one sequence; use `jax.vmap` for a batch.

    Args:
        spec: The network's description.
        params: Its weights.
        x: The inputs.
        dt: The time since the previous step, for each step or one value for all. Default: 1.
        mask: False where a step is hidden. There the state is held, and `x` and `dt` may be NaN.
        state: The state to go on from, `[spec.state_size]`. Default: zeros.
        key: Turns dropout on, with one draw for the whole sequence.
        affine: Computes every affine map, as `affine(name, layer, inputs)`.

    Returns:
        The units after each step (with a wiring, those of its last layer), and the last state.

    Examples:
        >>> spec = cfc.Spec(input_size=3, hidden_size=8, output_size=1)
        >>> params = cfc.init(jax.random.key(0), spec)
        >>> hidden, state = cfc.unroll(spec, params, np.ones((20, 3)), dt=0.5)
        >>> cfc.readout(spec, params, hidden).shape
        (20, 1)
    """
    last, (hidden, _) = scan(spec, TracedSpec.of(spec), params, x, dt, mask, state, key, affine)
    return hidden, last


def gates(
    spec: Spec,
    params: Params,
    x: Float[ArrayLike, "time features"],
    dt: Float[ArrayLike, " time"] | None = None,
    mask: Bool[ArrayLike, " time"] | None = None,
    state: Float[ArrayLike, " state"] | None = None,
    *,
    affine: Affine = dense,
) -> Gates:
    """Shows how each unit responds to time, at each step of `unroll`.

    Args:
        spec, params, x, dt, mask, state, affine: As for `unroll`.

    Returns:
        Every unit's `time_constant` and `gate`, each `[time, hidden_size]`. They are NaN where a
        step is hidden.
    """
    traced = TracedSpec.of(spec)
    _, (_, by_cell) = scan(spec, traced, params, x, dt, mask, state, None, affine, keeps_gates=True)
    visible = True if mask is None else jnp.asarray(mask, bool)[:, None]
    return jax.tree.map(lambda *parts: jnp.where(visible, jnp.hstack(parts), jnp.nan), *by_cell)


def readout(
    spec: Spec, params: Params, hidden: Float[Array, "*steps hidden"], *, affine: Affine = dense
) -> Float[Array, "*steps outputs"]:
    """Maps states linearly to outputs.

    Args:
        spec, params, affine: As for `unroll`.
        hidden: The units that `unroll` returns, with any leading axes.

    Returns:
        The outputs, or `hidden` itself if the spec has no `output_size`.
    """
    return hidden if spec.output_size is None else affine("readout", params["readout"], hidden)


def refuse_pair(spec: Spec, state: object) -> None:
    if spec.mixed_memory and isinstance(state, tuple) and len(state) == 2:
        raise DataError("The state is one array. For mixed memory's (h, c), concatenate them.")


def scan(
    spec: Spec,
    traced: TracedSpec,
    params: Params,
    x: ArrayLike,
    dt: ArrayLike | None,
    mask: ArrayLike | None,
    state: ArrayLike | None,
    key: PRNGKeyArray | None = None,
    affine: Affine = dense,
    keeps_gates: bool = False,
) -> tuple[State, tuple[Float[Array, "time hidden"], list[Gates]]]:
    """`unroll`, with the constants of `traced` in place of the spec's own."""
    _check_shapes(spec, x, dt, mask, state)
    if affine is dense:  # Another map may keep its weights in another form.
        _check_layers(spec, params)
    x, params = jnp.asarray(x), connected(spec, params)
    dtype = jnp.result_type(x, params["input"]["kernel"])
    x, timings = cell.hide(x, jnp.asarray(1 if dt is None else dt, dtype), mask)
    gains = cell.dropout_gains(spec, traced.dropout, key if spec.dropout else None).astype(dtype)

    def advance(state: State, inputs: tuple[dict[str, Array], StepTiming]) -> tuple[State, tuple]:
        projections, timing = inputs

        def apply(name: str, z: Array) -> Array:
            y = (affine if "kernel" in params[name] else dense)(name, params[name], z)
            return y + projections[name] if name in projections else y

        state, gates = cell.step(spec, traced, gains, apply, state, timing)
        return state, (cell.output(spec, state), gates if keeps_gates else [])

    projections = cell.input_projections(params, x, affine)
    if state is None:  # Made like a computed array, so that it works inside `shard_map`.
        state = jnp.zeros_like(projections["recurrent"], shape=spec.state_size)
    return jax.lax.scan(advance, jnp.asarray(state, dtype), (projections, timings))


def _check_layers(spec: Spec, params: Params) -> None:
    """Layers that are not the cell's, such as a head's, may be beside its own."""
    wanted, remedy = shapes(spec), "Use the spec that these weights were made with."
    for name in [name for name in wanted if name != "readout"]:
        if name not in params:
            raise ConfigError(f"params has {list(params)}, and this spec {list(wanted)}. {remedy}")
        kernel = wanted[name].get("kernel")
        if kernel and (found := jnp.shape(params[name]["kernel"])) != kernel:
            raise ConfigError(
                f"The kernel of {name} is {found}, and this spec's {kernel}. {remedy}"
            )
    optional = ("backbone_", "heads", "memory", "level", "leak")
    if unused := [name for name in params if name.startswith(optional) and name not in wanted]:
        warn(f"This spec has no use for the layers {', '.join(unused)}. {remedy}")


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
    refuse_pair(spec, state)
    expected: list[tuple[str, ArrayLike | None, list[tuple[int, ...]]]] = [
        ("dt", dt, [shape[:1], ()]),
        ("mask", mask, [shape[:1]]),
        ("state", state, [(spec.state_size,)]),
    ]
    for name, value, allowed in expected:
        if value is not None and jnp.shape(value) not in allowed:
            raise DataError(f"{name} must have shape {allowed[0]}; got {jnp.shape(value)}.")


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
