"""Running a model with an adapter: `y = x W + s · dropout(x) A B`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.errors import ConfigError, check_number
from liquidjax.lora import paths
from liquidjax.lora.adapter import Adapter, Factors, check_fit, check_form, salt
from liquidjax.lora.merging import fold

# (a layer's name, its weights, inputs [..., in]) -> outputs [..., out]
Affine = Callable[[str, Any, Array], Array]
Scalar = Float[Array, ""] | float


def apply(weights: PyTree, adapter: Adapter, scale: Scalar = 1.0) -> PyTree:
    """`W + scale · s A B` at each target, for any model that takes its weights as an argument.

    It can be traced and differentiated. Adapter dropout acts on inputs, so it needs `affine`.
    """
    check_form(adapter)
    leaves, changes = paths.by_path(weights), {}
    for path, factors in adapter.items():
        check_fit(path, factors, leaves.get(path))
        changes[path] = fold(jnp.asarray(leaves[path]), [(scale * factors.scale, factors)])
    return paths.replace(weights, changes)


def affine(
    adapter: Adapter,
    key: PRNGKeyArray | None = None,
    *,
    scale: Scalar = 1.0,
    dropout: Scalar | None = None,
    under: str | None = None,
    over: Affine | None = None,
) -> Affine:
    """The `affine=` argument that adapts `cfc.unroll`, `cfc.readout` and `cfc.Head.apply`.

    The layer `name` gets the update of the target `name.kernel`, if there is one. No dense update
    is formed.

    Args:
        adapter: The updates.
        key: Turns the adapter's dropout on. A layer inside a recurrence keeps one mask throughout.
        scale: Multiplies every update. It may be traced.
        dropout: A rate in place of the adapter's own. It may be traced.
        under: The path of the layers, where they are only part of the adapted pytree.
        over: The affine map to add to, such as another adapter's. Default: `x W + b`.
    """
    check_form(adapter)
    if dropout is not None and not isinstance(dropout, jax.Array):
        check_number("dropout", dropout, at_least=0, below=1)
    prefix = f"{under}." if under else ""
    if adapter and not any(_is_kernel(path, prefix) for path in adapter):
        raise ConfigError(
            f"No target is of the form {prefix}LAYER.kernel, so the adapter would do nothing. It"
            f" has {paths.listing(adapter)}. Say where the layers are with under=, or use apply."
        )

    def adapted(name: str, layer: Any, x: Float[Array, "*steps inputs"]) -> Array:
        y = _dense(layer, x) if over is None else over(name, layer, x)
        path = f"{prefix}{name}.kernel"
        if path not in adapter:
            return y
        factors = adapter[path]
        check_fit(path, factors, layer["kernel"])
        if key is not None and (dropout is not None or factors.dropout):
            rate = factors.dropout if dropout is None else dropout
            x = _drop(jax.random.fold_in(key, salt(path)), x, rate)
        # The layer keeps its dtype whatever the adapter's is, as a scan's state must.
        return (y + scale * factors.scale * _through(factors, x)).astype(y.dtype)

    return adapted


def _is_kernel(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and path.removeprefix(prefix).partition(".")[2] == "kernel"


def _dense(layer: Mapping[str, Array], x: Float[Array, "*steps inputs"]) -> Array:
    y = x @ layer["kernel"]
    return y + jnp.broadcast_to(layer["bias"], y.shape) if "bias" in layer else y


def _drop(key: PRNGKeyArray, x: Float[Array, "*shape"], rate: Scalar) -> Float[Array, "*shape"]:
    return jnp.where(jax.random.uniform(key, x.shape) >= rate, x / (1 - rate), 0)


def _through(factors: Factors, x: Float[Array, "*steps inputs"]) -> Float[Array, "*steps out"]:
    a, b = jnp.asarray(factors.a), jnp.asarray(factors.b)
    return (jnp.asarray(x, a.dtype) @ a @ b).astype(jnp.result_type(x, b, jnp.float32))
