"""Progress on standard error: a bar on a terminal, and occasional lines anywhere else."""

import datetime
import sys
import time
from collections.abc import Iterable

from rich import progress
from rich.console import Console, RenderableType
from rich.text import Text

from liquidjax.terminal import printable

_SECONDS_BETWEEN_LINES = 30


class _Bar(progress.Progress):
    """With a second line, since the members' counts would crowd the bar out of 80 columns."""

    def get_renderables(self) -> Iterable[RenderableType]:
        yield from super().get_renderables()
        yield from (Text(f"  {task.fields['members']}") for task in self.tasks)


class Display:
    """Follows work that comes in `steps` equal parts, such as generations."""

    def __init__(
        self, steps: int, *, done: int = 0, visible: bool = True, unit: str = "generation"
    ) -> None:
        self._unit = unit
        self._steps, self._first, self._done, self._visible = steps, done, done, visible
        self._began = self._last_said = time.monotonic()
        self._members = ""
        self._has_said_compiling = False
        console = Console(stderr=True, force_jupyter=False)
        # Notebooks set FORCE_COLOR, which rich takes for a terminal, but they cannot redraw lines.
        can_redraw = console.is_terminal and console.file.isatty()
        self._bar = _Bar(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (visible and can_redraw),
        )
        self._task = self._bar.add_task("", total=steps, completed=done, left="", members="")

    def __enter__(self) -> "Display":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, text: str) -> None:
        """Any thread may call it."""
        self._last_said = time.monotonic()
        if self._visible:
            # One write, so that lines stay whole.
            print(f"{printable(text)}\n", end="", file=sys.stderr, flush=True)

    def update(self, fraction: float, compiling: bool, *members: int) -> None:
        """Shows how far the current step has come and, as `count` takes them, how members stand."""
        if members:
            self.count(*members)
        activity = "compiling" if compiling else "training "
        if self._steps > 1:
            activity = f"{self._unit} {self._done + 1}/{self._steps}: {activity}"
        done = self._done + fraction
        self._bar.update(self._task, completed=done, description=activity, left=self._left(done))
        if compiling and self._bar.disable and not self._has_said_compiling:
            self._has_said_compiling = True
            self.say("Compiling: each new shape of network takes a few seconds, once.")
        elif self._bar.disable and time.monotonic() - self._last_said > _SECONDS_BETWEEN_LINES:
            self.say(
                _joined(f"  {activity.strip()} {fraction:.0%}", self._members, self._left(done))
            )

    def count(self, healthy: int, stopped: int, diverged: int, flagged: int) -> None:
        self._members = f"{healthy} healthy, {stopped} stopped early, {diverged} diverged"
        self._members += f", {flagged} flagged" if flagged else ""
        self._bar.update(self._task, members=self._members)

    def finish_step(self, result: str = "") -> None:
        self._done += 1
        if self._steps > 1:
            line = _joined(result, self._members, self._left(self._done))
            self.say(f"{self._unit.title()} {self._done}/{self._steps}: {line}")
        elif self._members:
            self.say(f"Trained: {self._members}.")

    def _left(self, done: float) -> str:
        if done <= self._first or done >= self._steps:
            return ""
        seconds = (time.monotonic() - self._began) * (self._steps - done) / (done - self._first)
        return f"about {datetime.timedelta(seconds=round(seconds))} left"


def _joined(*parts: str) -> str:
    return "; ".join(filter(None, parts))
