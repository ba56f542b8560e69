"""Named dense layers, of which the built-in cells are made. Zeros can pad them."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from liquidjax.cells.cell import uniform
from liquidjax.draws import HostKey

Layers = dict[str, dict[str, Array]]


def layers(
    key: PRNGKeyArray,
    inputs: Mapping[str, int],
    hidden_size: int,
    units: Any = None,
    biased: Collection[str] = (),
) -> Layers:
    """A layer for each name, from its number of `inputs` to `hidden_size`.

    Kernels are uniform within ±1 / √width, as PyTorch's are. Biases are zero.
    """
    limit = (hidden_size if units is None else units) ** -0.5
    draws = uniform(key, (len(inputs), max(inputs.values()), hidden_size), -limit, limit)
    params = {name: {"kernel": draws[i, :rows]} for i, (name, rows) in enumerate(inputs.items())}
    for name in biased:
        params[name]["bias"] = constant(key, hidden_size)
    return params


def constant(key: PRNGKeyArray, shape: int | tuple[int, ...], value: float = 0.0) -> Any:
    """A weight that is not drawn, as the kind of array that `key` draws."""
    return (np if isinstance(key, HostKey) else jnp).full(shape, value, float)


def affine(params: Layers, names: str, z: Float[Array, " inputs"]) -> list[Float[Array, " hidden"]]:
    """Several layers' maps of `z`, as one product."""
    chosen = [params[name] for name in names.split()]
    products = jnp.split(z @ jnp.hstack([layer["kernel"] for layer in chosen]), len(chosen))
    return [y + layer.get("bias", 0) for y, layer in zip(products, chosen, strict=True)]
