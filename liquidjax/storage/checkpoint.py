"""Arrays and their description, as an orbax checkpoint that is whole or absent."""

import errno
import glob
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from liquidjax.errors import RunError
from liquidjax.storage import orbax_io
from liquidjax.storage.atomic import explaining_failure, scratch_path, sync

_OVERHEAD_BYTES = 2**18
_ORBAX_ENTRIES = {
    "_CHECKPOINT_METADATA",
    "commit_success.txt",
    "orbax.checkpoint",
    "state",
    "pytree",
}


def save(path: Path, arrays: PyTree, description: dict[str, Any]) -> None:
    arrays = jax.device_get(arrays)  # Host arrays carry no sharding, so they load on any devices.
    scratch = scratch_path(path)
    with explaining_failure(path):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            # Orbax meets a full disk with pages of tracebacks from its threads, so look first.
            needed = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays)) + _OVERHEAD_BYTES
            if shutil.disk_usage(scratch).free < needed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fresh = scratch.absolute() / "checkpoint"
            try:
                _write(fresh, (arrays, description))
            except (ValueError, RuntimeError, ExceptionGroup) as error:
                raise OSError(_cause(error)) from error  # Tensorstore does not raise OSError.
            for part in [*fresh.rglob("*"), fresh]:
                sync(part)
            move(fresh, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def move(source: Path, path: Path) -> None:
    """Puts a checkpoint in place. Whenever it is interrupted, `load` finds the old or the new."""
    previous = _previous(path)
    with explaining_failure(path):
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.replace(previous)
        source.replace(path)
        sync(path.parent)
        shutil.rmtree(previous, ignore_errors=True)


def exists(path: Path) -> bool:
    return path.is_dir() or _previous(path).is_dir()


def foreign_entries(path: Path) -> list[str]:
    """What a folder holds besides a checkpoint, and would lose if one were saved there."""
    return sorted({entry.name for entry in path.iterdir()} - _ORBAX_ENTRIES)


def load(path: Path) -> orbax_io.Content:
    try:
        return orbax_io.read((path if path.is_dir() else _previous(path)).absolute())
    except Exception as error:  # Orbax raises many kinds, by which file is broken.
        raise RunError(f"The checkpoint {path} is damaged: {_cause(error)}") from error


def _write(path: Path, content: orbax_io.Content) -> None:
    if not glob.has_magic(str(path)):
        orbax_io.write(path, content)
        return
    # Orbax globs its own path, and under a name such as `run[1]` silently leaves out a manifest.
    with tempfile.TemporaryDirectory() as plain:
        orbax_io.write(Path(plain, "checkpoint"), content)
        shutil.copytree(Path(plain, "checkpoint"), path)


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def _cause(error: Exception) -> str:
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code) in repr(error):
            return os.strerror(code)
    return str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__
