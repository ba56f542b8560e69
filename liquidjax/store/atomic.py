"""Writes that a crash, a full disk or a second writer cannot leave half done."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from liquidjax.errors import ConfigError, RunError
from liquidjax.store.paths import local_path

SCRATCH_SUFFIX = ".partial"
_SPENT_SUFFIX = f".spent{SCRATCH_SUFFIX}"
_LOCK, _WORK = "lock", "liquidjax"


def cache_folder() -> Path:
    """Where compiled programs are kept from one process to the next."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "liquidjax"


@contextlib.contextmanager
def scratch_for(path: Path) -> Iterator[Path]:
    """Yields where to build `path`: in a hidden folder beside it, which is this writer's alone.

    A writer holds its folder's lock for as long as it lives, so the next can clear up after a kill.
    """
    parent = local_path(path).absolute().parent
    parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(SCRATCH_SUFFIX, f".{path.name}.", parent))
    try:
        with filelock.FileLock(folder / _LOCK):
            (folder / _WORK).mkdir()
            yield folder / _WORK / "unfinished"
    finally:
        _discard(folder)


def _discard(folder: Path) -> None:
    """It is renamed first, since half removed it would look like a folder that is being made."""
    with contextlib.suppress(OSError):
        folder = folder.rename(folder.with_suffix(_SPENT_SUFFIX))
    shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(f".*{SCRATCH_SUFFIX}"):
        with contextlib.suppress(OSError):  # Which is also what a held lock raises.
            if folder.name.endswith(_SPENT_SUFFIX):
                shutil.rmtree(folder)
            elif (folder / _WORK).is_dir():  # Until then, its writer may be about to lock it.
                lock = filelock.FileLock(folder / _LOCK, blocking=False)
                lock.acquire()
                lock.release()  # Windows cannot remove an open file.
                _discard(folder)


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
        path = local_path(path).resolve()
        with scratch_for(path) as fresh:
            with fresh.open("wb") as file:
                file.writelines(chunks)
            sync(fresh)
            fresh.replace(path)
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
    """Yields where to build a file or folder, which becomes `path` only once it is whole."""
    with explaining_failure(path):
        check_vacant(path)
        path = path.resolve()
        with scratch_for(path) as fresh:
            yield fresh
            for part in [*fresh.rglob("*"), fresh]:
                sync(part)
            check_vacant(path)
            if fresh.is_dir() and path.is_dir():
                path.rmdir()  # Windows cannot replace a folder, even an empty one.
            fresh.replace(path)
            sync(path.parent)


def check_vacant(path: Path) -> None:
    with explaining_failure(path):
        if not is_vacant(local_path(path)):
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
