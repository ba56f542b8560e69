"""A network's weights: their first values, their padding, and their form as one vector.

The weights are a dictionary of `layers`, each with a `kernel [in, out]` and a `bias [out]`.

A network fits inside any wider one, padded with zeros. A padded unit outputs zero and nothing
reads it, so its gradients are zero too and it stays padding through training, with no mask.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax.cfc.layers import ROWS_A_STREAM, Layout, Size, in_cell, layouts, shapes
from liquidjax.cfc.spec import HEADS, Spec
from liquidjax.errors import ConfigError, DataError

Layer = dict[str, Array]
Params = dict[str, Layer]


def size(spec: Spec) -> int:
    """The number of weights."""
    return sum(math.prod(shape) for layer in shapes(spec).values() for shape in layer.values())


def check_params(spec: Spec, params: object) -> None:
    """Refuses any weights but those of exactly this network."""
    if not isinstance(params, Mapping):
        raise ConfigError(f"params is what cfc.init returns; got {type(params).__name__}.")
    wanted, found = shapes(spec), jax.tree.map(np.shape, dict(params))
    for name in wanted | found:
        if found.get(name) != wanted.get(name):
            raise ConfigError(
                f"params must have this spec's shapes, but the layer {name!r} is"
                f" {found.get(name, 'missing')} where the spec has {wanted.get(name, 'none')}."
                " Use the spec that they were made with."
            )


def init(key: PRNGKeyArray, spec: Spec) -> Params:
    """Draws a network's first weights. Kernels are uniform, with variance 1 / fan-in.

    Args:
        key: Seeds the draws.
        spec: The network's description.

    Returns:
        A dictionary of layers, each with a `kernel [in, out]`, a `bias [out]` or both. Biases are
        zero, except the `level` of mode "pure", which is 1.
    """
    return connected(spec, init_padded(key, spec))


def init_padded(
    key: PRNGKeyArray,
    envelope: Spec,
    hidden: Size | None = None,
    depth: Size | None = None,
    width: Size | None = None,
    features: Size | None = None,
) -> Params:
    """What `init` gives at these sizes, which may be traced, padded to `envelope`."""
    padded, true = layouts(envelope), layouts(envelope, hidden, width, features)
    if depth is not None:
        for i in range(1, envelope.backbone_depth):
            name = f"backbone_{i}"
            true[name] = true[name]._replace(outputs=jnp.where(i < depth, true[name].outputs, 0))
    draws = _uniform_blocks(key, padded)

    def layer(name: str) -> Layer:
        inputs, outputs, blocks, fan_in, _, bias = true[name]
        is_output = jnp.arange(padded[name].outputs) < outputs
        parts = {}
        if inputs is not None:
            is_real = jnp.outer(jnp.arange(padded[name].inputs) < inputs, is_output)
            parts["kernel"] = jnp.hstack([jnp.sqrt(3 / fan_in) * d * is_real for d in draws[name]])
        if bias is not None:
            parts["bias"] = jnp.tile(jnp.where(is_output, bias, 0.0), blocks)
        return {part: array.astype(float) for part, array in parts.items()}

    return {name: layer(name) for name in padded}


def _uniform_blocks(
    key: PRNGKeyArray, layers: dict[str, Layout]
) -> dict[str, list[Float[Array, "inputs outputs"]]]:
    """Uniform draws in (-1, 1), a row at a time, so that a larger block extends a smaller one."""
    sizes = {name: (x.inputs, x.outputs) for name, x in layers.items() if x.inputs is not None}
    if "readout" in sizes:  # It is drawn transposed: a row for each output.
        sizes["readout"] = sizes["readout"][::-1]
    streams = [layers[name].stream + i for name in sizes for i in range(layers[name].blocks)]
    rows, columns = map(max, zip(*sizes.values(), strict=True))

    def row(stream: Array, index: Array) -> Float[Array, " columns"]:
        row_key = jax.random.fold_in(key, stream * ROWS_A_STREAM + index)
        return jax.random.uniform(row_key, (columns,), minval=-1, maxval=1)

    # All in one draw: each one more would be as much again to compile.
    table = jax.vmap(jax.vmap(row, (None, 0)), (0, None))(jnp.array(streams), jnp.arange(rows))

    def block(name: str, i: int) -> Float[Array, "inputs outputs"]:
        drawn = table[streams.index(layers[name].stream + i), : sizes[name][0], : sizes[name][1]]
        return drawn.T if name == "readout" else drawn

    return {name: [block(name, i) for i in range(layers[name].blocks)] for name in sizes}


def connected(spec: Spec, params: Params) -> Params:
    """The weights with zeros where the spec's wiring has no synapse."""
    params = dict(params)
    # A wiring thins the maps that give values, u and v, and not those that give times.
    heads, thinned = HEADS[spec.mode], (HEADS[spec.mode] + 1) // 2
    for cell, synapses in enumerate(spec.wiring.synapses if spec.wiring else ()):
        name = in_cell("input", cell)
        mask = np.hstack([synapses | (head >= thinned) for head in range(heads)])
        params[name] = params[name] | {"kernel": jnp.where(mask, params[name]["kernel"], 0)}
    return params


def trim(padded: Params, spec: Spec) -> Params:
    """Copies the network `spec` out of its padding, as NumPy arrays."""

    def cut(array: Array, layout: Layout) -> np.ndarray:
        values = np.asarray(array[: layout.inputs] if array.ndim == 2 else array)
        blocks = np.split(values, layout.blocks, axis=-1)  # Each is padded by itself.
        return np.concatenate([block[..., : layout.outputs] for block in blocks], axis=-1)

    trimmed: dict = {
        name: {part: cut(array, layout) for part, array in padded[name].items()}
        for name, layout in layouts(spec).items()
    }
    return trimmed


def flatten(params: Params) -> Float[Array, " n"]:
    """Returns one network's `params` as one vector: layers in name order, bias before kernel."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(params)])


def unflatten(spec: Spec, vector: Float[Array, " n"]) -> Params:
    """Undoes `flatten`. It returns the weights of the network `spec` that `vector` holds."""
    if jnp.shape(vector) != (size(spec),):
        raise DataError(
            f"This network has {size(spec)} weights, but the vector has shape {jnp.shape(vector)}."
            " For several networks at once, use jax.vmap."
        )
    leaves, tree = jax.tree.flatten(shapes(spec), is_leaf=lambda node: isinstance(node, tuple))
    parts = jnp.split(vector, np.cumsum([math.prod(shape) for shape in leaves])[:-1])
    return jax.tree.unflatten(tree, map(jnp.reshape, parts, leaves))
