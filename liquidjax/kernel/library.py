"""Compiles the kernel for this processor when it is first needed, and keeps it in a cache."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import filelock
import numpy as np

from liquidjax.errors import ConfigError
from liquidjax.store.atomic import cache_folder

_SOURCES = Path(__file__).parent
_FLAGS = (
    *("-std=c++17", "-O2", "-fno-math-errno", "-ffp-contract=fast"),
    *("-fPIC", "-pthread", "-fvisibility=hidden"),
    # Or on AMD's processors GCC leaves a lone sum unfused, and a row rounds by its tile's size.
    "--param=avoid-fma-max-bits=0",
)
# The kernel rounds by adding and subtracting a constant, and shows divergence by NaN. These flags
# optimize both away, and some also flush small numbers to zero in the whole process.
_INEXACT_FLAG = re.compile(
    "-Ofast|-f(fast-math|finite-math-only|unsafe-math-optimizations|associative-math"
    "|reciprocal-math|approx-func|no-honor-.*|fp-model=(fast|aggressive))"
)
# How a compiler admits to such a flag, when a script or a file of options gave it.
_INEXACT_MACRO = re.compile(rb"__FAST_MATH__ 1|__FINITE_MATH_ONLY__ 1|__GCC_IEC_559 0")

# By the command that builds it: a library, or what is wrong. So a failing compiler is tried once.
_LOADED: dict[tuple[str, ...], ctypes.CDLL | str] = {}


def load(dtype: np.dtype) -> ctypes.CDLL:
    """The kernel for float32 or float64. A `ConfigError` says why there can be none."""
    if (command := _command(dtype)) not in _LOADED:
        _LOADED[command] = _load(command, builds=True)
    if isinstance(library := _LOADED[command], str):
        raise ConfigError(library)
    return library


def is_built(dtype: np.dtype) -> bool:
    """Whether `load` would give the kernel at once."""
    try:
        command = _command(dtype)
        may_be_cached = command not in _LOADED and any(cache_folder().glob("kernel-*/*.so"))
    except (ConfigError, OSError, RuntimeError):
        return False
    if may_be_cached and isinstance(found := _load(command, builds=False), ctypes.CDLL):
        _LOADED[command] = found
    return isinstance(_LOADED.get(command), ctypes.CDLL)


def _command(dtype: np.dtype) -> tuple[str, ...]:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return (
        *(_words("CXX") or ["c++"]),
        *_FLAGS,
        *(("-march=native", "-mprefer-vector-width=512") if is_x86 else ("-mcpu=native",)),
        f"-DREAL={'float' if dtype == np.float32 else 'double'}",
        *_words("LIQUIDJAX_CXXFLAGS"),
    )


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise ConfigError(
            f"The CPU kernel cannot be built with this {variable} ({error})."
        ) from None


def _load(command: tuple[str, ...], builds: bool) -> ctypes.CDLL | str:
    """The library, or what is wrong."""
    try:
        macros = _macros(command)
        inexact = " ".join(filter(_INEXACT_FLAG.fullmatch, command))
        if inexact or _INEXACT_MACRO.search(macros):
            return (
                f"The CPU kernel would be wrong with {inexact or 'a flag like -ffast-math'}, which"
                " gives up IEEE arithmetic. Take it out of LIQUIDJAX_CXXFLAGS or CXX."
            )
        sources = [path.read_bytes() for path in sorted(_SOURCES.glob("*.[ch]*")) if path.is_file()]
        key = _digest(b"".join([*sources, *sorted(macros.splitlines()), repr(command).encode()]))
        if not builds:
            path = _whole(cache_folder() / f"kernel-{key}")
            return ctypes.CDLL(str(path)) if path else "The CPU kernel is not built yet."
        try:
            return _cached(command, cache_folder() / f"kernel-{key}")
        except (OSError, RuntimeError):  # Having no cache, or no home, costs time alone.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return _cached(command, Path(folder))
    except subprocess.CalledProcessError as error:
        lines = error.stderr.decode(errors="replace").strip().splitlines()
        last = lines[-1] if lines else f"status {error.returncode}"
        reason = next((line for line in lines if "error" in line), last)
        return f"The compiler {command[0]} cannot build the CPU kernel ({reason})."
    except OSError as error:
        if isinstance(error, FileNotFoundError) and error.filename in (command[0], None):
            missing = f"{command[0]} is missing"
            return f"The CPU kernel needs a C++ compiler, g++ or clang++, and {missing}."
        return f"The CPU kernel cannot be built or loaded ({error})."


@functools.cache
def _macros(command: tuple[str, ...]) -> bytes:
    """They name the compiler and this processor's features, in which hosts may differ."""
    return _run(*command, "-x", "c++", "-E", "-dM", os.devnull)


def _cached(command: tuple[str, ...], folder: Path) -> ctypes.CDLL:
    """Only building takes the lock, so a cache that is read-only still serves."""
    if not (path := _whole(folder)):
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "lock"):
            path = _whole(folder) or _build(command, folder)
    return ctypes.CDLL(str(path))


def _whole(folder: Path) -> Path | None:
    """A library is named by its checksum, since loading a damaged one could crash the process."""
    return next((p for p in folder.glob("*.so") if p.stem == _digest(p.read_bytes())), None)


def _build(command: tuple[str, ...], folder: Path) -> Path:
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        fresh = Path(scratch, "kernel")
        fresh.touch()
        _run(*command, "-shared", str(_SOURCES / "entries.cc"), "-o", str(fresh))
        return fresh.replace(folder / f"{_digest(fresh.read_bytes())}.so")


def _run(*command: str) -> bytes:
    return subprocess.run(command, capture_output=True, check=True).stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]
