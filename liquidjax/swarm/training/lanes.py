"""The threads that train, which Ctrl-C need not wait for."""

import atexit
import concurrent.futures
import contextlib
import gc
import io
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable

from liquidjax.limits import LANE_NAME

_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_STARTING, _EXITING = threading.Lock(), threading.Event()


class Lane(threading.Thread):
    """A thread for one piece of work, which starts at once. `outcome` tells how it ended.

    Nothing can stop XLA while it compiles or runs a program. So a lane is a daemon, which the
    threads of Python's own pools are not, and can be left to end by itself.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name=LANE_NAME, daemon=True)
        self._work = work
        self.outcome = concurrent.futures.Future[None]()
        with _STARTING:
            if _EXITING.is_set() and threading.current_thread().daemon:
                raise SystemExit  # This ends the user's daemon thread, without a word.
            self.start()

    def run(self) -> None:
        try:
            self.outcome.set_result(self._work())
        except BaseException as error:
            self.outcome.set_exception(error)


def ended(lanes: Iterable[Lane], seconds: float) -> list[Lane]:
    """Those that have ended, as soon as any has or after so many `seconds`."""
    by_outcome = {lane.outcome: lane for lane in lanes}
    done = concurrent.futures.wait(by_outcome, seconds, "FIRST_COMPLETED").done
    wait_for(finished := [by_outcome[outcome] for outcome in done])
    return finished


def wait_for(lanes: Iterable[threading.Thread], seconds: float | None = None) -> None:
    """Until all have ended, or for so many `seconds` in all."""
    began = time.monotonic()
    for lane in lanes:
        lane.join(None if seconds is None else max(0, began + seconds - time.monotonic()))


def _left_running() -> list[Lane]:
    return [thread for thread in threading.enumerate() if isinstance(thread, Lane)]


class _Exit:
    """Sees a program out that has left a lane running. Python's own exit would abort in it."""

    def begin(self) -> None:
        """A program that caught its Ctrl-C, and went on, can wait."""
        with _STARTING:
            _EXITING.set()
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            wait_for(_left_running())

    def __del__(self) -> None:
        """Python lets go of this once every exit handler has run, the user's among them."""
        if not _left_running():
            return
        for file in gc.get_objects():
            if type(file) in _BUFFERED:
                with contextlib.suppress(OSError, ValueError):
                    file.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)  # As Python ends after a Ctrl-C.


atexit.register(_Exit().begin)
