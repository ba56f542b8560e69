"""One step of a CfC: mixed memory, then each cell's backbone and update."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from liquidjax.cfc import equations
from liquidjax.cfc.equations import ACTIVATIONS, Gates, Units
from liquidjax.cfc.layers import in_cell
from liquidjax.cfc.parameters import Layer, Params
from liquidjax.cfc.spec import HEADS, Spec

# (a layer's name, its weights, inputs [..., in]) -> outputs [..., out]
Affine = Callable[[str, Layer, Array], Array]
# (a layer's name, inputs) -> outputs, to which the layer's input projection, if any, has been added
Apply = Callable[[str, Array], Array]
State = Float[Array, "*steps state"]

# The layers that read the state, and the layer whose map of `x` is added to each.
INPUT_LAYERS = {"recurrent": "input", "memory": "memory_input"}


class TracedSpec(NamedTuple):
    """The parts of a `Spec` that may be traced, so that networks in one `vmap` can differ."""

    backbone_depth: Int[Array, ""] | int | None  # None runs every layer, with nothing to select.
    dropout: Float[Array, ""] | float
    tau_min: Float[Array, ""] | float
    tau_max: Float[Array, ""] | float
    dt_zero: Float[Array, ""] | float
    time_scale: Float[Array, ""] | float

    @classmethod
    def of(cls, spec: Spec) -> "TracedSpec":
        return cls(None, *(float(getattr(spec, name)) for name in cls._fields[1:]))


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


def step(
    spec: Spec,
    traced: TracedSpec,
    gains: Float[Array, "depth *batch width"],
    apply: Apply,
    state: State,
    timing: StepTiming,
) -> tuple[State, list[Gates]]:
    """The next state, and the gates of each cell in the series."""
    h, memory = state, list[Units]()
    if spec.mixed_memory:
        h, c = jnp.split(state, 2, axis=-1)
        h, *memory = equations.remember(c, apply("memory", h))

    is_tau = spec.mode == "tau"
    nonzero = jnp.where(timing.dt < traced.dt_zero / 1000, traced.dt_zero, timing.dt)
    dt = nonzero if is_tau else timing.dt / traced.time_scale
    units, gates = list[Units](), []
    for i, own in enumerate(_by_cell(spec, h)):
        maps = apply(in_cell("recurrent", i), own)
        if i:
            maps += apply(in_cell("input", i), units[-1])
        if spec.backbone_depth:
            maps = apply("heads", _backbone(spec, traced, gains, apply, maps))
        heads = jnp.split(maps, HEADS[spec.mode], axis=-1)
        match spec.mode:
            case "tau":
                own, gate = equations.relax(own, dt, traced.tau_min, traced.tau_max, *heads)
            case "gated":
                own, gate = equations.gated(dt, *heads)
            case "no_gate":
                own, gate = equations.no_gate(dt, *heads)
            case "pure":
                level, leak = (apply(in_cell(name, i), own) for name in ("level", "leak"))
                own, gate = equations.pure(dt, level, leak, *heads)
        units.append(own)
        unit = 1 if is_tau else traced.time_scale
        gates.append(gate._replace(time_constant=unit * gate.time_constant))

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
    first: Array,
) -> Float[Array, "*batch width"]:
    activate, depth = ACTIVATIONS[spec.activation].function, traced.backbone_depth
    z = gains[0] * activate(first)
    for i in range(1, spec.backbone_depth):
        deeper = gains[i] * activate(apply(f"backbone_{i}", z))
        z = deeper if depth is None else jnp.where(i < depth, deeper, z)
    return z
