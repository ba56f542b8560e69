"""The two calls that we make of orbax, each on behalf of this host alone.

Under `jax.distributed`, orbax wants every host to make the same call, even when told which hosts
are active. There the call goes to a helper process that is part of no cluster: this module, run as
a script.
"""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

Content = tuple[PyTree, dict[str, Any]]  # Arrays, and their description.


def write(path: Path, content: Content) -> None:
    if jax.distributed.is_initialized():
        _in_helper(path, content)
        return
    from orbax.checkpoint import v1 as orbax  # Importing it takes seconds.

    with _uninterrupted(), _quietly():
        orbax.save(path, content[0], custom_metadata=content[1])


def read(path: Path) -> Content:
    if jax.distributed.is_initialized():
        return _in_helper(path)
    from orbax.checkpoint import v1 as orbax

    with _uninterrupted(), _quietly():
        description = orbax.metadata(path).custom_metadata
        return orbax.load(path), dict(description)


def _in_helper(*arguments: Any) -> Any:
    """Writes, if it is given a path and content. Reads, if it is given only a path."""
    helper = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps(arguments),
        capture_output=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        check=False,
    )
    if helper.returncode:
        raise ChildProcessError(
            f"The process that handles checkpoints ended with status {helper.returncode}."
        )
    answer = pickle.loads(helper.stdout)
    if isinstance(answer, RuntimeError):
        raise answer
    return answer


def _answer(path: Path, content: Content | None = None) -> Content | RuntimeError | None:
    """The helper's side."""
    try:
        if content is None:
            return read(path)
        write(path, content)
    except Exception as error:  # Not all of orbax's own can be pickled.
        return RuntimeError(repr(error))
    return None


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the end, since orbax's threads outlive an interrupt."""
    is_main = threading.current_thread() is threading.main_thread()
    if not (is_main and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drops orbax's log lines, and lets the exception alone tell of a failure.

    Orbax logs dozens of lines for each call. After a failure it also closes its event loop on
    reads that are still in flight, each of which prints a traceback from another thread.
    """
    logger, report = logging.getLogger("absl"), sys.unraisablehook

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return "orbax" not in record.pathname

    def report_others(event: Any) -> None:
        if str(event.exc_value) != "Event loop is closed":
            report(event)

    # This one stays: asyncio speaks up whenever the garbage collector finds a failed read.
    logging.getLogger("asyncio").addFilter(_is_no_abandoned_read)
    logger.addFilter(is_from_elsewhere)
    sys.unraisablehook = report_others
    try:
        yield
    except Exception:
        time.sleep(0.2)  # Those reads cannot be joined.
        raise
    finally:
        sys.unraisablehook = report
        logger.removeFilter(is_from_elsewhere)


def _is_no_abandoned_read(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return not ("exception was never retrieved" in message and "tensorstore" in message)


if __name__ == "__main__":
    pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
