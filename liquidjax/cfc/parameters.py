"""A network's weights: their shapes, their first values, and their form as one vector.

The weights are a dictionary of layers, each with a `kernel [in, out]` and a `bias [out]`:

    input, recurrent   the first backbone layer, split into its parts for x and for h (no bias)
    backbone_1, ...    the later backbone layers
    heads              the maps that the state's update takes, side by side
    readout            present if the spec has an `output_size`

A network fits inside any wider one, padded with zeros. A padded unit outputs zero and nothing
reads it, so its gradients are zero too and it stays padding through training, with no mask.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from liquidjax.cfc.spec import HEADS, Spec
from liquidjax.errors import DataError

Layer = dict[str, Array]
Params = dict[str, Layer]


def shapes(spec: Spec) -> dict[str, dict[str, tuple[int, ...]]]:
    def dense(inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        return {"kernel": (inputs, outputs), "bias": (outputs,)}

    width = spec.hidden_size
    layers = {"input": dense(spec.input_size, width)}
    layers["recurrent"] = {"kernel": (width, width)}
    layers |= {f"backbone_{i}": dense(width, width) for i in range(1, spec.backbone_depth)}
    layers["heads"] = dense(width, HEADS[spec.mode] * width)
    if spec.output_size is not None:
        layers["readout"] = dense(width, spec.output_size)
    return layers


def size(spec: Spec) -> int:
    """The number of weights."""
    return sum(math.prod(shape) for layer in shapes(spec).values() for shape in layer.values())


def init(key: PRNGKeyArray, spec: Spec) -> Params:
    """Draws kernels uniformly with variance 1 / fan-in; biases are zero."""
    return init_padded(key, spec, spec.hidden_size, spec.backbone_depth)


def init_padded(
    key: PRNGKeyArray, envelope: Spec, width: Int[Array, ""] | int, depth: Int[Array, ""] | int
) -> Params:
    """What `init` gives at the (possibly traced) `width` and `depth`, padded to `envelope`."""
    inputs, padded, heads = envelope.input_size, envelope.hidden_size, HEADS[envelope.mode]
    outputs = envelope.output_size or 0
    is_real = jnp.arange(padded) < width
    square = is_real[:, None] & is_real[None, :]
    draws = _uniform_matrices(
        key,
        count=3 + heads + envelope.backbone_depth - 1,
        rows=max(inputs, outputs, padded),
        columns=padded,
    )
    first, later = jnp.sqrt(3 / (inputs + width)), jnp.sqrt(3 / width)
    kernels = {
        "input": first * draws[0, :inputs] * is_real[None, :],
        "recurrent": first * draws[1, :padded] * square,
        "readout": later * draws[2, :outputs].T * is_real[:, None],
        "heads": jnp.hstack([later * draws[3 + i, :padded] * square for i in range(heads)]),
    }
    for i in range(1, envelope.backbone_depth):
        kernels[f"backbone_{i}"] = later * draws[2 + heads + i, :padded] * square * (i < depth)
    return {
        name: {
            part: kernels[name] if part == "kernel" else jnp.zeros(shape)
            for part, shape in layer.items()
        }
        for name, layer in shapes(envelope).items()
    }


def _uniform_matrices(
    key: PRNGKeyArray, count: int, rows: int, columns: int
) -> Float[Array, "count rows columns"]:
    """Uniform draws in (-1, 1), a row at a time, so that a larger table extends a smaller one."""

    def row(matrix: Array, index: Array) -> Float[Array, " columns"]:
        row_key = jax.random.fold_in(key, matrix * 2**20 + index)
        return jax.random.uniform(row_key, (columns,), minval=-1, maxval=1)

    return jax.vmap(jax.vmap(row, (None, 0)), (0, None))(jnp.arange(count), jnp.arange(rows))


def trim(padded: Params, spec: Spec) -> Params:
    """Copies the network `spec` out of its padding, as NumPy arrays."""

    def cut(name: str, array: Array, shape: tuple[int, ...]) -> np.ndarray:
        values = np.asarray(array)
        if name == "heads":  # Each head is padded by itself.
            by_head = values.reshape(*values.shape[:-1], HEADS[spec.mode], -1)
            values = by_head[..., : spec.hidden_size].reshape(*values.shape[:-1], -1)
        return values[tuple(slice(end) for end in shape)].copy()

    trimmed: dict = {
        name: {part: cut(name, padded[name][part], shape) for part, shape in layer.items()}
        for name, layer in shapes(spec).items()
    }
    return trimmed


def flatten(params: Params) -> Float[Array, " n"]:
    """One network's weights as one vector: layers in name order, bias before kernel."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(params)])


def unflatten(spec: Spec, vector: Float[Array, " n"]) -> Params:
    """The inverse of `flatten`."""
    if jnp.shape(vector) != (size(spec),):
        raise DataError(
            f"This network has {size(spec)} weights, but the vector has shape {jnp.shape(vector)}."
            " For several networks at once, use jax.vmap."
        )
    leaves, tree = jax.tree.flatten(shapes(spec), is_leaf=lambda node: isinstance(node, tuple))
    parts = jnp.split(vector, np.cumsum([math.prod(shape) for shape in leaves])[:-1])
    return jax.tree.unflatten(tree, map(jnp.reshape, parts, leaves))
