"""An adapter's arrays and their description, as an orbax checkpoint that is whole or absent.

Orbax does not notice a changed byte in most of its files, so their checksums lie beside them.
"""

import errno
import glob
import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from liquidjax.errors import RunError
from liquidjax.store import orbax_io
from liquidjax.store.atomic import explaining_failure, scratch_for, sync

_OVERHEAD_BYTES = 2**18
_CHECKSUMS, _CHECKSUMS_FORMAT = "checksums.json", 1
_COMMITTED = "commit_success.txt"
# This text tells a checkpoint that has lost its checksums from one that never had any.
_COMMITTED_TEXT = (
    f"Checkpoint commit was successful. Its files are listed in {_CHECKSUMS}.".encode()
)
_ENTRIES = {_CHECKSUMS, _COMMITTED, "_CHECKPOINT_METADATA", "orbax.checkpoint", "state", "pytree"}


def save(path: Path, arrays: PyTree, description: dict[str, Any]) -> None:
    arrays = jax.device_get(arrays)  # Host arrays carry no sharding, so they load on any devices.
    with explaining_failure(path), scratch_for(path) as fresh:
        # Orbax meets a full disk with pages of tracebacks from its threads, so look first.
        needed = sum(leaf.nbytes for leaf in jax.tree.leaves(arrays)) + _OVERHEAD_BYTES
        if shutil.disk_usage(fresh.parent).free < needed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            _write(fresh, (arrays, description))
        except (ValueError, RuntimeError, ExceptionGroup) as error:
            raise OSError(_cause(error)) from error  # Tensorstore does not raise OSError.
        _seal(fresh)
        for part in [*fresh.rglob("*"), fresh]:
            sync(part)
        previous = _previous(path)  # Whenever this is interrupted, `load` finds the old or the new.
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.replace(previous)
        fresh.replace(path)
        sync(path.parent)
        shutil.rmtree(previous, ignore_errors=True)


def exists(path: Path) -> bool:
    return path.is_dir() or _previous(path).is_dir()


def foreign_entries(path: Path) -> list[str]:
    """What a folder holds besides a checkpoint, and would lose if one were saved there."""
    return sorted({entry.name for entry in path.iterdir()} - _ENTRIES)


def load(path: Path) -> orbax_io.Content:
    if not exists(path):
        raise RunError(f"The checkpoint {path} is missing. Put it back, or train it again.")
    verify(path)
    try:
        return orbax_io.read(_current(path).absolute())
    except (MemoryError, ImportError, ChildProcessError):  # These say nothing of the checkpoint.
        raise
    except Exception as error:  # Orbax raises many kinds, by which file is broken.
        raise RunError(f"The checkpoint {path} is damaged: {_cause(error)}") from error


def verify(path: Path) -> None:
    """Refuses a file that is not as it was saved. Orbax by itself saves no checksums."""
    folder = _current(path)
    listed, committed = folder / _CHECKSUMS, folder / _COMMITTED

    def damage(fault: str) -> RunError:
        return RunError(f"The checkpoint {path} is damaged: {fault}. Copy or train it again.")

    if not listed.exists():
        if committed.is_file() and committed.read_bytes() == _COMMITTED_TEXT:
            raise damage(f"{_CHECKSUMS} is missing")
        return
    try:
        record = json.loads(listed.read_bytes())
        found, checksums = record["format"], record["sha256"].items()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise damage(f"{_CHECKSUMS} is not a list of checksums") from None
    if found != _CHECKSUMS_FORMAT:
        raise damage(f"{_CHECKSUMS} has format {found}, which only a newer liquidjax could read")
    for name, checksum in checksums:
        if not (folder / name).is_file():
            raise damage(f"{name}, which {_CHECKSUMS} lists, is missing")
        if _sha256(folder / name) != checksum:
            raise damage(f"{name} does not match its checksum in {_CHECKSUMS}")


def _seal(folder: Path) -> None:
    # Orbax only looks for this file, but writes into it the absolute path that it saved to.
    (folder / _COMMITTED).write_bytes(_COMMITTED_TEXT)
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    checksums = {file.relative_to(folder).as_posix(): _sha256(file) for file in files}
    record = {"format": _CHECKSUMS_FORMAT, "sha256": checksums}
    (folder / _CHECKSUMS).write_text(json.dumps(record, indent=2) + "\n")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write(path: Path, content: orbax_io.Content) -> None:
    if not glob.has_magic(str(path)):
        orbax_io.write(path, content)
        return
    # Orbax globs its own path, and under a name such as `run[1]` silently leaves out a manifest.
    with tempfile.TemporaryDirectory() as plain:
        orbax_io.write(Path(plain, "checkpoint"), content)
        shutil.copytree(Path(plain, "checkpoint"), path)


def _current(path: Path) -> Path:
    return path if path.is_dir() else _previous(path)


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def _cause(error: Exception) -> str:
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code) in repr(error):
            return os.strerror(code)
    return str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__
