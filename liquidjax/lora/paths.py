"""Names for the leaves of a pytree, such as "readout.kernel", and choosing among them."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from liquidjax.errors import ConfigError, DataError, unknown_name

Targets = str | Sequence[str] | Callable[[str], bool] | None


def by_path(tree: PyTree) -> dict[str, Any]:
    """The leaves in the tree's own order, each under its keys joined by dots."""
    leaves: dict[str, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(keys, simple=True, separator=".")
        if path in leaves:
            raise DataError(f"Two of the weights have the path {path!r}. Rename one.")
        leaves[path] = leaf
    return leaves


def replace(tree: PyTree, changes: Mapping[str, Any]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), (by_path(tree) | dict(changes)).values())


def is_matrix(leaf: Any) -> bool:
    return len(getattr(leaf, "shape", ())) == 2 and jnp.issubdtype(leaf.dtype, jnp.floating)


def select(weights: PyTree, targets: Targets) -> dict[str, Any]:
    """The floating-point matrices that `targets` names, by path."""
    matrices = {path: leaf for path, leaf in by_path(weights).items() if is_matrix(leaf)}
    if targets is None:
        chosen = set(matrices)
    elif callable(targets):
        chosen = set(filter(targets, matrices))
    else:
        patterns = [targets] if isinstance(targets, str) else targets
        if not isinstance(patterns, Iterable):
            raise ConfigError(
                f"targets must be patterns, or a function of a path; got {targets!r}."
            )
        chosen = {path for pattern in patterns for path in _matching(pattern, list(matrices))}
    if not chosen:
        raise ConfigError(
            "There is nothing to adapt: targets must choose at least one floating-point matrix."
            f" The weights have: {listing(matrices) or 'none'}."
        )
    return {path: matrices[path] for path in sorted(chosen)}


def listing(items: Iterable[str], separator: str = ", ", limit: int = 6) -> str:
    """The first few of what may be hundreds, for a message."""
    items = list(items)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + rest


def _matching(pattern: str, paths: list[str]) -> list[str]:
    found = [path for path in paths if fnmatch.fnmatchcase(f".{path}.", f"*.{pattern}.*")]
    if paths and not found:
        raise unknown_name("target", pattern, dict.fromkeys(".".join(paths).split(".")))
    return found
