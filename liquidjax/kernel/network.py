"""One dense CfC at its true size, as the kernel trains it."""

import ctypes
import itertools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from liquidjax import cfc
from liquidjax.cfc import cell, layers
from liquidjax.cfc.equations import ACTIVATIONS
from liquidjax.kernel import library, structs
from liquidjax.kernel.structs import Size, address

# In the order of the enums in equations.h.
_MODES = ("tau", "gated", "no_gate", "pure")
_ACTIVATIONS = ("lecun_tanh", "silu", "relu", "tanh", "gelu")

Flat = Float[np.ndarray, " n"]  # The weights, in the order of `cfc.flatten`.


class FusedNetwork:
    """A dense CfC as the kernel takes it.

    Attributes:
        shapes: Of the weights.
        tensor_ends: Where each tensor ends in the flat weights.
    """

    def __init__(self, spec: cfc.Spec, dtype: np.dtype, is_pooled: bool = False) -> None:
        self.dtype, self._library, self._layouts = dtype, library.load(dtype), layers.layouts(spec)
        shapes = layers.shapes(spec)
        self.shapes = {
            name: {part: jax.ShapeDtypeStruct(shape, dtype) for part, shape in layer.items()}
            for name, layer in shapes.items()
        }
        tensors = sorted((name, part) for name in shapes for part in shapes[name])
        edges = [0, *itertools.accumulate(math.prod(shapes[name][part]) for name, part in tensors)]
        self._places = dict(
            zip(tensors, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)
        )
        self.tensor_ends = np.array(edges[1:], np.int64)
        maps = [self._layer(name) for name in shapes if name not in cell.INPUT_LAYERS.values()]
        self._spec = structs.Spec(
            mode=_MODES.index(spec.mode),
            activation=_ACTIVATIONS.index(spec.activation),
            features=spec.input_size,
            hidden=spec.hidden_size,
            depth=spec.backbone_depth,
            width=spec.backbone_size,
            has_memory=spec.mixed_memory,
            is_pooled=is_pooled,
            gain=ACTIVATIONS[spec.activation].gain,
            dropout=spec.dropout,
            tau_min=spec.tau_min,
            tau_max=spec.tau_max,
            dt_zero=spec.dt_zero if spec.mode == "tau" else 0,
            time_scale=1 if spec.mode == "tau" else spec.time_scale,
            layer_count=len(maps),
            layers=np.array(maps, np.int64),
        )

    def init(self, seed: int) -> Flat:
        """What `cfc.init` draws from `jax.random.key(seed)`, with nothing for XLA to compile."""
        params = np.empty(self.tensor_ends[-1], self.dtype)
        for (name, part), place in self._places.items():
            layout = self._layouts[name]
            if part == "bias":
                params[place] = layout.bias
                continue
            blocks = [self._uniform(seed, name, block) for block in range(layout.blocks)]
            bound = np.sqrt(self.dtype.type(3 / layout.fan_in))
            params[place] = (bound * (2 * np.hstack(blocks) - 1)).ravel()
        return params

    def train(
        self, work: structs.Work, epoch: structs.Epoch, rule: structs.Rule, state: structs.State
    ) -> structs.Totals:
        """Changes `state` and its arrays in place."""
        return self._call("train", *map(ctypes.byref, (work, epoch, rule, state)))

    def validate(
        self, work: structs.Work, params: Flat, outputs: Float[np.ndarray, "targets outputs"] | None
    ) -> structs.Totals:
        return self._call("validate", ctypes.byref(work), address(params), address(outputs))

    def _call(self, name: str, *arguments: object) -> structs.Totals:
        totals, function = structs.Totals(), getattr(self._library, name)
        function.restype = ctypes.c_bool
        if not function(ctypes.byref(self._spec), *arguments, ctypes.byref(totals)):
            raise MemoryError
        return totals

    def _layer(self, name: str) -> list[Any]:
        """A `LayerSpec`. A layer that reads the state is joined with the one that reads x."""
        of_x, layout = cell.INPUT_LAYERS.get(name), self._layouts[name]
        features = self._layouts[of_x].inputs if of_x else 0
        tensors = (of_x or name, "bias"), (of_x or name, "kernel"), (name, "kernel")
        starts = [self._places.get(tensor, slice(0, 0)).start for tensor in tensors]
        return [features, layout.inputs or 0, layout.blocks * layout.outputs, *starts]

    def _uniform(self, seed: int, name: str, block: int) -> Float[np.ndarray, "inputs outputs"]:
        layout, is_transposed = self._layouts[name], name == "readout"
        shape: Any = layout.inputs, layout.outputs
        draws = np.empty(shape[::-1] if is_transposed else shape, self.dtype)
        stream = (layout.stream + block) * layers.ROWS_A_STREAM
        self._library.draw_rows(*map(Size, (seed, stream, *draws.shape)), address(draws))
        return draws.T if is_transposed else draws
