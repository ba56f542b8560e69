"""One step of a CfC: mixed memory, then each cell's backbone and update."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from liquidjax.cfc import equations
from liquidjax.cfc.equations import ACTIVATIONS, Gates, Units
from liquidjax.cfc.layers import in_cell
from liquidjax.cfc.parameters import Layer, Params
from liquidjax.cfc.spec import HEADS, Spec

# (a layer's name, its weights, inputs [..., in]) -> outputs [..., out]
Affine = Callable[[str, Layer, Array], Array]
# (a layer's name, inputs) -> outputs, to which the layer's input projection, if any, has been added
Apply = Callable[[str, Array], Array]
# (a name, a function that works element by element, its arguments, has_aux=) -> what it returns
Pointwise = Callable[..., Any]
State = Float[Array, "*steps state"]
Options = dict[str, Bool[Array, ""] | bool]  # Each that a batch has, and whether it is this one's.

# The layers that read the state, and the layer whose map of `x` is added to each.
INPUT_LAYERS = {"recurrent": "input", "memory": "memory_input"}
_UPDATES: dict[str, Callable[..., tuple[Units, Gates]]] = {
    "gated": equations.gated,
    "no_gate": equations.no_gate,
    "pure": equations.pure,
}


class TracedSpec(NamedTuple):
    """The parts of a `Spec` that may be traced, so that networks in one `vmap` can differ."""

    backbone_depth: Int[Array, ""] | int | None  # None runs every layer, with nothing to select.
    dropout: Float[Array, ""] | float
    tau_min: Float[Array, ""] | float
    tau_max: Float[Array, ""] | float
    dt_zero: Float[Array, ""] | float
    time_scale: Float[Array, ""] | float
    modes: Options | None = None  # None takes the spec's, as it does for the activation.
    activations: Options | None = None

    @classmethod
    def of(cls, spec: Spec) -> "TracedSpec":
        numbers = [name for name in cls._fields[1:] if name not in cls._field_defaults]
        return cls(None, *(float(getattr(spec, name)) for name in numbers))  # type: ignore[arg-type]


class StepTiming(NamedTuple):
    """A step's elapsed time and visibility, shaped to broadcast against the state."""

    dt: Float[Array, "*steps 1"]
    visible: Bool[Array, "*steps 1"] | None


def dense(name: str, layer: Layer, x: Float[Array, "*steps inputs"]) -> Float[Array, "*steps out"]:
    """The default affine map. A layer without a kernel is a constant."""
    if "kernel" not in layer:
        return jnp.broadcast_to(layer["bias"], (*x.shape[:-1], len(layer["bias"])))
    y = x @ layer["kernel"]
    return y + jnp.broadcast_to(layer["bias"], y.shape) if "bias" in layer else y


def hide(
    x: Float[Array, "*steps features"],
    dt: Float[Array, "*#steps"],
    mask: Bool[ArrayLike, "*steps"] | None,
) -> tuple[Float[Array, "*steps features"], StepTiming]:
    """Replaces hidden inputs before any use: a NaN that is only discarded poisons gradients."""
    dt = jnp.broadcast_to(dt, x.shape[:-1])[..., None]
    if mask is None:
        return x, StepTiming(dt, None)
    visible = jnp.asarray(mask, bool)[..., None]
    return jnp.where(visible, x, 0), StepTiming(jnp.where(visible, dt, 0), visible)


def input_projections(
    params: Params, x: Float[Array, "*steps features"], affine: Affine = dense
) -> dict[str, Float[Array, "*steps out"]]:
    """The inputs' share of each recurrent layer. It needs no state, so all steps are one map."""
    present = {recurrent: name for recurrent, name in INPUT_LAYERS.items() if name in params}
    return {recurrent: affine(name, params[name], x) for recurrent, name in present.items()}


def chosen(options: Options, compute: Callable[[str], PyTree]) -> PyTree:
    """What `compute` gives for the option that is true. It is computed for every one."""
    first, *others = options
    result = compute(first)
    for name in others:
        result = jax.tree.map(functools.partial(jnp.where, options[name]), compute(name), result)
    return result


def _call(name: str, function: Callable, *arguments: PyTree, has_aux: bool = False) -> Any:
    return function(*arguments)


def step(
    spec: Spec,
    traced: TracedSpec,
    gains: Float[Array, "depth *batch width"],
    apply: Apply,
    state: State,
    timing: StepTiming,
    pointwise: Pointwise = _call,
) -> tuple[State, list[Gates]]:
    """The next state, and the gates of each cell in the series.

    All that is not linear goes through `pointwise`, so that a gradient can put slopes in its place.
    """
    h, memory = state, list[Units]()
    if spec.mixed_memory:
        h, c = jnp.split(state, 2, axis=-1)
        *writing, read = jnp.split(apply("memory", h), 4, axis=-1)
        memory.append(pointwise("remember", equations.remember, c, *writing))
        h = pointwise("recall", equations.recall, *memory, read)

    modes = traced.modes or {spec.mode: True}

    def update(own: Units | None, maps: list[Units]) -> tuple[Units, Gates]:
        return chosen(modes, lambda mode: _update(mode, traced, timing.dt, own, maps))

    units, gates = list[Units](), []
    for i, own in enumerate(_by_cell(spec, h)):
        maps = apply(in_cell("recurrent", i), own)
        if i:
            maps += apply(in_cell("input", i), units[-1])
        if spec.backbone_depth:
            maps = apply("heads", _backbone(spec, traced, gains, apply, pointwise, maps))
        heads = jnp.split(maps, HEADS[spec.mode], axis=-1)
        if spec.mode == "pure":
            heads = [apply(in_cell(name, i), own) for name in ("level", "leak")] + heads
        relaxing = own if "tau" in modes else None  # No other update reads the state itself.
        own, gate = pointwise(in_cell("update", i), update, relaxing, heads, has_aux=True)
        units.append(own)
        gates.append(gate)

    updated = jnp.concatenate(units + memory, axis=-1)
    return updated if timing.visible is None else jnp.where(timing.visible, updated, state), gates


def output(spec: Spec, state: State) -> Units:
    """The part of the state that is read out: the last cell's units."""
    return state[..., spec.hidden_size - spec.layer_sizes[-1] : spec.hidden_size]


def dropout_gains(
    spec: Spec, rate: Float[Array, ""] | float, key: PRNGKeyArray | None
) -> Float[Array, "depth width"]:
    """The factor on each backbone unit: its activation's gain, times its dropout mask."""
    gains = jnp.full((spec.backbone_depth, spec.backbone_size), ACTIVATIONS[spec.activation].gain)
    if key is None or not spec.backbone_depth:
        return gains

    def draw(layer: Array) -> Float[Array, " width"]:
        # One 1-D draw a layer: its first values are the same however far it is padded.
        return jax.random.uniform(jax.random.fold_in(key, layer), (spec.backbone_size,))

    kept = jax.vmap(draw)(jnp.arange(spec.backbone_depth)) >= rate
    return jnp.where(kept, gains / (1 - rate), 0)


def _by_cell(spec: Spec, h: Units) -> list[Units]:
    ends = list(itertools.accumulate(spec.layer_sizes))[:-1]
    return jnp.split(h, ends, axis=-1) if ends else [h]


def _backbone(
    spec: Spec,
    traced: TracedSpec,
    gains: Float[Array, "depth *batch width"],
    apply: Apply,
    pointwise: Pointwise,
    first: Array,
) -> Float[Array, "*batch width"]:
    def activated(layer: int, y: Array) -> Array:
        return pointwise(f"activation_{layer}", lambda y: gains[layer] * activate(y), y)

    activate, depth = functools.partial(_activate, spec, traced), traced.backbone_depth
    z = activated(0, first)
    for i in range(1, spec.backbone_depth):
        deeper = activated(i, apply(f"backbone_{i}", z))
        z = deeper if depth is None else jnp.where(i < depth, deeper, z)
    return z


def _activate(spec: Spec, traced: TracedSpec, y: Array) -> Array:
    """Without the gain of the spec's activation, which rides on the dropout mask."""
    usual = ACTIVATIONS[spec.activation]
    if traced.activations is None:
        return usual.function(y)

    def activation(name: str) -> Array:
        return ACTIVATIONS[name].gain / usual.gain * ACTIVATIONS[name].function(y)

    return chosen(traced.activations, activation)


def _update(
    mode: str, traced: TracedSpec, dt: Array, own: Any, maps: list[Units]
) -> tuple[Units, Gates]:
    """A cell's next units, from its `own` and from the maps that the equations take."""
    if mode == "tau":
        u, a = maps[0], maps[len(maps) // 2]  # Among a gated batch's four, they are in its u and a.
        dt = jnp.where(dt < traced.dt_zero / 1000, traced.dt_zero, dt)
        return equations.relax(own, dt, traced.tau_min, traced.tau_max, u, a)
    units, gates = _UPDATES[mode](dt / traced.time_scale, *maps)
    return units, gates._replace(time_constant=traced.time_scale * gates.time_constant)
