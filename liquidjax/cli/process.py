"""The process-wide settings that a command makes, and a library must not."""

import atexit
import contextlib
import glob
import io
import logging
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from liquidjax import limits
from liquidjax.errors import LiquidJaxError, LiquidJaxWarning, RunError
from liquidjax.store.atomic import cache_folder
from liquidjax.terminal import printable

_UNREADABLE_PROGRAM = re.compile("Error reading persistent compilation cache entry for '(.+?)'")
# Under a limit on address space, loading a library or starting a thread is often what fails.
_OUT_OF_MEMORY = re.compile(
    "RESOURCE_EXHAUSTED|out of memory|bad_alloc|cannot allocate memory|can't start new thread"
    "|failed to map segment|cannot map zero-fill pages",
    re.IGNORECASE,
)


@contextlib.contextmanager
def as_a_command(muted: Iterable[str] = ("absl", "asyncio")) -> Iterator[None]:
    """`muted` names loggers. Orbax logs to these two, in full, each error that it also raises."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for name in muted:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with _delivering_interrupts(), warnings.catch_warnings():
        warnings.simplefilter("always", LiquidJaxWarning)
        warnings.showwarning = lambda text, *_, **__: _heed_warning(str(text))
        _keep_compiled_programs()
        _share_thread_limit()
        yield


def take_gpu_memory_as_needed() -> None:
    """Keeps JAX from reserving three quarters of a GPU, unless the user has their say."""
    if "jax" not in sys.modules:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error, or one that caused it, is any library's way of saying so."""
    if error is None:
        return False
    is_said = not isinstance(error, LiquidJaxError) and _OUT_OF_MEMORY.search(str(error))
    return isinstance(error, MemoryError) or bool(is_said) or is_out_of_memory(error.__cause__)


def write_result(text: str) -> None:
    try:
        if text:
            print(printable(text), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exiting tries again.
        if not isinstance(error, BrokenPipeError):
            raise RunError(f"Cannot write to standard output: {error.strerror}.") from error


def fail(status: int, message: str) -> int:
    print(printable(message), file=sys.stderr, flush=True)
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    if distributed is not None and distributed.is_initialized():
        os._exit(status)  # An orderly exit would wait for hosts that may be gone.
    atexit.register(_leave_lanes, status)
    return status


def _leave_lanes(status: int) -> None:
    """Nor can it be orderly while an interrupted search has a thread inside XLA."""
    if any(thread.name == limits.LANE_NAME for thread in threading.enumerate()):
        os._exit(status)


@contextlib.contextmanager
def _delivering_interrupts() -> Iterator[None]:
    """Sees to it that Ctrl-C ends in a KeyboardInterrupt, wherever it lands."""
    hook, was_raised, is_over = sys.unraisablehook, False, False

    def signal_again() -> None:
        if not is_over:
            signal.raise_signal(signal.SIGINT)

    def try_again() -> None:
        threading.Timer(0.01, signal_again).start()

    def interrupt(*_: Any) -> None:
        nonlocal was_raised
        if _is_loading_extension():  # Some crash if they are interrupted.
            try_again()
            return
        was_raised = True
        raise KeyboardInterrupt

    def keep_interrupts(dropped: Any) -> None:
        # Python drops a Ctrl-C that lands in a garbage-collector callback, and JAX has one.
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            try_again()
        else:
            hook(dropped)

    is_main = threading.current_thread() is threading.main_thread()
    if is_ours := is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = keep_interrupts
    try:
        yield
    except Exception as error:
        if was_raised:  # An import that is interrupted often fails with an error of its own.
            raise KeyboardInterrupt from error
        raise
    finally:
        sys.unraisablehook, is_over = hook, True
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_loading_extension() -> bool:
    return any(
        frame.f_code.co_qualname.startswith("ExtensionFileLoader.")
        for frame, _ in traceback.walk_stack(None)
    )


def _heed_warning(text: str) -> None:
    if not (unreadable := _UNREADABLE_PROGRAM.match(text)):
        print(f"warning: {printable(text)}", file=sys.stderr)
        return
    # JAX now compiles the program, but stores it only if no entry is in the way. It tells the
    # program's name and not which entry it read, so all of that name go.
    cache = Path(sys.modules["jax"].config.jax_compilation_cache_dir)
    with contextlib.suppress(OSError):
        for entry in cache.glob(f"{glob.escape(unreadable[1])}-*-cache"):
            entry.unlink(missing_ok=True)


def _share_thread_limit() -> None:
    """Holds XLA, LightGBM and NumPy to our threads. Each reads its variable as it starts."""
    if (threads := limits.cores()) < limits.visible_cores():
        for name in ("PJRT_NPROC", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, str(threads))


def _keep_compiled_programs() -> None:
    """Turns JAX's persistent cache on, unless the user, or a program that calls us, has its say."""
    if "jax" not in sys.modules:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder()))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        # XLA would keep its GPU autotuning there too, and fails where it cannot write it.
        os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
        # The cache spares no tracing, of which a fifth is noting each operation's Python stack.
        os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    # A cache that cannot be used costs time and nothing else.
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
    warnings.filterwarnings("always", _UNREADABLE_PROGRAM.pattern)
