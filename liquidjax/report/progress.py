"""Progress on standard error: a bar on a terminal, and a line a generation anywhere else."""

import datetime
import sys
import time
from types import TracebackType

from rich import progress
from rich.console import Console


class Display:
    """Follows work that comes in `steps` equal parts, such as generations."""

    def __init__(self, steps: int, *, done: int = 0, visible: bool = True) -> None:
        self._steps, self._first, self._done, self._visible = steps, done, done, visible
        self._began = time.monotonic()
        self._has_said_compiling = False
        console = Console(stderr=True, force_jupyter=False)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (visible and console.is_terminal),
        )
        self._task = self._bar.add_task("", total=steps, completed=done, left="")

    def __enter__(self) -> "Display":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        if self._visible:
            print(text, file=sys.stderr, flush=True)

    def update(self, fraction: float, compiling: bool) -> None:
        """Shows how far the current step has come."""
        activity = "compiling" if compiling else "training "
        if self._steps > 1:
            activity = f"generation {self._done + 1}/{self._steps}: {activity}"
        done = self._done + fraction
        self._bar.update(self._task, completed=done, description=activity, left=self._left(done))
        if compiling and self._bar.disable and not self._has_said_compiling:
            self._has_said_compiling = True
            self.say("Compiling: each new shape of network takes a few seconds, once.")

    def finish_step(self, result: str) -> None:
        self._done += 1
        if self._steps > 1:
            parts = [result, self._left(self._done)]
            self.say(f"Generation {self._done}/{self._steps}: {'; '.join(filter(None, parts))}")

    def _left(self, done: float) -> str:
        if done <= self._first or done >= self._steps:
            return ""
        seconds = (time.monotonic() - self._began) * (self._steps - done) / (done - self._first)
        return f"about {datetime.timedelta(seconds=round(seconds))} left"
