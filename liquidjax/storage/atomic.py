"""Writes that a crash or a full disk cannot leave half done."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from liquidjax.errors import RunError

SCRATCH_SUFFIX = ".partial"


def scratch_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{SCRATCH_SUFFIX}")


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Nothing already saved is lost;"
            " mend the cause and run the same command again."
        ) from error


def write_atomically(path: Path, chunks: Iterable[bytes]) -> None:
    """Afterwards `path` holds either all of `chunks` or what it held before."""
    with explaining_failure(path):
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            with path.open("wb") as stream:
                stream.writelines(chunks)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = scratch_path(path)
        try:
            with scratch.open("wb") as file:
                file.writelines(chunks)
            sync(scratch)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
