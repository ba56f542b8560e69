"""Writes that a crash or a full disk cannot leave half done."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from liquidjax.errors import ConfigError, RunError

SCRATCH_SUFFIX = ".partial"


def cache_folder() -> Path:
    """Where compiled programs are kept from one process to the next."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "liquidjax"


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


def append(path: Path, data: bytes) -> None:
    """Adds to a file. A failure takes it back, but a kill or a power cut can leave a part."""
    with explaining_failure(path):
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(data)
            sync(path)
        except BaseException:
            os.truncate(path, size)
            raise


def check_apart(out: Path, inputs: Iterable[Path]) -> None:
    """Refuses an output that is an input, lies in one, or holds one, under any of its names."""
    # The last part of `out` may be a link that leads out of an input, as in a model cache.
    places = {out.resolve(), out.parent.resolve() / out.name if out.name != ".." else out.resolve()}
    for given in inputs:
        source = given.resolve()
        if any(place.is_relative_to(source) or source.is_relative_to(place) for place in places):
            raise ConfigError(
                f"The output {out} would overwrite or lie in the input {given}. Choose another."
            )


def is_vacant(path: Path) -> bool:
    """Whether writing here loses nothing."""
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


@contextlib.contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yields where to build a file or folder, which becomes `path` only once it is whole.

    A killed process leaves a hidden scratch folder, which the next attempt removes.
    """
    with explaining_failure(path):
        check_vacant(path)
        path = path.resolve()
        scratch = scratch_path(path)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        # A name of its own, so that of two writers neither can publish the other's half.
        private = Path(tempfile.mkdtemp(dir=scratch))
        try:
            fresh = private / "unfinished"
            yield fresh
            for part in [*fresh.rglob("*"), fresh]:
                sync(part)
            check_vacant(path)
            if fresh.is_dir() and path.is_dir():
                path.rmdir()  # Windows cannot replace a folder, even an empty one.
            fresh.replace(path)
            sync(path.parent)
        finally:
            shutil.rmtree(private, ignore_errors=True)
            with contextlib.suppress(OSError):
                scratch.rmdir()


def check_vacant(path: Path) -> None:
    with explaining_failure(path):
        if not is_vacant(path):
            raise ConfigError(f"{path} already exists. Choose another path, or remove it first.")


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some file systems, such as network shares, have no way to flush a folder.
            if not (error.errno in (errno.EINVAL, errno.ENOTSUP) and path.is_dir()):
                raise
        finally:
            os.close(descriptor)
