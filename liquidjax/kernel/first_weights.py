"""The weights that JAX would draw for a network, with nothing for XLA to compile."""

import ctypes
import dataclasses
from typing import Any, Self

import numpy as np
from jaxtyping import Float, PyTree, UInt32
from numpy.typing import ArrayLike

from liquidjax import cfc
from liquidjax.cfc import layers
from liquidjax.draws import HostKey
from liquidjax.kernel import library
from liquidjax.kernel.structs import Size, address
from liquidjax.networks import Family, Recurrent, Stack


@dataclasses.dataclass(frozen=True)
class Key(HostKey):
    """Keys of JAX's default kind, which the kernel folds and draws from."""

    words: UInt32[np.ndarray, "*keys 2"]
    dtype: np.dtype
    kernel: ctypes.CDLL

    @classmethod
    def of(cls, seed: int, dtype: np.dtype) -> Self:
        """`jax.random.key(seed)`, for draws of `dtype`."""
        return cls(np.array([0, seed], np.uint32), dtype, library.load(dtype))

    def fold_in(self, data: ArrayLike) -> Self:
        data = np.asarray(data).astype(np.uint32)
        folded = np.empty((*self.words.shape[:-1], *data.shape, 2), np.uint32)
        self.kernel.fold_keys(*self._keys, address(data), Size(data.size), address(folded))
        return dataclasses.replace(self, words=folded)

    def uniform(
        self, columns: int, low: float = 0.0, high: float = 1.0
    ) -> Float[np.ndarray, "*keys columns"]:
        draws = np.empty((*self.words.shape[:-1], columns), self.dtype)
        self.kernel.draw_rows(*self._keys, Size(columns), address(draws))
        # In float64 this rounds once, as XLA's fused multiply-add does.
        low, high = float(self.dtype.type(low)), float(self.dtype.type(high))
        return (low + (high - low) * draws.astype(float)).astype(self.dtype)

    @property
    def _keys(self) -> tuple[ctypes.c_void_p, ctypes.c_int64]:
        return address(self.words), Size(self.words.size // 2)


def first_weights(family: Family, spec: Any, key: Key) -> PyTree:
    """What `family.init` gives at the network's true size."""
    if isinstance(family, Stack):
        return {
            name: first_weights(family.base, layer, key.fold_in(i))
            for i, (name, layer) in enumerate(spec.layers.items())
        }
    if isinstance(family, Recurrent):
        return family.init_on_host(key, spec)
    return _of_cfc(spec, key)


def _of_cfc(spec: cfc.Spec, key: Key) -> PyTree:
    def block(layout: Any, number: int, is_transposed: bool) -> Float[np.ndarray, "in out"]:
        shape = layout.inputs, layout.outputs
        rows, columns = shape[::-1] if is_transposed else shape
        first = (layout.stream + number) * layers.ROWS_A_STREAM
        draws = key.fold_in(first + np.arange(rows)).uniform(columns, -1, 1)
        return draws.T if is_transposed else draws

    def layer(name: str, layout: Any) -> dict[str, np.ndarray]:
        parts = {}
        if layout.inputs is not None:
            blocks = [block(layout, i, name == "readout") for i in range(layout.blocks)]
            parts["kernel"] = np.sqrt(key.dtype.type(3 / layout.fan_in)) * np.hstack(blocks)
        if layout.bias is not None:
            parts["bias"] = np.full(layout.blocks * layout.outputs, layout.bias)
        return parts

    return {name: layer(name, layout) for name, layout in layers.layouts(spec).items()}
