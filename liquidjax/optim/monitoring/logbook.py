"""The monitor's host half: time, memory, summary lines, and flags that stay raised."""

import math
import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from liquidjax.errors import ConfigError, check_number
from liquidjax.optim.monitoring import flags, reports, window
from liquidjax.optim.monitoring.monitor import Monitor, unwrap
from liquidjax.optim.monitoring.reports import Convergence, Usage, finite
from liquidjax.optim.monitoring.tensorboard import Board
from liquidjax.optim.monitoring.window import Statistics, Window

Curves = Mapping[str, Float[np.ndarray, " steps"]]

_NOTHING = np.zeros(0)
_LABELS = {"gradient_norm": "gradient", "update_norm": "update", "learning_rate": "rate"}


def to_standard_error(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Logbook:
    """Follows one model's training from the host.

    Args:
        monitor: Gives the window, the metrics and the thresholds. Default: `Monitor()`.
        log_frequency: Steps from one summary line to the next; None for no lines.
        write: Takes each line. Default: prints to standard error.
        tensorboard: A folder for every metric's curve. Then `close` the logbook, or use `with`.

    Attributes:
        steps: How many steps it has recorded.
    """

    steps: int

    def __init__(
        self,
        monitor: Monitor | None = None,
        *,
        log_frequency: int | None = 10,
        write: Callable[[str], Any] = to_standard_error,
        tensorboard: str | os.PathLike | None = None,
    ) -> None:
        if not isinstance(monitor, Monitor | None):
            raise ConfigError(f"monitor must be an optim.Monitor; got {monitor!r}.")
        if log_frequency is not None:
            check_number("log_frequency", log_frequency, whole=True, at_least=1)
        if not callable(write):
            raise ConfigError(f"write must be a function, such as print; got {write!r}.")
        if not isinstance(tensorboard, str | os.PathLike | None):
            raise ConfigError(f"tensorboard must be a folder's path; got {tensorboard!r}.")
        self.monitor = monitor or Monitor()
        self._log_frequency, self._write = log_frequency, write
        self._board = None if tensorboard is None else Board(tensorboard)
        self._followed_steps, self._followed = 0, dict[str, int]()
        self.reset()

    def reset(self) -> None:
        """Forgets all that was recorded, and restarts the clock."""
        self.steps, self._seconds, self._clock = 0, 0.0, time.perf_counter()
        self._recent: dict[str, np.ndarray] = {}
        self._first_loss: float | None = None
        self._best_loss = math.inf
        self._raised: set[str] = set()
        self._unjudged = 0

    def follow(self, state: PyTree) -> None:
        """Takes in what has been recorded since the last call, and the time since then.

        It waits for the device. Call it after each step, or at least once a window to miss none.

        Args:
            state: The monitor's state, or any pytree that holds it, such as an optimizer's.
        """
        total, rings = jax.device_get(unwrap(state))
        if total < self._followed_steps:  # The state was started afresh.
            self._followed_steps, self._followed = 0, {}
        curves = {}
        for name, ring in rings.items():
            kept = len(ring.values)
            new = int(ring.pushed) - self._followed.get(name, 0)
            curves[name] = ring.window().values[max(0, kept - new) :]
            if name == "loss" and new > kept and self._first_loss is None:
                self._first_loss = math.nan  # It has been overwritten.
            self._followed[name] = int(ring.pushed)
        steps, self._followed_steps = int(total) - self._followed_steps, int(total)
        self.extend(curves, steps, time.perf_counter() - self._clock)

    def record_loss(self, loss: float) -> None:
        """Records a `loss` without counting a step, or any time."""
        if np.ndim(loss) or np.asarray(loss).dtype.kind not in "iufV":
            raise ConfigError(f"The loss must be one number; got {loss!r}.")
        self._take({"loss": np.array([float(loss)])}, 0, 0.0)

    def extend(self, curves: Curves, steps: int, seconds: float) -> None:
        """Records several steps at once.

        Args:
            curves: Each metric's values, by its name. Each curve ends at the last of the steps.
            steps: How many there were.
            seconds: How long they took together.
        """
        every, left = self._log_frequency, steps
        while every and (due := every - self.steps % every) <= left:
            left -= due
            cuts = {name: max(0, len(values) - left) for name, values in curves.items()}
            self._take({n: curves[n][: cuts[n]] for n in cuts}, due, seconds * due / steps)
            curves = {name: curves[name][cut:] for name, cut in cuts.items()}
            self._write(self.summary())
        self._take(curves, left, seconds * left / max(steps, 1))
        self._clock = time.perf_counter()

    @property
    def faults(self) -> frozenset[str]:
        """The lasting flags found so far. Unlike `flags`, it costs nothing to read."""
        return frozenset(self._raised)

    def flags(self) -> tuple[str, ...]:
        """Returns every flag raised so far; but "plateaued" only if it still holds."""
        now = flags.of_curve(self._window("loss"), self.monitor.thresholds)
        return tuple(name for name in flags.FLAGS if name in self._raised or now.get(name))

    def statistics(self) -> dict[str, Statistics]:
        """Returns the statistics of the last window, for each metric that has been recorded."""
        return {name: self._statistics(name) for name in self._recent}

    def usage(self) -> Usage:
        """Returns the steps' count and time, and the memory in use now and at its peak."""
        host_mb = reports.host_megabytes()
        return Usage(
            steps=self.steps,
            seconds=self._seconds,
            step_seconds=self._seconds / self.steps if self.steps else None,
            host_mb=host_mb,
            device_mb=reports.device_megabytes("bytes_in_use"),
            peak_host_mb=max(host_mb, reports.peak_host_megabytes()),
            peak_device_mb=reports.device_megabytes("peak_bytes_in_use"),
        )

    def summary(self) -> str:
        """Returns one line on where training stands."""
        parts, usage = [f"step {self.steps}"], self.usage()
        if "loss" in self._recent:
            loss = self._statistics("loss")
            notes = filter(None, [f"mean {loss.mean:.5g}", self._trend(loss)])
            parts.append(f"loss {loss.current:.5g} ({', '.join(notes)})")
        parts += [f"{_LABELS[n]} {self._recent[n][-1]:.3g}" for n in _LABELS if n in self._recent]
        if usage.step_seconds is not None:
            parts.append(f"{1e3 * usage.step_seconds:.3g} ms/step")
        parts.append(f"host {usage.host_mb:,.0f} MB")
        if usage.device_mb is not None:
            parts.append(f"device {usage.device_mb:,.0f} MB")
        return " | ".join(filter(None, [*parts, ", ".join(self.flags())]))

    def report(self) -> Convergence:
        """Returns the convergence report. It has no time or memory, so it is repeatable."""
        metrics = self.statistics()
        loss = metrics.get("loss") or self._statistics("loss")
        rate = finite(-loss.slope) if loss.samples > 1 else None
        return Convergence(
            steps=self.steps,
            first_loss=finite(self._first_loss),
            best_loss=finite(self._best_loss),
            loss=finite(loss.mean),
            rate=rate,
            relative_rate=finite(rate / abs(loss.mean)) if rate is not None and loss.mean else None,
            trend=self._trend(loss),
            flags=self.flags(),
            metrics={name: self._plain(figures) for name, figures in metrics.items()},
        )

    def close(self) -> None:
        """Writes out and closes any curves for TensorBoard."""
        if self._board is not None:
            self._board.close()

    def __enter__(self) -> "Logbook":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _take(self, curves: Curves, steps: int, seconds: float) -> None:
        self.steps += steps
        self._seconds += seconds
        tracked, thresholds = self.monitor.metrics, self.monitor.thresholds
        curves = {
            name: values
            for name, values in curves.items()
            if len(values) and ("parameter_norms" if "/" in name else name) in tracked
        }
        for name, values in curves.items():
            joined = np.concatenate([self._recent.get(name, _NOTHING), values])
            self._recent[name] = joined[-self.monitor.window :]
            if self._board is not None:
                self._board.add(name, values, self.steps - len(values) + 1)

        losses, norms = curves.get("loss", _NOTHING), curves.get("gradient_norm", _NOTHING)
        found = flags.of_steps(Window.of(losses), Window.of(norms), thresholds)
        if len(losses):
            self._first_loss = losses[0] if self._first_loss is None else self._first_loss
            self._best_loss = np.fmin.reduce(losses, initial=self._best_loss, dtype=float)
        # Fitting a line costs as much as a small network's step, so it waits for a new window.
        self._unjudged += len(losses)
        if self._unjudged >= self.monitor.window:
            found["oscillating"] = flags.of_curve(self._window("loss"), thresholds)["oscillating"]
            self._unjudged = 0
        self._raised |= {name for name in found if found[name]}

    def _window(self, name: str) -> Window:
        return Window.of(self._recent.get(name, _NOTHING))

    def _statistics(self, name: str) -> Statistics:
        thresholds = self.monitor.thresholds
        figures = window.statistics(self._window(name), thresholds.plateau, thresholds.sigmas)
        return Statistics._make(figure.item() for figure in figures)

    def _trend(self, figures: Statistics) -> str | None:
        is_enough = figures.samples >= self.monitor.thresholds.min_samples
        return figures.trend if is_enough and math.isfinite(figures.slope) else None

    def _plain(self, figures: Statistics) -> dict[str, Any]:
        plain: dict[str, Any] = {name: finite(value) for name, value in figures._asdict().items()}
        del plain["direction"]
        return plain | {"samples": figures.samples, "trend": self._trend(figures)}
