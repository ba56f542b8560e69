"""The one exception family, and the checks that every package phrases the same way."""

import contextlib
import contextvars
import difflib
import inspect
import math
import numbers
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from liquidjax.terminal import printable

Limits = dict[str, Any]  # Keywords of `check_number`.
COUNT: Limits = {"whole": True, "at_least": 1}
PARTICLES: Limits = COUNT | {"below": 2**16}
POSITIVE: Limits = {"above": 0}
NON_NEGATIVE: Limits = {"at_least": 0}
SHARE: Limits = {"at_least": 0, "below": 1}

_LISTENERS = contextvars.ContextVar[tuple[list[str], ...]]("listeners", default=())


class LiquidJaxError(Exception):
    """A problem that the user can mend. The message names the cause and the remedy."""


class ConfigError(LiquidJaxError, ValueError):
    """A setting, hyperparameter or argument is not valid."""


class DataError(LiquidJaxError, ValueError):
    """Bars or sequences cannot be read or used."""


class RunError(LiquidJaxError):
    """A run cannot be opened, continued, written or concluded."""


class DivergenceError(RunError):
    """Training left no network with a finite loss."""


class LiquidJaxWarning(UserWarning):
    """The work goes on, but its result may not mean what the user expects."""


def warn(message: str) -> None:
    message = printable(message)
    for heard in _LISTENERS.get():
        if message not in heard:
            heard.append(message)
    warnings.warn(message, LiquidJaxWarning, stacklevel=_depth_of_caller())


def _depth_of_caller() -> int:
    """The `stacklevel` of the user's own line, which is the one that called the package."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    return 1 + max(depth for depth, name in enumerate(packages) if name == __package__)


@contextlib.contextmanager
def keeping_warnings() -> Iterator[list[str]]:
    """Yields a list that gains each of our warnings once, whether or not Python shows it."""
    heard: list[str] = []
    token = _LISTENERS.set((*_LISTENERS.get(), heard))
    try:
        yield heard
    finally:
        _LISTENERS.reset(token)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """The error for a mistyped name, with the nearest right one if any is near."""
    known = list(known)
    near = difflib.get_close_matches(str(name), known, n=1)
    remedy = f"Did you mean {near[0]!r}?" if near else f"Choose from: {', '.join(known)}."
    return ConfigError(f"Unknown {kind} {name!r}. {remedy}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def check_number(
    name: str,
    value: Any,
    *,
    whole: bool = False,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> None:
    """Refuses anything but a finite number within the given limits."""
    limits = {"at least": at_least, "above": above, "below": below, "at most": at_most}
    if not (
        isinstance(value, numbers.Integral if whole else numbers.Real)
        and not isinstance(value, bool)
        and math.isfinite(number := _as_float(value))
        and (at_least is None or number >= at_least)
        and (above is None or number > above)
        and (below is None or number < below)
        and (at_most is None or number <= at_most)
    ):
        wanted = " and ".join(f"{words} {end}" for words, end in limits.items() if end is not None)
        kind = "a whole number" if whole else "a finite number"
        raise ConfigError(
            f"{name} must be {', '.join(filter(None, [kind, wanted]))}; got {value!r}."
        )
