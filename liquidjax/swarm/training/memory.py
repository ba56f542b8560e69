"""How much memory training takes, counted from shapes."""

import jax
from jaxtyping import PyTree

from liquidjax import cfc
from liquidjax.cfc import parameters
from liquidjax.cfc.layers import layouts

# Weights, best weights, two moments and the batch's gradient, then the loop's working copies.
_COPIES_OF_WEIGHTS = 12


def member_bytes(envelope: cfc.Spec, tile: int, length: int) -> int:
    """An upper estimate for one member of a group, beside the data that all share."""
    # For each step: every layer's input, output and output gradient, and their transposes.
    units = sum(int(layer.blocks * layer.outputs) for layer in layouts(envelope).values())
    per_step = 2 * envelope.input_size + 4 * units
    values = _COPIES_OF_WEIGHTS * parameters.size(envelope) + tile * length * per_step
    return values * _float_bytes()


def tree_bytes(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree)) * _float_bytes()


def is_exhausted(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, jax.errors.JaxRuntimeError)
        and ("RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower())
    )


def _float_bytes() -> int:
    return jax.dtypes.canonicalize_dtype(float).itemsize
