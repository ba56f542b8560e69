"""A network at its true size, or an adapter of some, as the kernel runs it."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from liquidjax.kernel import layouts, library, structs
from liquidjax.kernel.first_weights import Key, first_weights
from liquidjax.kernel.layouts import Layer, Tensor
from liquidjax.kernel.structs import List, Size, address
from liquidjax.lora.paths import by_path
from liquidjax.networks import Family, Spec
from liquidjax.networks.adapted import Adapted, by_network

Flat = Float[np.ndarray, " n"]  # The weights, in the order of their pytree's leaves.


def is_implemented(family: Family) -> bool:
    """Whether the kernel can run the networks of this family."""
    if isinstance(family, Adapted):
        return all(layouts.has_layout(own) for own, _ in family.networks)
    return layouts.has_layout(family)


def flattened(weights: PyTree, dtype: np.dtype) -> Flat:
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(weights)]
    return np.concatenate(leaves, axis=None, dtype=dtype)


class FusedNetwork:
    """One network, of a family that `is_implemented`. An adapter must be given weights to `adapt`.

    Attributes:
        shapes: Of the weights that are trained.
        tensor_ends: Where each of those tensors ends in the flat weights.
    """

    def __init__(self, family: Family, spec: Any, dtype: np.dtype) -> None:
        self._family, self._own_spec, self.dtype = family, spec, dtype
        self._library = library.load(dtype)
        self.shapes = family.shapes(spec)
        self.tensor_ends = np.cumsum([leaf.size for leaf in jax.tree.leaves(self.shapes)])
        self._trained = _tensors(self.shapes, family.input_weights(spec))
        self._spec: structs.Spec | None = None
        if not isinstance(family, Adapted):
            self._spec = structs.Spec(**_described([(family, spec)], [self._trained], dtype))

    def adapt(self, frozen: PyTree) -> None:
        """Takes an adapter's frozen weights, once."""
        if self._spec is None and isinstance(family := self._family, Adapted):
            base = _tensors(frozen)
            self._spec = structs.Spec(
                **_described(family.networks, by_network(base), self.dtype),
                updates=List.of(_updates(family.scales(self._own_spec), base, self._trained)),
                frozen=List.of(flattened(frozen, self.dtype)),
            )

    def init(self, seed: int) -> Flat:
        """What the family's `init` makes of `jax.random.key(seed)`."""
        family, spec = self._family, self._own_spec
        if isinstance(family, Adapted):
            return flattened(family.traced(spec, [spec])[0].factors, self.dtype)
        return flattened(first_weights(family, spec, Key.of(seed, self.dtype)), self.dtype)

    def train(
        self, work: structs.Work, epoch: structs.Epoch, rule: structs.Rule, state: structs.State
    ) -> structs.Totals:
        """Changes `state` and its arrays in place."""
        return self._call("train", *map(ctypes.byref, (work, epoch, rule, state)))

    def infer(
        self,
        work: structs.Work,
        params: Flat,
        outputs: Float[np.ndarray, "targets outputs"] | None,
        states: Float[np.ndarray, "n state"] | None = None,
    ) -> structs.Totals:
        """Fills any `outputs`. It scores the sequences, or takes their `states` on in place."""
        size = Size(0 if states is None else states.shape[1])
        arrays = map(address, (params, outputs, states))
        return self._call("infer", ctypes.byref(work), *arrays, size)

    def _call(self, name: str, *arguments: object) -> structs.Totals:
        assert self._spec is not None
        totals, function = structs.Totals(), getattr(self._library, name)
        function.restype = ctypes.c_bool
        if not function(ctypes.byref(self._spec), *arguments, ctypes.byref(totals)):
            raise MemoryError
        return totals


def _tensors(shapes: PyTree, shrunk: PyTree = None) -> PyTree:
    """The same pytree, of `Tensor`s."""
    leaves, tree = jax.tree.flatten(shapes)
    flags = jax.tree.leaves(shrunk) or [False] * len(leaves)
    tensors, start = [], 0
    for leaf, is_shrunk in zip(leaves, flags, strict=True):
        *rows, columns = leaf.shape
        tensors.append(Tensor(start, math.prod(rows), columns, is_shrunk))
        start += leaf.size
    return jax.tree.unflatten(tree, tensors)


def _described(
    networks: Sequence[tuple[Family, Spec]], tensors: Sequence[PyTree], dtype: np.dtype
) -> dict[str, List]:
    """The fields of a `structs.Spec` that say what these networks are."""
    chains, cells, layers = [], [], []
    for (family, spec), own in zip(networks, tensors, strict=True):
        series = layouts.cells_of(family, spec, own, dtype)
        chains.append(structs.ChainSpec(cells=len(series), is_pooled=family.is_pooled))
        cells += [cell.spec for cell in series]
        layers += series[0].layers
        for cell in series[1:]:  # The cell below needs the gradient by each feature.
            layers += [layer._replace(pulled=_rows(layer.features)) for layer in cell.layers]
        layers.append(layouts.readout_of(family, spec, own))
    return {
        "chains": List.of(chains),
        "cells": List.of(cells),
        "layers": List.of(list(map(_layer_spec, layers))),
        "blocks": List.of([block for each in enumerate(layers) for block in _blocks(*each)]),
    }


def _rows(side_by_side: Sequence[Tensor]) -> int:
    return side_by_side[0].rows if side_by_side else 0


def _columns(side_by_side: Sequence[Tensor]) -> int:
    return sum(tensor.columns for tensor in side_by_side)


def _layer_spec(layer: Layer) -> structs.LayerSpec:
    kernels = [layer.features, *layer.inputs]
    outputs = max(map(_columns, [layer.biases, *kernels]))
    return structs.LayerSpec(
        features=_rows(layer.features),
        inputs=sum(map(_rows, layer.inputs)),
        outputs=outputs,
        unbiased=outputs - _columns(layer.biases),
        pulled=layer.pulled,
        shrunk=sum(_rows(each) for each in kernels if each and each[0].is_shrunk),
    )


def _blocks(number: int, layer: Layer) -> list[structs.Block]:
    def placed(side_by_side: Sequence[Tensor], row: int, column: int) -> list[structs.Block]:
        own = []
        for tensor in side_by_side:
            shape = {"rows": tensor.rows, "columns": tensor.columns, "start": tensor.start}
            own.append(structs.Block(layer=number, row=row, column=column, **shape))
            column += tensor.columns
        return own

    blocks, row = placed(layer.biases, 0, _layer_spec(layer).unbiased), 1
    for kernels in (layer.features, *layer.inputs):
        blocks += placed(kernels, row, 0)
        row += _rows(kernels)
    return blocks


def _updates(scales: dict[str, float], frozen: PyTree, adapter: Any) -> list[structs.Update]:
    targets = by_path(frozen)
    return [
        structs.Update(
            start=targets[path].start,
            rows=targets[path].rows,
            columns=targets[path].columns,
            rank=adapter[path].a.columns,
            a=adapter[path].a.start,
            b=adapter[path].b.start,
            scale=scale,
        )
        for path, scale in scales.items()
    ]
