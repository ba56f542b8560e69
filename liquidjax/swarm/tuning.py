"""A particle swarm search for a CfC, on any sequences."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from liquidjax.errors import ConfigError, RunError, check_choice, check_number, unknown_name, warn
from liquidjax.search import PSO, Dimension, RandomSearch
from liquidjax.search.space import Point, Space
from liquidjax.swarm import search_folder
from liquidjax.swarm.evaluation import check_sequences, evaluate
from liquidjax.swarm.particle import SCALES, Particle, check_name
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.trial import Trial

_METHODS: dict[str, type[PSO | RandomSearch]] = {"pso": PSO, "random": RandomSearch}


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """What `tune` found.

    Attributes:
        best: The finished trial with the lowest validation loss, with its `spec` and `params`.
        trials: Every trial, in order. They keep their curves, and only the best its weights.
    """

    best: Trial
    trials: list[Trial] = dataclasses.field(repr=False)


def tune(
    space: Mapping[str, Dimension | tuple[float, float] | float],
    train: Sequences,
    validation: Sequences,
    workdir: str | os.PathLike | None = None,
    *,
    particles: int = 8,
    generations: int = 10,
    method: str = "pso",
    prune: bool = False,
    on_generation: Callable[[list[Trial]], Any] | None = None,
    **settings: Any,
) -> Search:
    """Searches `space` for the lowest validation loss, training each generation as one swarm.

    Args:
        space: For each hyperparameter, a range `(low, high)` on its usual scale, a
            `search.Dimension`, or a fixed value. Those left out take their defaults.
        train: The sequences to train on.
        validation: The sequences that rank the trials.
        workdir: Where each generation is saved. The same call then resumes, or with more
            `generations`, extends the search.
        particles: Trials a generation.
        generations: How many.
        method: "pso", or its control, "random".
        prune: Whether a trial that trails the earlier generations' median is stopped.
        on_generation: Is given each generation's trials, once they are trained and saved.
        **settings: Keywords of `evaluate`, such as `mode`, `epochs` and `seed`.
    """
    check_sequences(train, validation)
    check_number("generations", generations, whole=True, at_least=1)
    check_choice("method", method, _METHODS)
    settings = _with_defaults(settings)
    dimensions = _dimensions(space, settings["mode"])
    start = Particle().values()
    searcher = _METHODS[method](dimensions, particles, seed=settings["seed"], start=start)
    evaluate([], train, validation, **settings)  # Refuses a bad setting before anything is saved.

    plan = {"particles": particles, "method": method, "prune": bool(prune)}
    with search_folder.opened(workdir, dimensions, train, validation, plan, settings) as book:
        for first in range(0, generations * particles, particles):
            points = searcher.ask()
            if first >= len(book.trials):
                settings.update(
                    memory_mb=book.memory_mb, prune_against=book.trials if prune else ()
                )
                trials = evaluate(list(map(_in_order, points)), train, validation, **settings)
                if not book.trials and all(trial.status == "too_large" for trial in trials):
                    raise ConfigError(
                        f"No network of the first generation fits in {book.memory_mb:,} MB."
                        " Raise memory_mb, or search smaller ones."
                    )
                book.add(trials)
                if on_generation is not None:
                    on_generation(trials)
            searcher.tell([trial.val_loss for trial in book.trials[first : first + particles]])
    if book.best is None:
        statuses = ", ".join(sorted({trial.status for trial in book.trials}))
        raise RunError(f"No trial finished ({statuses}). Try lower rates, or smaller networks.")
    return Search(book.best, book.trials)


def _with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    keywords = inspect.signature(evaluate).parameters.values()
    defaults = {k.name: k.default for k in keywords if k.kind is k.KEYWORD_ONLY}
    del defaults["prune_against"]
    for name in settings.keys() - defaults.keys():
        if name in SCALES:
            raise ConfigError(f"{name} is a hyperparameter: put it in the space.")
        raise unknown_name("setting", name, defaults)
    return defaults | dict(settings)


def _dimensions(space: Mapping[str, Any], mode: str) -> Space:
    if not isinstance(space, Mapping) or not space:
        raise ConfigError(f'space is a dictionary, such as {{"dropout": (0, 0.5)}}; got {space!r}.')
    dimensions = {name: _dimension(name, space[name]) for name in sorted(space, key=str)}
    for end in ("low", "high"):
        Particle.parse(_in_order({name: getattr(d, end) for name, d in dimensions.items()}))
    if mode != "tau" and (idle := sorted(dimensions.keys() & {"tau_min", "tau_max"})):
        warn(f"Mode {mode} has no use for {' or '.join(idle)}, so the search leaves it out.")
        return {name: dimensions[name] for name in dimensions if name not in idle}
    low = dimensions["tau_min"].low if "tau_min" in dimensions else Particle.tau_min
    high = dimensions["tau_max"].high if "tau_max" in dimensions else Particle.tau_max
    if low > high:
        raise ConfigError(f"tau_min ({low:g}) must not exceed tau_max ({high:g}). Give both.")
    return dimensions


def _dimension(name: str, given: Any) -> Dimension:
    check_name(name, SCALES)
    if isinstance(given, Dimension):
        if SCALES[name] == "integer" != given.scale:
            raise ConfigError(f'{name} is a whole number, so its scale must be "integer".')
        return given
    ends = given if isinstance(given, tuple | list) else (given, given)
    if len(ends) != 2:
        raise ConfigError(f"{name} takes a range (low, high) or one value; got {given!r}.")
    scale = "linear" if SCALES[name] == "log" and ends[0] == 0 else SCALES[name]
    try:
        return Dimension(ends[0], ends[1], scale)
    except ConfigError as error:
        raise ConfigError(f"In the range of {name}: {error}") from error


def _in_order(point: Point) -> Point:
    """Where the ranges of the time constants overlap, the lower is `tau_min`."""
    low, high = point.get("tau_min", Particle.tau_min), point.get("tau_max", Particle.tau_max)
    return point if low <= high else point | {"tau_min": high, "tau_max": low}
