"""The process-wide settings that a command makes, and a library must not."""

import contextlib
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from liquidjax.errors import LiquidJaxWarning, RunError


@contextlib.contextmanager
def as_a_command() -> Iterator[None]:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    for name in ("absl", "asyncio"):  # Orbax logs in full each error that it also raises.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    hook = sys.unraisablehook

    def keep_interrupts(dropped: Any) -> None:
        # Python drops a Ctrl-C that lands in a garbage-collector callback, and JAX has one.
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        else:
            hook(dropped)

    sys.unraisablehook = keep_interrupts
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", LiquidJaxWarning)
            warnings.showwarning = lambda text, *_, **__: print(f"warning: {text}", file=sys.stderr)
            _keep_compiled_programs()
            yield
    finally:
        sys.unraisablehook = hook


def write_result(text: str) -> None:
    try:
        if text:
            print(text, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exiting tries again.
        if not isinstance(error, BrokenPipeError):
            raise RunError(f"Cannot write to standard output: {error.strerror}.") from error


def fail(status: int, message: str) -> int:
    print(message, file=sys.stderr, flush=True)
    distributed = getattr(sys.modules.get("jax"), "distributed", None)
    if distributed is not None and distributed.is_initialized():
        os._exit(status)  # An orderly exit would wait for hosts that may be gone.
    return status


def _keep_compiled_programs() -> None:
    """Turns JAX's persistent cache on, unless the user, or a program that calls us, has its say."""
    if "jax" not in sys.modules:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "liquidjax"
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        # The cache spares no tracing, of which a fifth is noting each operation's Python stack.
        os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    # A cache that cannot be used costs time and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
