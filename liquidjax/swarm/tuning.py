"""A particle swarm search for a CfC, on any sequences."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import PyTree

from liquidjax.errors import ConfigError, RunError, check_number, unknown_name, warn
from liquidjax.hyperparameters import HYPERPARAMETERS, Table, in_order, ordered_pairs
from liquidjax.runs.folder import Record
from liquidjax.search import Dimension, loop
from liquidjax.search.space import Point, Space
from liquidjax.storage import checkpoint
from liquidjax.swarm import search_folder
from liquidjax.swarm.evaluation import Swarm, check_sequences, evaluate, with_pruning
from liquidjax.swarm.models import CfC, Family
from liquidjax.swarm.particle import Particle, as_mapping, check_name
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training import Budget, Plan
from liquidjax.swarm.trial import Trial

_BUDGET = ("epochs", "patience", "windows_per_epoch", "schedule")
_PLAN = ("layout", "memory_mb", "precision", "backend")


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
    settings = _with_defaults(settings)
    family = CfC(settings["mode"], settings["activation"], settings["mixed_memory"])
    settings |= {"particles": particles, "method": method, "prune": bool(prune)}
    return search(family, space, train, validation, workdir, generations, on_generation, settings)


def search(
    family: Family,
    space: Mapping[str, Any],
    train: Sequences,
    validation: Sequences,
    workdir: str | os.PathLike | None,
    generations: int,
    on_generation: Callable[[list[Trial]], Any] | None,
    settings: Mapping[str, Any],
) -> Search:
    """`tune`, for any family. A bad setting is refused before anything is saved."""
    check_number("generations", generations, whole=True, at_least=1)
    particles, seed = settings["particles"], settings["seed"]
    dimensions, start = _dimensions(space, family), Particle.parse({}, family, seed).values
    searcher = loop.searcher(settings["method"], dimensions, particles, seed, start)
    budget = Budget(**{name: settings[name] for name in _BUDGET})
    plan = Plan.for_this_machine(*(settings[name] for name in _PLAN))
    shared = {name: settings[name] for name in ("optimizer", "loss", "monitor")}
    swarm = Swarm(train, validation, plan, **shared)
    folder, earlier, trials, latest = None, list[Record](), list[Trial](), list[Trial]()
    weights: dict[int, PyTree] = {}  # The leader's, by its trial.

    def train_generation(points: list[Point], _: list[Record]) -> list[Record]:
        ordered = (in_order(point, family.hyperparameters) for point in points)
        networks = [Particle.parse(point, family, seed) for point in ordered]
        swarm.warn_of_slips(networks, budget)
        limited = with_pruning(budget, trials if settings["prune"] else ())
        latest[:] = swarm.evaluate(networks, limited).values()
        if not trials and all(trial.status == "too_large" for trial in latest):
            raise ConfigError(
                f"No network of the first generation fits in {swarm.plan.memory_mb:,} MB."
                " Raise memory_mb, or search smaller ones."
            )
        return list(map(search_folder.to_record, latest))

    def commit(records: list[Record], leaders: list[int]) -> None:
        nonlocal weights
        first = len(trials)
        weights = {i: weights[i] if i < first else latest[i - first].params for i in leaders}
        # Trials are the same whether they were just trained or read back.
        trials.extend(search_folder.from_record(record, family) for record in records[first:])
        if folder is not None:
            save = folder.save_leader
            folder.commit(records, particles, leaders, lambda i: save(i, records[i], weights[i]))
        if on_generation is not None:
            on_generation(list(latest))

    with contextlib.ExitStack() as stack:
        if workdir is not None:
            identity = search_folder.identity(dimensions, train, validation, settings)
            opened = search_folder.opened(workdir, identity, plan)
            folder, first = stack.enter_context(opened)
            first.check_resumes(settings["backend"])
            memory_mb = settings["memory_mb"] or first.memory_mb
            swarm.plan = dataclasses.replace(first, memory_mb=memory_mb)
            trials += folder.restore(earlier := folder.read_generations(particles), family)
            for leader in loop.leaders(earlier, 1, _score):
                weights[leader] = checkpoint.load(folder.leader(leader))[0]
        loop.run(
            searcher,
            earlier,
            particles=particles,
            generations=generations,
            keep=1,
            evaluate=train_generation,
            score=_score,
            commit=commit,
        )
    if not weights:
        statuses = ", ".join(sorted({trial.status for trial in trials}))
        raise RunError(f"No trial finished ({statuses}). Try lower rates, or smaller networks.")
    [(best, params)] = weights.items()
    trials[best] = dataclasses.replace(trials[best], params=params)
    return Search(trials[best], trials)


def _score(record: Record) -> float | None:
    return record["val_loss"]


def _with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    keywords = inspect.signature(evaluate).parameters.values()
    defaults = {k.name: k.default for k in keywords if k.kind is k.KEYWORD_ONLY}
    del defaults["prune_against"]
    for name in settings.keys() - defaults.keys():
        if name in HYPERPARAMETERS:
            raise ConfigError(f"{name} is a hyperparameter: put it in the space.")
        raise unknown_name("setting", name, defaults)
    return defaults | dict(settings)


def _dimensions(space: Mapping[str, Any], family: Family) -> Space:
    if not (space := as_mapping(space, "space")):
        raise ConfigError(f'space is a dictionary, such as {{"dropout": (0, 0.5)}}; got {space!r}.')
    table = {name: row for name, row in Particle.table(family).items() if row.scale}
    dimensions = {name: _dimension(name, space[name], table) for name in sorted(space, key=str)}
    lows, highs = ({n: getattr(d, end) for n, d in dimensions.items()} for end in ("low", "high"))
    for ends in (lows, highs):
        Particle.parse(in_order(ends, table), family)
    if idle := sorted(dimensions.keys() & family.unused({})):
        warn(f"This network has no use for {' or '.join(idle)}, so the search leaves it out.")
        return {name: dimensions[name] for name in dimensions if name not in idle}
    for low, high in ordered_pairs(table):
        least, most = lows.get(low, table[low].default), highs.get(high, table[high].default)
        if least > most:
            raise ConfigError(f"{low} ({least:g}) must not exceed {high} ({most:g}). Give both.")
    return dimensions


def _dimension(name: str, given: Any, table: Table) -> Dimension:
    check_name(name, table)
    if isinstance(given, Dimension):
        if table[name].scale == "integer" != given.scale:
            raise ConfigError(f'{name} is a whole number, so its scale must be "integer".')
        return given
    ends = given if isinstance(given, tuple | list) else (given, given)
    if len(ends) != 2:
        raise ConfigError(f"{name} takes a range (low, high) or one value; got {given!r}.")
    try:
        return Dimension(*table[name].on_scale(*ends))
    except ConfigError as error:
        raise ConfigError(f"In the range of {name}: {error}") from error
