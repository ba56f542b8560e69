"""Compiles the kernel for this processor when it is first needed, and keeps it in a cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import filelock
import numpy as np

from liquidjax.errors import ConfigError
from liquidjax.storage.atomic import cache_folder

_SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-O2", "-fno-math-errno", "-ffp-contract=fast"),
    *("-fPIC", "-pthread", "-fvisibility=hidden"),
)


def load(dtype: np.dtype) -> ctypes.CDLL:
    """The kernel for float32 or float64. A `ConfigError` says why there can be none."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    command = (
        *shlex.split(os.environ.get("CXX") or "c++"),
        *_FLAGS,
        *(("-march=native", "-mprefer-vector-width=512") if is_x86 else ("-mcpu=native",)),
        f"-DREAL={'float' if dtype == np.float32 else 'double'}",
        *shlex.split(os.environ.get("LIQUIDJAX_CXXFLAGS", "")),
    )
    if isinstance(library := _load(command), str):
        raise ConfigError(library)
    return library


@functools.cache
def _load(command: tuple[str, ...]) -> ctypes.CDLL | str:
    """The library, or what is wrong. So a compiler that fails is tried only once."""
    try:
        # The compiler's macros name its version and this processor's features: hosts that share a
        # home folder may differ in both.
        macros = _run(*command, "-x", "c++", "-E", "-dM", os.devnull)
        sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]*")) if path.is_file()]
        key = _digest(b"".join([*sources, *sorted(macros.splitlines()), repr(command).encode()]))
        try:
            return _cached(command, cache_folder() / f"kernel-{key}")
        except (OSError, RuntimeError):  # Having no cache, or no home, costs time alone.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return _cached(command, Path(folder))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").splitlines()
        reason = next((line for line in lines if "error" in line), f"status {error.returncode}")
        return f"The compiler {command[0]} cannot build the CPU kernel ({reason})."
    except FileNotFoundError:
        return f"The CPU kernel needs a C++ compiler, g++ or clang++, and {command[0]} is missing."
    except OSError as error:
        return f"The CPU kernel cannot be built or loaded ({error})."


def _cached(command: tuple[str, ...], folder: Path) -> ctypes.CDLL:
    """A library is named by its checksum, since loading a damaged one could crash the process."""
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        whole = [path for path in folder.glob("*.so") if path.stem == _digest(path.read_bytes())]
        if not whole:
            fresh = folder / f"{os.getpid()}.partial"
            fresh.touch()
            _run(*command, "-shared", str(_SOURCES / "epoch.cc"), "-o", str(fresh))
            whole = [fresh.replace(folder / f"{_digest(fresh.read_bytes())}.so")]
        return ctypes.CDLL(str(whole[0]))


def _run(*command: str) -> bytes:
    return subprocess.run(command, capture_output=True, check=True).stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
