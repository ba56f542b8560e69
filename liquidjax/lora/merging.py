"""Folding adapters into their base, so that using them costs nothing: `W + Σ scale · s A B`."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from liquidjax.errors import DataError, check_number
from liquidjax.lora import paths
from liquidjax.lora.adapter import Adapter, Factors, check_fit, weighted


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
        return 100 * (1 - self.bytes_after / self.bytes_before) if self.bytes_before else 0.0


def merge(
    weights: PyTree,
    adapters: Adapter | Sequence[Adapter],
    scales: Sequence[float] | None = None,
    *,
    scale: float = 1.0,
) -> tuple[PyTree, MergeReport]:
    """New weights with the adapters folded in, and a report. Each leaf keeps its dtype.

    Args:
        weights: The base, which is left as it is.
        adapters: One, or any number. Their updates add.
        scales: A factor for each adapter. Default: 1.
        scale: A factor for all of them.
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
    """Undoes `merge`, given the same adapters and scales, to within the weights' rounding."""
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
