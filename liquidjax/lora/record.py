"""An adapter on disk: an orbax checkpoint of its factors alone, bound to its base."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from liquidjax.errors import ConfigError, DataError, RunError
from liquidjax.lora import paths
from liquidjax.lora.adapter import Adapter, Factors, check_fit, check_form, check_values
from liquidjax.lora.paths import by_path, listing
from liquidjax.lora.peft.config import CONFIG_FILE
from liquidjax.store import checkpoint
from liquidjax.store.atomic import explaining_failure, is_vacant
from liquidjax.store.paths import local_path

FORMAT = 1
_KIND = "liquidjax adapter"


class Leaf(NamedTuple):
    """What identifies one array of a base."""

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
    """What identifies a base. It has a hash for each leaf, so that a refusal can say which differs.

    Attributes:
        name: What the base is called.
    """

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
    """Identifies a base. Take it before training, so that any change shows.

    Args:
        weights: Any pytree of arrays.
        name: What to call the base.

    Returns:
        The name, with each leaf's shape, dtype and hash, for `capture`.
    """
    if not isinstance(name, str) or not name:
        raise ConfigError(f"A base needs a name, such as 'spy-2026'; got {name!r}.")
    return Base(name, {path: Leaf.of(path, leaf) for path, leaf in paths.by_path(weights).items()})


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """An adapter, bound to its base.

    Attributes:
        adapter: The factors, as NumPy arrays.
        base: The `name` and the hash (`sha256`) of the weights that it was trained beside.
        metadata: The caller's own notes, as JSON.
    """

    adapter: Adapter
    base: Base
    metadata: dict[str, Any]


def capture(
    adapter: Adapter, weights: PyTree, base: Base, metadata: Mapping[str, Any] | None = None
) -> Record:
    """Binds a trained adapter to its base, if the adapter is all that was trained.

    Args:
        adapter: As training left it.
        weights: The rest of the model, as training left it.
        base: The `fingerprint` of those weights from before training.
        metadata: Anything that strict JSON can hold.

    Returns:
        The record, for `save`.
    """
    if not isinstance(base, Base):
        raise ConfigError(f"base must come from lora.fingerprint; got a {type(base).__name__}.")
    if changes := base.differences(fingerprint(weights, base.name)):
        raise DataError(
            f"Weights outside the adapter changed: {listing(changes, '; ')}. An adapter's record"
            " would lose that. Freeze them, or save a full checkpoint."
        )
    _check_adapter(adapter, base)
    return Record(jax.tree.map(np.array, adapter), base, _as_json(metadata or {}))


def save(path: str | os.PathLike, record: Record) -> None:
    """Writes an adapter's folder, whole or not at all.

    Args:
        path: The folder. Saving replaces an earlier adapter, and nothing else.
        record: From `capture`.
    """
    if not isinstance(record, Record):
        raise ConfigError(f"save takes what lora.capture returns; got a {type(record).__name__}.")
    _check_adapter(record.adapter, record.base)
    targets = sorted(record.adapter.items())
    # By number, since orbax reads meaning into the dots and slashes of a key.
    arrays = {str(i): {"a": _bits(f.a), "b": _bits(f.b)} for i, (_, f) in enumerate(targets)}
    description = {
        "kind": _KIND,
        "format": FORMAT,
        "base": {"name": record.base.name, "leaves": record.base.leaves},
        "targets": [{"path": target, **_settings(factors)} for target, factors in targets],
        "metadata": _as_json(record.metadata),
    }
    description = json.loads(json.dumps(description))
    _check_destination(path)
    sealed = description | {"sha256": _digest(arrays, description)}
    checkpoint.save(local_path(path).resolve(), arrays, sealed)


def _check_destination(path: str | os.PathLike) -> None:
    path = local_path(path)
    with explaining_failure(path):
        if is_vacant(path):
            return
        try:
            if path.is_dir() and not checkpoint.foreign_entries(path):
                _read(path)
                return
        except RunError:
            pass
    raise ConfigError(
        f"{path} holds something other than an adapter, or a damaged one, which saving would"
        " destroy. Choose another path, or remove it first."
    )


def load(path: str | os.PathLike) -> Record:
    """Returns the record in the folder `path`, having checked that it is whole.

    It is not compared with any base. To use it on one, call `restore`.
    """
    path = local_path(path)
    arrays, description = _read(path)
    if description.pop("sha256", None) != _digest(arrays, description):
        raise RunError(
            f"The adapter {path} is damaged: it does not match its digest. Copy or train it again."
        )

    def factors(parts: dict[str, np.ndarray], target: dict[str, Any]) -> Factors:
        a, b = (parts[part].view(jnp.dtype(target["dtype"])) for part in "ab")
        return Factors(a, b, target["alpha"], target["rslora"], target["dropout"])

    adapter = {t["path"]: factors(arrays[str(i)], t) for i, t in enumerate(description["targets"])}
    stored = description["base"]
    leaves = {name: Leaf(tuple(shape), *rest) for name, (shape, *rest) in stored["leaves"].items()}
    return Record(adapter, Base(stored["name"], leaves), description["metadata"])


def restore(
    path: str | os.PathLike,
    weights: PyTree,
    *,
    name: str | None = None,
    like: Adapter | None = None,
) -> Record:
    """Reads a record for use on `weights`, which must be its base bit for bit.

    Args:
        path: The record's folder.
        weights: The base.
        name: What the base must be called.
        like: An adapter whose targets, ranks, alphas, scaling rules, dropouts and dtypes the
            record's must equal, as when training is to go on. Its values are not read.

    Returns:
        The record. The factors are its `.adapter`.
    """
    record = load(path)
    base = record.base
    wrong = base.differences(fingerprint(weights, base.name))
    if name is not None and name != base.name:
        wrong.insert(0, f"this one is named {name!r}")
    if wrong:
        raise RunError(
            f"The adapter {path} belongs to another base, {base.name!r} ({base.sha256[:12]}):"
            f" {listing(wrong, '; ')}. Use that base, or train an adapter for this one."
        )
    if like is not None and (wrong := _differences(record.adapter, like)):
        raise RunError(
            f"The adapter {path} is not the one asked for: {listing(wrong, '; ')}. Use its"
            " settings, or start a new adapter."
        )
    return record


def _read(path: Path) -> tuple[Any, dict[str, Any]]:
    """An adapter's checkpoint, in a format that this version knows."""
    if not checkpoint.exists(path := path.resolve()):
        raise RunError(f"There is no adapter at {path}. Give the folder that one was saved to.")
    if (path / CONFIG_FILE).exists():
        raise RunError(f"{path} is in PEFT's format, which fits a safetensors base only.")
    checkpoint.verify(path)  # Its error names the damaged file, and so is not reworded below.
    try:
        arrays, description = checkpoint.load(path)
    except RunError as error:  # Orbax's own advice is about its API, and of no use here.
        raise RunError(
            f"{path} is not an adapter, or is damaged. Check the path, or copy it again."
        ) from error
    if description.get("kind") != _KIND or not isinstance(description.get("format"), int):
        raise RunError(f"{path} is a checkpoint, but not an adapter. Give an adapter's folder.")
    if description["format"] > FORMAT:
        raise RunError(
            f"{path} has format {description['format']}, and this liquidjax reads up to {FORMAT}."
            " Upgrade it."
        )
    return arrays, description


def _check_adapter(adapter: Adapter, base: Base) -> None:
    check_values(adapter)
    if not adapter:
        raise ConfigError("The adapter has no targets, so there is nothing to record.")
    for path, factors in adapter.items():
        leaf = base.leaves.get(path)
        check_fit(path, factors, leaf and jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype)))
        if factors.a.dtype != factors.b.dtype:
            raise DataError(f"The factors of {path} have two dtypes. Cast them to one.")


def _settings(factors: Factors) -> dict[str, Any]:
    return {
        "shape": list(factors.shape),
        "dtype": factors.a.dtype.name,
        "rank": factors.rank,
        "alpha": float(factors.alpha),
        "rslora": bool(factors.rslora),
        "dropout": float(factors.dropout),
    }


def _differences(stored: Adapter, wanted: Adapter) -> list[str]:
    check_form(wanted)
    found = [f"the target {path} is missing" for path in wanted if path not in stored]
    found += [f"the target {path} is extra" for path in stored if path not in wanted]
    for path in sorted(stored.keys() & wanted.keys()):
        has, asked = _settings(stored[path]), _settings(wanted[path])
        found += [f"{path} has {k} {has[k]}, not {asked[k]}" for k in has if has[k] != asked[k]]
    return found


def _bits(values: Any) -> np.ndarray:
    """NumPy's own formats, which carry a checkpoint between hosts, have no bfloat16."""
    values = np.ascontiguousarray(values)
    return (
        values if np.issubdtype(values.dtype, np.floating) else values.view(f"u{values.itemsize}")
    )


def _digest(arrays: PyTree, description: dict[str, Any]) -> str:
    leaves = {path: Leaf.of(path, leaf) for path, leaf in by_path(arrays).items()}
    return hashlib.sha256(json.dumps([leaves, description], sort_keys=True).encode()).hexdigest()


def _as_json(metadata: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(metadata), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"metadata must be a dict that strict JSON can hold, with None for NaN: {error}."
        ) from error
