"""A model's folder, which holds one file. docs/reference/formats.md describes it."""

import shutil
from pathlib import Path

import numpy as np

from liquidjax.errors import ConfigError, RunError
from liquidjax.store import arrays, upgrade
from liquidjax.store.arrays import Stored
from liquidjax.store.atomic import SCRATCH_SUFFIX, explaining_failure, write_atomically
from liquidjax.store.records import check_format

FILE, KIND, FORMAT = "model.safetensors", "liquidjax model", 6


def exists(path: Path) -> bool:
    """Whether `path` is a model's folder. Other libraries give their weights the same name."""
    if (path / FILE).is_file():
        return not (path / "config.json").exists()
    return upgrade.holds_checkpoint(path)


def read(path: Path) -> Stored:
    """From a model's folder, or its file."""
    file = path if path.is_file() else path / FILE
    if file.is_file():
        stored = arrays.decode(file.read_bytes(), file)
        check_format(file, stored.description.get("format"), FORMAT)
        return stored
    if upgrade.holds_checkpoint(path):
        return upgrade.model(path)
    raise RunError(f"There is no model at {path}. Give the folder that one was saved to.")


def write(folder: Path, stored: Stored) -> None:
    """Replaces all that the folder holds. For a path that a user gave, use `save`."""
    description = {"kind": KIND, "format": FORMAT} | stored.description
    content = arrays.encode(Stored(stored.arrays, description))
    with explaining_failure(folder):
        earlier = _entries(folder)
        write_atomically(folder / FILE, [content])
        for entry in (entry for entry in earlier if entry.name != FILE):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def save(folder: Path, stored: Stored) -> None:
    """As `write`, but it refuses to destroy anything except a model of the same kind."""
    with explaining_failure(folder):
        is_free = not folder.exists() or (folder.is_dir() and not _entries(folder))
        if not is_free and not _is_like(folder, stored):
            raise ConfigError(
                f"{folder} holds something other than a model of this kind, which saving would"
                " destroy. Choose another path, or remove it first."
            )
    write(folder, stored)


def _is_like(folder: Path, stored: Stored) -> bool:
    """Whether it holds only a model, which is a market's just if `stored` is."""
    names = {entry.name for entry in _entries(folder)}
    if not (folder.is_dir() and names <= {FILE, *upgrade.CHECKPOINT_ENTRIES}):
        return False
    try:
        earlier = read(folder)
    except RunError:
        return False
    return len({"market" in each.description.get("notes", ()) for each in (earlier, stored)}) == 1


def weights_of(stored: Stored, network: int) -> list[np.ndarray]:
    """One network's arrays, in the order of its pytree's leaves."""
    prefix = f"network_{network}/"
    return [stored.arrays[name] for name in sorted(stored.arrays) if name.startswith(prefix)]


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.glob("*") if not entry.name.endswith(SCRATCH_SUFFIX)]
