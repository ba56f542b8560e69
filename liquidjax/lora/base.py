"""What identifies the weights that an adapter belongs to."""

import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from liquidjax.errors import ConfigError, DataError
from liquidjax.lora import paths


class Leaf(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    sha256: str

    @classmethod
    def of(cls, path: str, leaf: Any) -> "Leaf":
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        values = np.asarray(leaf)
        if values.dtype == object:  # Its bytes would be an address, new in every process.
            raise DataError(f"{path} is a {type(leaf).__name__}. Pass only the weights' arrays.")
        digest = hashlib.sha256(np.ravel(values).view(np.uint8).data)
        return cls(values.shape, values.dtype.name, digest.hexdigest())


@dataclasses.dataclass(frozen=True)
class Base:
    """A name, and each leaf's shape, dtype and hash. A hash for each lets a refusal say which."""

    name: str
    leaves: dict[str, Leaf] = dataclasses.field(repr=False)

    @property
    def sha256(self) -> str:
        """One hash of all the weights. The name is no part of it."""
        return hashlib.sha256(json.dumps(self.leaves, sort_keys=True).encode()).hexdigest()

    def differences(self, other: "Base") -> list[str]:
        """How `other`'s weights differ from these, a phrase for each leaf."""
        found = [f"{path} is extra" for path in other.leaves if path not in self.leaves]
        for path, leaf in self.leaves.items():
            if (given := other.leaves.get(path)) is None:
                found.append(f"{path} is missing")
            elif given.shape != leaf.shape:
                found.append(f"{path} has shape {given.shape}, not {leaf.shape}")
            elif given.dtype != leaf.dtype:
                found.append(f"{path} is {given.dtype}, not {leaf.dtype}")
            elif given.sha256 != leaf.sha256:
                found.append(f"{path} has other values")
        return found


def fingerprint(weights: PyTree, name: str) -> Base:
    """Identifies a base, for `capture`. Take it before training, so that any change shows."""
    if not isinstance(name, str) or not name:
        raise ConfigError(f"A base needs a name, such as 'spy-2026'; got {name!r}.")
    return Base(name, {path: Leaf.of(path, leaf) for path, leaf in paths.by_path(weights).items()})
