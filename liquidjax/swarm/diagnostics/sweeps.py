"""The sensitivity experiment: a particle's twins and sweeps, trained as one swarm."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, RunError, check_number, unknown_name, warn
from liquidjax.optim import catalog
from liquidjax.optim.monitoring.twins import Twins
from liquidjax.search import Dimension
from liquidjax.search.space import Space
from liquidjax.swarm.diagnostics.influence import Sensitivity, Sweep, weigh
from liquidjax.swarm.evaluation import Swarm, check_sequences, warn_if_ignored
from liquidjax.swarm.losses import Loss
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.plan import Plan
from liquidjax.swarm.training.trainer import Observer
from liquidjax.swarm.trial import Trial

# Each particle's loss: NaN if it diverged, and None if it could not be trained at all.
Measure = Callable[[Sequence[Any]], Sequence[float | None]]

_WHOLE = ("hidden_size", "backbone_depth", "backbone_width", "batch_size")


def sensitivity(
    particle: Mapping[str, Any],
    train: Sequences,
    validation: Sequences,
    *,
    ranges: Space | None = None,
    leave_out: Collection[str] = (),
    seeds: int = 3,
    points: int = 3,
    change: float = 0.01,
    mode: str = "tau",
    optimizer: str = "adamw",
    epochs: int = 10,
    patience: int = 10,
    seed: int = 0,
    layout: str = "auto",
    windows_per_epoch: int | None = None,
    observe: Observer | None = None,
    activation: str = "lecun_tanh",
    mixed_memory: bool = False,
    loss: str | Loss | None = None,
    schedule: Callable[[np.ndarray], ArrayLike] | None = None,
) -> Sensitivity:
    """Measures how much each hyperparameter moves the validation loss around `particle`.

    Args:
        particle: The hyperparameters to start from, as for `evaluate`.
        train: The sequences to train on.
        validation: The sequences to score on.
        ranges: A `search.Dimension` to sweep, for any name. Others get a range around the particle.
        leave_out: Names not to measure. So is one whose range is fixed, or that has no effect under
            this mode or optimizer.
        seeds: How many seeds every sweep is repeated on, counting up from the particle's.
        points: Values a sweep, the particle's own included.
        change: The share by which a twin differs.
        observe: Called with the progress, a few times a second.

    The other arguments are `evaluate`'s.
    """
    check_sequences(train, validation)
    centre = Particle.parse(particle, seed)
    plan = Plan.for_this_machine(layout)
    form: dict[str, Any] = {"activation": activation, "mixed_memory": mixed_memory}
    swarm = Swarm(train, validation, mode, plan, optimizer=optimizer, loss=loss, **form)
    warn_if_ignored([centre], optimizer)
    budget = Budget(epochs, patience, windows_per_epoch, schedule=schedule)
    space = dimensions(swarm, centre, {} if ranges is None else ranges, leave_out, more={})

    def measure(particles: Sequence[Particle]) -> list[float | None]:
        return losses_of(list(swarm.evaluate(particles, budget, observe).values()), centre)

    return experiment(measure, centre, space, seeds, points, change)


def losses_of(trials: Sequence[Trial], centre: Particle) -> list[float | None]:
    """Each trial's validation loss, or NaN if it diverged.

    So does one that turned non-finite, or that exploded and never got back to its first loss: the
    size of such a loss is chance, and would dwarf every other effect. A flag that the centre itself
    raises tells nothing, and is ignored.
    """
    own = [t for t in trials if Particle.parse(t.hyperparameters | {"seed": centre.seed}) == centre]
    usual = {flag for trial in own for flag in trial.health}

    def loss(trial: Trial) -> float | None:
        new, report = set(trial.health) - usual, trial.convergence
        if trial.status == "diverged" or "non_finite" in new:
            return math.nan
        if trial.val_loss is None or report is None or report.first_loss is None:
            return trial.val_loss
        is_lost = "exploding" in new and trial.val_loss > report.first_loss
        return math.nan if is_lost else trial.val_loss

    return list(map(loss, trials))


def check_design(seeds: int, points: int, change: float) -> None:
    check_number("seeds", seeds, whole=True, at_least=2)
    check_number("points", points, whole=True, at_least=2)
    check_number("change", change, above=0, below=1)


def experiment(
    measure: Measure,
    centre: Particle,
    space: Space,
    seeds: int,
    points: int,
    change: float,
    figure: str = "loss",
) -> Sensitivity:
    """Asks `measure` once, for every distinct particle that the twins and sweeps need.

    Twins share the centre's seed, so theirs is the derivative of that very training run.
    `figure` names what is measured.
    """
    check_design(seeds, points, change)
    repeats = [_with(centre, "seed", (centre.seed + k) % 2**31) for k in range(seeds)]
    twins = {name: _twins(centre, name, change) for name in space}
    pairs = {name: [_with(centre, name, end) for end in twins[name][:2]] for name in space}
    grids = {
        name: {v: [_with(p, name, v) for p in repeats] for v in _grid(centre, name, range_, points)}
        for name, range_ in space.items()
    }
    rows = [repeats, *pairs.values(), *(row for grid in grids.values() for row in grid.values())]
    particles = list(dict.fromkeys(particle for row in rows for particle in row))
    losses = dict(zip(particles, measure(particles), strict=True))

    if any(losses[particle] is None for particle in repeats):
        raise RunError("This network does not fit in memory, so its sensitivity cannot be told.")
    own = np.array([losses[particle] for particle in repeats], float)
    if not np.isfinite(own).all():
        raise RunError(
            f"This network diverged on {np.sum(~np.isfinite(own))} of {seeds} seeds, so its"
            " sensitivity cannot be told. Lower its learning rate."
        )

    def sweep(name: str) -> Sweep:
        table = {value: [losses[p] for p in row] for value, row in grids[name].items()}
        for value in [value for value in table if None in table[value]]:
            warn(f"{name}={value} does not fit in memory, so its sweep leaves it out.")
            del table[value]
        derivative = twins[name].derivative(*(losses[twin] for twin in pairs[name]))
        value, found = getattr(centre, name), np.array(list(table.values()), float)
        return Sweep(name, value, derivative, twins[name].scale, list(table), found)

    return weigh(list(map(sweep, space)), own, [p.seed for p in repeats], len(particles), figure)


def dimensions(
    swarm: Swarm, centre: Particle, ranges: Space, leave_out: Collection[str], more: Space
) -> Space:
    """The ranges to sweep. `more` has default ones for the fields of a subclass of `Particle`."""
    idle = [*catalog.entry(swarm.optimizer).ignores]
    idle += [] if swarm.base.mode == "tau" else ["tau_min", "tau_max"]
    idle += [] if centre.backbone_depth else ["dropout", "backbone_width"]
    space = {**_nearby(centre), **more}
    if not isinstance(ranges, Mapping):
        raise ConfigError(f"ranges must map names to search.Dimension; got {ranges!r}.")
    if isinstance(leave_out, str):
        raise ConfigError(f"leave_out is a list of names; write [{leave_out!r}].")
    if not isinstance(leave_out, Collection):
        raise ConfigError(f"leave_out must be a list of names; got {leave_out!r}.")
    for name in (*ranges, *leave_out):
        if name not in space:
            raise unknown_name("dimension", name, space)
    for name, range_ in ranges.items():
        if not isinstance(range_, Dimension):
            raise ConfigError(f"The range of {name} must be a search.Dimension; got {range_!r}.")
        if name in _WHOLE and range_.scale != "integer":
            raise ConfigError(f'The range of {name} must have the scale "integer".')
        space[name] = range_
    skipped = {*leave_out, *idle, *(name for name in space if space[name].is_fixed)}
    if skipped >= space.keys():
        raise ConfigError(
            "Every dimension is left out, fixed or without effect; keep at least one."
        )
    return {name: space[name] for name in space if name not in skipped}


def _nearby(centre: Particle) -> dict[str, Dimension]:
    """Ranges that a user might plausibly try next."""

    def decade(value: float) -> Dimension:
        return Dimension(float(f"{value / 10:.12g}"), float(f"{value * 10:.12g}"), "log")

    def octave(value: int) -> Dimension:
        return Dimension(max(1, value // 2), value * 2, "integer")

    depth, width = centre.backbone_depth, centre.backbone_width
    return {
        "learning_rate": decade(centre.learning_rate),
        "momentum": Dimension(0.5, 0.99),
        "weight_decay": Dimension(0.0, 0.1),
        "epsilon": Dimension(1e-10, 1e-4, "log"),
        "hidden_size": octave(centre.hidden_size),
        "backbone_depth": Dimension(max(min(1, depth), depth - 1), depth + 1, "integer"),
        **({"backbone_width": octave(width)} if width else {}),
        "tau_min": decade(centre.tau_min),
        "tau_max": decade(centre.tau_max),
        "dropout": Dimension(0.0, 0.5),
        "gradient_clip": decade(centre.gradient_clip),
        "batch_size": octave(centre.batch_size),
    }


def _grid(centre: Particle, name: str, range_: Dimension, points: int) -> list[float]:
    """Evenly spaced values, of which the nearest gives way to the centre's own."""
    own, units = getattr(centre, name), np.linspace(0, 1, points)
    if range_.low <= own <= range_.high:
        nearest = int(np.abs(units - range_.encode(own)).argmin())
        if range_.low < own < range_.high and points > 2:  # Keep both ends, to span the range.
            nearest = min(max(nearest, 1), points - 2)
        units = np.delete(units, nearest)
    values = (_in_order(centre, name, range_.decode(unit)) for unit in units.tolist())
    return sorted({own, *values})


def _twins(centre: Particle, name: str, change: float) -> Twins:
    own = getattr(centre, name)
    low, high, scale = Twins.around(name, own, change, whole=name in _WHOLE)
    high = own if name == "dropout" and high >= 1 else high
    return Twins(_in_order(centre, name, low), _in_order(centre, name, high), scale)


def _in_order(centre: Particle, name: str, value: float) -> float:
    """Keeps one time constant from passing the other."""
    if name == "tau_min":
        return min(value, centre.tau_max)
    return max(value, centre.tau_min) if name == "tau_max" else value


def _with(particle: Particle, name: str, value: Any) -> Particle:
    return dataclasses.replace(particle, **{name: value})
