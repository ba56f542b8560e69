"""An adapter in use: beside the weights, `y = x W + s · dropout(x) A B`, or merged into them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.lora import paths
from liquidjax.lora.adapter import Adapter, Factors, check_fit, check_form, salt, weighted

# (a layer's name, its weights, inputs [..., in]) -> outputs [..., out]
Affine = Callable[[str, Any, Array], Array]
Scalar = Float[Array, ""] | float


def apply(weights: PyTree, adapter: Adapter, scale: Scalar = 1.0) -> PyTree:
    """Adapts any model that takes its weights as an argument. It can be traced and differentiated.

    Adapter dropout acts on inputs, so it needs `affine` instead.

    Args:
        weights: The base, as any pytree.
        adapter: The updates.
        scale: Multiplies every update. It may be traced.

    Returns:
        The same pytree, with `W + scale · s A B` at each target.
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
    """Makes the `affine=` argument that adapts `cfc.unroll`, `cfc.readout` and `cfc.Head.apply`.

    The layer `name` gets the update of the target `name.kernel`, if there is one. No dense update
    is formed.

    Args:
        adapter: The updates.
        key: Turns the adapter's dropout on. A layer inside a recurrence keeps one mask throughout.
        scale: Multiplies every update. It may be traced.
        dropout: A rate in place of the adapter's own. It may be traced.
        under: The path of the layers, where they are only part of the adapted pytree.
        over: The affine map to add to, such as another adapter's. Default: `x W + b`.

    Returns:
        A function from a layer's name, its weights and inputs `[..., in]` to outputs `[..., out]`.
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


@dataclasses.dataclass(frozen=True)
class MergeReport:
    """What a merge did.

    Attributes:
        tensors: The names of those that an adapter updates, replaces or adds.
        parameters: How many the merged weights have.
        parameters_changed: How many of them differ from the base's.
        bytes_before: Of the base's and the adapters' values together.
        bytes_after: Of the merged values.
    """

    tensors: tuple[str, ...]
    parameters: int
    parameters_changed: int
    bytes_before: int
    bytes_after: int

    @property
    def percent_saved(self) -> float:
        """How far `bytes_after` is below `bytes_before`, in percent."""
        return 100 * (1 - self.bytes_after / self.bytes_before) if self.bytes_before else 0.0


def merge(
    weights: PyTree,
    adapters: Adapter | Sequence[Adapter],
    scales: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
) -> tuple[PyTree, MergeReport]:
    """Merges adapters into the weights. Each leaf keeps its dtype.

    Args:
        weights: The base, which is left as it is.
        adapters: One, or any number. Their updates add.
        scales: A factor for each adapter. Default: 1.
        scale: A factor for all of them.

    Returns:
        The new weights, and a report.
    """
    leaves, terms = paths.by_path(weights), weighted(adapters, scales, scale)
    merged, adapter_bytes = {}, 0
    for path, own in terms.items():
        for _, factors in own:
            check_fit(path, factors, leaves.get(path))
            adapter_bytes += factors.a.nbytes + factors.b.nbytes
        merged[path] = fold(leaves[path], own)
        check_range(path, leaves[path], merged[path])
    arrays = [leaf for leaf in leaves.values() if hasattr(leaf, "nbytes")]
    base_bytes = sum(array.nbytes for array in arrays)
    report = MergeReport(
        tensors=tuple(merged),
        parameters=sum(array.size for array in arrays),
        parameters_changed=sum(int((new != leaves[path]).sum()) for path, new in merged.items()),
        bytes_before=base_bytes + adapter_bytes,
        bytes_after=base_bytes,
    )
    return paths.replace(weights, merged), report


def unmerge(
    weights: PyTree,
    adapters: Adapter | Sequence[Adapter],
    scales: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
) -> PyTree:
    """Undoes `merge`.

    Args:
        weights: The merged weights, which are left as they are.
        adapters, scales, scale: Those that `merge` was given.

    Returns:
        The base, to within the weights' rounding.
    """
    check_number("An adapter's scale", scale)
    return merge(weights, adapters, scales, scale=-scale)[0]


def fold(weight: Any, terms: Iterable[tuple[Any, Factors]]) -> Any:
    """`weight + Σ c A B`, summed in at least float32 and rounded once.

    NumPy weights stay on the host, where float64 survives and no backend has to start.
    """
    on_host = isinstance(weight, np.ndarray)
    xp: Any = np if on_host else jnp
    # On an accelerator, the default precision keeps three digits.
    product: Any = np.matmul if on_host else functools.partial(jnp.matmul, precision="highest")
    wide = np.float32 if weight.dtype.itemsize < 4 else weight.dtype
    with np.errstate(over="ignore", invalid="ignore"):  # `check_range` says it better.
        update = sum(c * product(xp.asarray(f.a, wide), xp.asarray(f.b, wide)) for c, f in terms)
        return (weight.astype(wide) + update).astype(weight.dtype)


def check_range(name: str, before: Any, after: Any) -> None:
    if (np.isfinite(np.asarray(before)) & ~np.isfinite(np.asarray(after))).any():
        raise DataError(
            f"Merging takes {name} beyond what {after.dtype} can hold. Lower the scale, or use a"
            " base of a wider dtype."
        )
