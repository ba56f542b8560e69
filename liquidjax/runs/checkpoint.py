"""Arrays and their description, as an orbax checkpoint that is whole or absent."""

import shutil
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from liquidjax.atomic import explaining_failure, scratch_path, sync
from liquidjax.errors import RunError


def save(path: Path, arrays: PyTree, description: dict[str, Any]) -> None:
    from orbax.checkpoint import v1 as orbax  # Importing it takes seconds.

    scratch = scratch_path(path)
    with explaining_failure(path):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            fresh = scratch.absolute() / "checkpoint"
            try:
                # Host arrays carry no sharding, so they load on any devices.
                orbax.save(fresh, jax.device_get(arrays), custom_metadata=description)
            except (ValueError, RuntimeError, ExceptionGroup) as error:
                raise OSError(_first_line(error)) from error  # Tensorstore's word for a full disk.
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


def load(path: Path) -> tuple[PyTree, dict[str, Any]]:
    from orbax.checkpoint import v1 as orbax

    found = (path if path.is_dir() else _previous(path)).absolute()
    try:
        description = orbax.metadata(found).custom_metadata
        return orbax.load(found), dict(description)
    except Exception as error:  # Orbax raises many kinds, by which file is broken.
        raise RunError(f"The checkpoint {path} is damaged: {_first_line(error)}") from error


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].partition(" [")[0][:300] or type(error).__name__
