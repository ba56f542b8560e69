"""The CfC as a family, in which any network is padded into a wider and deeper one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax import cfc, hyperparameters
from liquidjax.cfc import cell, layers, parameters, unrolling
from liquidjax.cfc.cell import TracedSpec
from liquidjax.cfc.layers import Size
from liquidjax.cfc.parameters import Params
from liquidjax.cfc.spec import HEADS
from liquidjax.errors import warn
from liquidjax.networks.cfc_gradient import Conditions, states
from liquidjax.networks.family import Family, Steps


class MemberShape(NamedTuple):
    """A member's true sizes and constants."""

    hidden_size: Size
    backbone_size: Size
    traced: TracedSpec
    input_size: Size | None = None  # Only a later layer of a stack has padded inputs.


@dataclasses.dataclass(frozen=True)
class CfC(Family[cfc.Spec]):
    """The dense CfCs of one mode and activation.

    An envelope can also hold those of other activations, and of any other mode but "pure".
    """

    mode: str = "tau"
    activation: str = "lecun_tanh"
    mixed_memory: bool = False

    name = "cfc"
    hyperparameters = hyperparameters.of("cfc")

    def __post_init__(self) -> None:
        self.spec({"hidden_size": 1}, 1, 1)  # The spec checks the form.

    @property
    def cell_form(self) -> dict[str, Any]:
        return {"cell": self.name, **self.variant}

    @property
    def variant(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("mode", "activation", "mixed_memory")}

    def spec(self, values: Mapping[str, Any], inputs: int, outputs: int) -> cfc.Spec:
        return cfc.Spec(input_size=inputs, output_size=outputs, **values, **self.variant)

    def init(self, key: PRNGKeyArray, spec: cfc.Spec, shape: MemberShape) -> Params:
        hidden, width, traced, inputs = shape

        def draw(mode: str) -> Params:
            own = dataclasses.replace(spec, mode=mode)
            params = parameters.init_padded(key, own, hidden, traced.backbone_depth, width, inputs)
            return jax.tree.map(functools.partial(_spread, HEADS[mode]), params, self.shapes(spec))

        return cell.chosen(traced.modes or {spec.mode: True}, draw)

    def unroll(
        self,
        spec: cfc.Spec,
        params: Params,
        shape: MemberShape,
        x: Float[Array, "time tile features"],
        dt: Array | None,
        mask: Array | None,
        keys: Array | None,
    ) -> Float[Array, "time tile state"]:
        x, timings = cell.hide(x, jnp.ones(()) if dt is None else dt, mask)
        draw = functools.partial(cell.dropout_gains, spec, shape.traced.dropout)
        gains = draw(None)[:, None] if keys is None else jax.vmap(draw, out_axes=1)(keys)
        recurrent = {name: params[name] for name in params if name != "readout"}
        return states(spec, recurrent, x, Conditions(shape.traced, gains, timings))

    def readout(self, spec: cfc.Spec, params: Params, states: Array) -> Array:
        return cfc.readout(spec, params, cell.output(spec, states))

    def scan(
        self, spec: cfc.Spec, params: Params, shape: MemberShape, state: Array, steps: Steps
    ) -> tuple[Array, Array]:
        state, (hidden, _) = unrolling.scan(spec, shape.traced, params, *steps, state)
        return cfc.readout(spec, params, hidden), state

    def input_weights(self, spec: cfc.Spec) -> dict[str, dict[str, bool]]:
        return {
            name: {part: name in cell.INPUT_LAYERS.values() and part == "kernel" for part in layer}
            for name, layer in layers.shapes(spec).items()
        }

    def time_constant(self, spec: cfc.Spec) -> float:
        return spec.tau_max if spec.mode == "tau" else 0.0

    def shapes(self, spec: cfc.Spec) -> dict[str, Any]:
        dtype = jax.dtypes.canonicalize_dtype(float)
        return {
            name: {part: jax.ShapeDtypeStruct(shape, dtype) for part, shape in layer.items()}
            for name, layer in layers.shapes(spec).items()
        }

    def from_json(self, record: Mapping[str, Any]) -> cfc.Spec:
        return cfc.Spec(**record)

    def kind(self, spec: cfc.Spec) -> Hashable:
        # A network without a backbone has other layers, so it cannot be padded into one with.
        return spec.backbone_depth > 0

    def envelope(self, specs: Sequence[cfc.Spec], round_up: Callable[[int], int]) -> cfc.Spec:
        hidden, width = map(round_up, np.max(list(map(self.widths, specs)), axis=0).tolist())
        depth = max(spec.backbone_depth for spec in specs)
        sizes = {"hidden_size": hidden, "backbone_depth": depth}
        sizes |= {"backbone_width": width} if depth and width != hidden else {}
        envelope = self.spec(sizes, specs[0].input_size, specs[0].output_size or 0)
        mode = max((spec.mode for spec in specs), key=HEADS.__getitem__)
        return dataclasses.replace(envelope, mode=mode, activation=specs[0].activation)

    def traced(self, envelope: cfc.Spec, specs: Sequence[cfc.Spec]) -> list[MemberShape]:
        skips_layers = any(spec.backbone_depth < envelope.backbone_depth for spec in specs)
        pads_inputs = any(spec.input_size < envelope.input_size for spec in specs)
        modes = sorted({spec.mode for spec in (envelope, *specs)})
        activations = sorted({spec.activation for spec in (envelope, *specs)})

        def shape(spec: cfc.Spec) -> MemberShape:
            traced = TracedSpec.of(spec)._replace(
                backbone_depth=spec.backbone_depth if skips_layers else None,
                modes=_options(modes, spec.mode),
                activations=_options(activations, spec.activation),
            )
            return MemberShape(*self.widths(spec), traced, spec.input_size if pads_inputs else None)

        return list(map(shape, specs))

    def sizes(self, envelope: cfc.Spec, shape: MemberShape) -> dict[str, dict[str, Size]]:
        def count(mode: str) -> dict[str, dict[str, Size]]:
            own = dataclasses.replace(envelope, mode=mode)
            true = layers.shapes(own, shape.hidden_size, shape.backbone_size, shape.input_size)
            return jax.tree.map(math.prod, true, is_leaf=lambda node: isinstance(node, tuple))

        return cell.chosen(shape.traced.modes or {envelope.mode: True}, count)

    def trim(self, params: Params, spec: cfc.Spec) -> Params:
        return parameters.trim(params, spec)

    def widths(self, spec: cfc.Spec) -> tuple[int, int]:
        return spec.hidden_size, spec.backbone_size

    def size(self, spec: cfc.Spec) -> int:
        return parameters.size(spec)

    def step_floats(self, spec: cfc.Spec) -> int:
        # Every layer's input, output and output gradient, and their transposes.
        units = sum(int(layer.blocks * layer.outputs) for layer in layers.layouts(spec).values())
        return 2 * spec.input_size + 4 * units

    def unused(self, values: Mapping[str, Any]) -> Collection[str]:
        names = ["time_scale"] if self.mode == "tau" else ["tau_min", "tau_max", "dt_zero"]
        of_backbone = ["dropout", "backbone_width", "activation"]
        return names + ([] if values.get("backbone_depth", 1) else of_backbone)

    def check_dt(self, values: Sequence[Mapping[str, Any]], typical: float) -> None:
        if self.mode == "tau" and typical > 10 * (tau_max := min(v["tau_max"] for v in values)):
            warn(
                f"The median dt is {typical:g}, far above tau_max ({tau_max:g}), so the time"
                " constants have no effect. Raise tau_max, or make dt about 1 (for bars, use longer"
                " ones)."
            )


def _options(names: Sequence[str], own: str) -> cell.Options | None:
    return {name: name == own for name in names} if len(names) > 1 else None


def _spread(heads: int, array: Array, wanted: jax.ShapeDtypeStruct) -> Array:
    """Fits a mode's `heads` to an envelope that has more, by padding each as if it were wider."""
    if array.shape == wanted.shape:
        return array
    blocks = jnp.split(array, heads, axis=-1)
    zeros = jnp.zeros((*array.shape[:-1], (wanted.shape[-1] - array.shape[-1]) // heads))
    return jnp.concatenate([part for block in blocks for part in (block, zeros)], axis=-1)
