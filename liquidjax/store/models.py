"""A model's folder, which holds one file. docs/reference/formats.md describes it."""

import shutil
from pathlib import Path

import numpy as np

from liquidjax.errors import ConfigError, RunError
from liquidjax.store import arrays, upgrade
from liquidjax.store.arrays import Stored
from liquidjax.store.atomic import SCRATCH_SUFFIX, explaining_failure, write_atomically
from liquidjax.store.records import check_format

FILE, KIND, FORMAT = "model.safetensors", "liquidjax model", 4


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
    """Replaces all that the folder holds. Check a user's path with `check_replaceable` first."""
    description = {"kind": KIND, "format": FORMAT} | stored.description
    content = arrays.encode(Stored(stored.arrays, description))
    with explaining_failure(folder):
        earlier = _entries(folder)
        write_atomically(folder / FILE, [content])
        for entry in (entry for entry in earlier if entry.name != FILE):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def check_replaceable(folder: Path) -> None:
    """Refuses a path at which `write` would destroy anything but a model."""
    with explaining_failure(folder):
        names = {entry.name for entry in _entries(folder)}
        if not folder.exists() or (folder.is_dir() and not names):
            return
        try:
            if names <= {FILE, *upgrade.CHECKPOINT_ENTRIES} and folder.is_dir() and read(folder):
                return
        except RunError:
            pass
    raise ConfigError(
        f"{folder} holds something other than a model, which saving would destroy. Choose another"
        " path, or remove it first."
    )


def weights_of(stored: Stored, network: int) -> list[np.ndarray]:
    """One network's arrays, in the order of its pytree's leaves."""
    prefix = f"network_{network}/"
    return [stored.arrays[name] for name in sorted(stored.arrays) if name.startswith(prefix)]


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.glob("*") if not entry.name.endswith(SCRATCH_SUFFIX)]
