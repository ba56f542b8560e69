"""A network on disk: an orbax checkpoint of its weights, with a description but no code."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from liquidjax.errors import ConfigError, RunError
from liquidjax.store.folder import Record, check_format
from liquidjax.store import checkpoint
from liquidjax.store.atomic import explaining_failure, is_vacant
from liquidjax.store.paths import local_path
from liquidjax.networks import Family, Spec

FORMAT = 1
_KIND = "liquidjax trial"


def write(path: str | os.PathLike, arrays: PyTree, description: Record) -> None:
    """Replaces an earlier trial, and nothing else."""
    path = local_path(path).resolve()
    with explaining_failure(path):
        if not is_vacant(path) and not _holds_a_trial(path):
            raise ConfigError(
                f"{path} holds something other than a trial, which saving would destroy. Choose"
                " another path, or remove it first."
            )
    checkpoint.save(path, arrays, {"kind": _KIND, "format": FORMAT, **description})


def read(path: str | os.PathLike) -> tuple[PyTree, Record]:
    path = local_path(path).resolve()
    if not checkpoint.exists(path):
        raise RunError(f"There is no trial at {path}. Give the folder that one was saved to.")
    if (path / "trials.jsonl").exists():
        raise RunError(f"{path} is a whole search. The call that made it gives its best trial.")
    arrays, description = checkpoint.load(path)
    if description.get("kind") != _KIND:
        raise RunError(f"{path} is a checkpoint, but not one that Trial.save wrote.")
    check_format(path, description.get("format"), FORMAT)
    return arrays, description


def _holds_a_trial(path: Path) -> bool:
    try:
        return path.is_dir() and not checkpoint.foreign_entries(path) and bool(read(path))
    except RunError:
        return False


def numbered(params: PyTree) -> dict[str, np.ndarray]:
    """Any pytree's leaves in a form that orbax keeps, in which their order is that of the keys."""
    return {f"{i:06d}": np.ravel(leaf) for i, leaf in enumerate(jax.tree.leaves(params))}


def shaped(arrays: PyTree, shapes: PyTree) -> PyTree | None:
    """The stored leaves, in order, as the pytree `shapes`. None if they do not fit it."""
    stored, (wanted, tree) = jax.tree.leaves(arrays), jax.tree.flatten(shapes)
    if [np.size(leaf) for leaf in stored] != [leaf.size for leaf in wanted]:
        return None
    return jax.tree.unflatten(tree, map(np.reshape, stored, (leaf.shape for leaf in wanted)))


def fingerprint(family: Family, spec: Spec, params: PyTree | None) -> Float[np.ndarray, " n"]:
    """A network's outputs for a fixed sequence: what tells one cell's code from another's.

    Without `params`, they are those of its first weights.
    """
    rng = np.random.RandomState(0)
    x, dt = rng.normal(size=(1, 4, spec.input_size)), rng.uniform(0.5, 2, (1, 4))

    def outputs(params: Any) -> jax.Array:
        if params is None:
            params = family.init(jax.random.key(0), spec, family.traced(spec, [spec])[0])
        return family.predict(spec, params, jnp.asarray(x), jnp.asarray(dt), None)

    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(outputs)(params), float)[0, :, :4].ravel()
