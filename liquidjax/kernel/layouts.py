"""Each cell as the kernel takes it: its constants, and which tensors make up each of its layers.

A cell's header says what its layers are, and in what order.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from liquidjax import cfc
from liquidjax.cells import grud, ssm
from liquidjax.cells.cell import is_built_in
from liquidjax.cfc import layers as cfc_layers
from liquidjax.cfc.cell import INPUT_LAYERS
from liquidjax.cfc.equations import ACTIVATIONS
from liquidjax.kernel.structs import CellSpec
from liquidjax.networks import CfC, Family, Recurrent, Stack
from liquidjax.networks.recurrent import CellSpec as RecurrentSpec

# In the order of the enums in equations.h.
_MODES = ("tau", "gated", "no_gate", "pure")
_ACTIVATIONS = ("lecun_tanh", "silu", "relu", "tanh", "gelu")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor starts in the flat weights, and its shape. A vector is one row."""

    start: int
    rows: int
    columns: int
    is_shrunk: bool = False  # By `input_l1`.


Tensors = Mapping[str, Mapping[str, Tensor]]  # Shaped as one cell's weights.


class Layer(NamedTuple):
    """One affine map. The tensors of each list lie side by side.

    Attributes:
        features: The kernels that read the cell's input.
        inputs: Those that read other numbers, with a list for each vector of those.
        biases: Those of its last outputs, which need not be all of them.
        pulled: How many of its first features the cell itself needs a gradient by.
    """

    features: Sequence[Tensor] = ()
    inputs: Sequence[Sequence[Tensor]] = ()
    biases: Sequence[Tensor] = ()
    pulled: int = 0


class Layout(NamedTuple):
    """One cell."""

    spec: CellSpec
    layers: list[Layer]


def has_layout(family: Family) -> bool:
    """Whether the kernel has the cell of this family."""
    if isinstance(family, Stack):
        return has_layout(family.base)
    if isinstance(family, Recurrent):
        return is_built_in(family.cell) and family.name in _RECURRENT
    return isinstance(family, CfC)


def cells_of(family: Family, spec: Any, tensors: Any, dtype: np.dtype) -> list[Layout]:
    """A network's cells, in series. `tensors` is shaped as its weights."""
    if isinstance(family, Stack):
        each = spec.layers.items()
        return [cells_of(family.base, layer, tensors[name], dtype)[0] for name, layer in each]
    if isinstance(family, Recurrent):
        return [_RECURRENT[family.name](spec, tensors["cell"], dtype)]
    return [_cfc(spec, tensors)]


def readout_of(family: Family, spec: Any, tensors: Any) -> Layer:
    last = tensors[list(spec.layers)[-1]] if isinstance(family, Stack) else tensors
    return _dense(last, "readout")


def _kernels(tensors: Tensors, names: str) -> list[Tensor]:
    return [tensors[name]["kernel"] for name in names.split()]


def _biases(tensors: Tensors, names: str) -> list[Tensor]:
    return [tensors[name]["bias"] for name in names.split()]


def _dense(tensors: Tensors, name: str) -> Layer:
    inputs = [_kernels(tensors, name)] if "kernel" in tensors[name] else []
    return Layer(inputs=inputs, biases=_biases(tensors, name))


def _joined(tensors: Tensors, of_x: str, of_h: str, biased: str) -> Layer:
    """A map of `[x, h]`."""
    return Layer(_kernels(tensors, of_x), [_kernels(tensors, of_h)], _biases(tensors, biased))


def _cfc(spec: cfc.Spec, tensors: Tensors) -> Layout:
    def layer(name: str) -> Layer:
        of_x = INPUT_LAYERS.get(name)
        return _joined(tensors, of_x, name, biased=of_x) if of_x else _dense(tensors, name)

    own = CellSpec(
        kind=CellSpec.CFC,
        features=spec.input_size,
        hidden=spec.hidden_size,
        dropout=spec.dropout,
        dt_zero=spec.dt_zero if spec.mode == "tau" else 0,
        time_scale=1 if spec.mode == "tau" else spec.time_scale,
        mode=_MODES.index(spec.mode),
        activation=_ACTIVATIONS.index(spec.activation),
        depth=spec.backbone_depth,
        width=spec.backbone_size,
        has_memory=spec.mixed_memory,
        gain=ACTIVATIONS[spec.activation].gain,
        tau_min=spec.tau_min,
        tau_max=spec.tau_max,
    )
    others = {*INPUT_LAYERS.values(), "readout"}
    return Layout(own, [layer(name) for name in cfc_layers.layouts(spec) if name not in others])


def _cell_spec(kind: int, spec: RecurrentSpec, **own: Any) -> CellSpec:
    usual = {"features": spec.input_size, "time_scale": 1.0} | dict(spec.constants)
    return CellSpec(kind=kind, hidden=spec.hidden_size, dropout=spec.dropout, **usual | own)


def _gru(spec: RecurrentSpec, tensors: Tensors, dtype: np.dtype) -> Layout:
    of_x = Layer(features=_kernels(tensors, "ir iz in"), biases=_biases(tensors, "ir iz in"))
    of_h = Layer(inputs=[_kernels(tensors, "hr hz hn")], biases=_biases(tensors, "hn"))
    return Layout(_cell_spec(CellSpec.GRU, spec), [of_x, of_h])


def _lstm(spec: RecurrentSpec, tensors: Tensors, dtype: np.dtype) -> Layout:
    gates = _joined(tensors, "ig ii if io", "hg hi hf ho", biased="hg hi hf ho")
    return Layout(_cell_spec(CellSpec.LSTM, spec), [gates])


def _gru_d(spec: RecurrentSpec, tensors: Tensors, dtype: np.dtype) -> Layout:
    channels: Any = grud.layout_of(spec.cell)
    features, gappy = channels.features(spec.input_size), channels.gappy
    layers = [
        _dense(tensors, "state_decay"),
        _joined(tensors, "ir iz", "hr hz", biased="ir iz")._replace(pulled=gappy),
        _joined(tensors, "in", "hn", biased="in")._replace(pulled=gappy),
    ]
    if gappy:
        layers += [Layer(biases=[tensors["input_decay"][part]]) for part in ("rate", "bias")]
    return Layout(_cell_spec(CellSpec.GRU_D, spec, features=features, gappy=gappy), layers)


def _state_space(spec: RecurrentSpec, tensors: Tensors, dtype: np.dtype) -> Layout:
    of_modes = [_kernels(tensors, "c_real"), _kernels(tensors, "c_imag")]
    layers = [
        Layer(features=_kernels(tensors, "b_real b_imag")),
        Layer(_kernels(tensors, "d"), of_modes, _biases(tensors, "d")),
        _dense(tensors, "gate"),
        *(Layer(biases=[tensors["modes"][part]]) for part in ssm.DEPARTURES),
    ]
    first_modes = np.array(ssm.first_modes(spec.hidden_size), dtype)
    return Layout(_cell_spec(CellSpec.STATE_SPACE, spec, first_modes=first_modes), layers)


_RECURRENT: dict[str, Callable[[RecurrentSpec, Tensors, np.dtype], Layout]] = {
    "gru": _gru,
    "lstm": _lstm,
    "grud": _gru_d,
    "ssm": _state_space,
}
