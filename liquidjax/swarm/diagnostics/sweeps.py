"""The sensitivity experiment: a particle's twins and sweeps, trained as one swarm."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from liquidjax.errors import ConfigError, RunError, check_number, unknown_name, warn
from liquidjax.hyperparameters import Catalogue, ordered_pairs
from liquidjax.optim import optimizers
from liquidjax.optim.monitoring.tracker import Twins
from liquidjax.report.progress import Display
from liquidjax.search import Dimension
from liquidjax.search.space import Space
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.diagnostics.influence import Sensitivity, Sweep, weigh
from liquidjax.swarm.engine import warn_if_ignored
from liquidjax.swarm.evaluation import set_up, with_defaults
from liquidjax.swarm.objective import Objective
from liquidjax.swarm.particle import Particle, as_mapping
from liquidjax.swarm.training import Observer, Progress
from liquidjax.swarm.trial import Trial

# Each particle's loss: NaN if it diverged, and None if it could not be trained at all.
Measure = Callable[[Sequence[Any]], Sequence[float | None]]


@dataclasses.dataclass(frozen=True)
class Design:
    """The size of an experiment: its seeds, a sweep's points, and a twin's relative change."""

    seeds: int
    points: int
    change: float

    def __post_init__(self) -> None:
        check_number("seeds", self.seeds, whole=True, at_least=2)
        check_number("points", self.points, whole=True, at_least=2)
        check_number("change", self.change, above=0, below=1)


def sensitivity(
    particle: Mapping[str, Any],
    train: Sequences,
    validation: Sequences | None,
    *,
    ranges: Space | None = None,
    leave_out: Collection[str] = (),
    seeds: int = 3,
    points: int = 3,
    change: float = 0.01,
    objective: Objective | None = None,
    observe: Observer | None = None,
    progress: bool = False,
    **settings: Any,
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
        objective: What to measure in place of the loss. `particle` may have its hyperparameters.
        observe: As for `evaluate`.
        progress: Whether to show progress on standard error.
        **settings: Keywords of `evaluate`, such as `mode`, `epochs` and `seed`.

    Returns:
        Each hyperparameter's influence, most important first.
    """
    design = Design(seeds, points, change)
    parser, swarm, budget = set_up(train, validation, with_defaults(settings), bool(objective))
    given, judged = dict(as_mapping(particle)), objective.hyperparameters if objective else {}
    own = {name: given.pop(name, row.default) for name, row in judged.items()}
    network = parser.particle(given)
    centre = Judged(
        network.family, {**network.values, **own}, network.optimizer, network.form, judged
    )
    warn_if_ignored([network], swarm.optimizer)
    space = dimensions(centre, swarm.optimizer, {} if ranges is None else ranges, leave_out)
    trials: dict[Particle, Trial] = {}

    def report(found: Progress) -> None:
        display.update(*found)
        if observe is not None:
            observe(found)

    def measure(particles: Sequence[Judged]) -> list[float | None]:
        networks = list(dict.fromkeys(particle.network for particle in particles))
        display.say(f"Training {len(networks)} networks.")
        trials.update(zip(networks, swarm.evaluate(networks, budget, report).values(), strict=True))
        display.finish_step()
        losses = dict(zip(trials, losses_of(list(trials.values()), network), strict=True))
        return [figure(particle, losses[particle.network]) for particle in particles]

    def figure(particle: Judged, loss: float | None) -> float | None:
        if objective is None or loss is None or math.isnan(loss):
            return loss
        return objective.judge(trials[particle.network], particle.values)["objective"]

    with Display(1, visible=progress) as display:
        result = experiment(measure, centre, space, design, objective.name if objective else "loss")
    return dataclasses.replace(result, trials=len(trials))


@dataclasses.dataclass(frozen=True, eq=False)
class Judged(Particle):
    """A particle with any of an objective's hyperparameters, which need no training."""

    judged: Catalogue = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> Catalogue:
        return {**super().rows, **self.judged}

    @property
    def network(self) -> Particle:
        values = {name: value for name, value in self.values.items() if name not in self.judged}
        return Particle(self.family, values, self.optimizer, self.form)


def losses_of(trials: Sequence[Trial], centre: Particle) -> list[float | None]:
    """Each trial's validation loss, or NaN if it diverged.

    So does one that turned non-finite, or that exploded and never got back to its first loss: the
    size of such a loss is chance, and would dwarf every other effect. A flag that the centre itself
    raises tells nothing, and is ignored.
    """
    seed = {"seed": centre["seed"]}
    own = [t for t in trials if t.hyperparameters | seed == centre.hyperparameters]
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


def experiment(
    measure: Measure, centre: Particle, space: Space, design: Design, figure: str = "loss"
) -> Sensitivity:
    """Asks `measure` once, for every distinct particle that the twins and sweeps need.

    Twins share the centre's seed, so theirs is the derivative of that very training run.
    `figure` names what is measured.
    """
    seeds, points, change = dataclasses.astuple(design)
    repeats = [centre.replace(seed=(centre["seed"] + k) % 2**31) for k in range(seeds)]
    twins = {name: _twins(centre, name, change) for name in space}
    pairs = {name: [centre.replace(**{name: end}) for end in twins[name][:2]] for name in space}
    grids = {
        name: {v: [p.replace(**{name: v}) for p in repeats] for v in _grid(centre, name, d, points)}
        for name, d in space.items()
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
        value, found = centre[name], np.array(list(table.values()), float)
        return Sweep(name, value, derivative, twins[name].scale, list(table), found)

    return weigh(list(map(sweep, space)), own, [p["seed"] for p in repeats], len(particles), figure)


def dimensions(
    centre: Particle, optimizer: str | optimizers.Recipe, ranges: Space, leave_out: Collection[str]
) -> Space:
    """The ranges to sweep, the optimizer's first."""
    ignored = optimizers.recipe(centre.optimizer or optimizer).ignores
    idle = [*ignored, *centre.family.unused(centre.values)]
    table = centre.rows
    names = [name for name in (*optimizers.DIMENSIONS, *table) if name in centre.values]
    space = {n: Dimension(*table[n].around(centre[n])) for n in names if table[n].scale}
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
        if table[name].scale == "integer" != range_.scale:
            raise ConfigError(f'The range of {name} must have the scale "integer".')
        space[name] = range_
    skipped = {*leave_out, *idle, *(name for name in space if space[name].is_fixed)}
    if skipped >= space.keys():
        raise ConfigError(
            "Every dimension is left out, fixed or without effect; keep at least one."
        )
    return {name: space[name] for name in space if name not in skipped}


def _grid(centre: Particle, name: str, range_: Dimension, points: int) -> list[float]:
    """Evenly spaced values, of which the nearest gives way to the centre's own."""
    own, units = centre[name], np.linspace(0, 1, points)
    if range_.low <= own <= range_.high:
        nearest = int(np.abs(units - range_.encode(own)).argmin())
        if range_.low < own < range_.high and points > 2:  # Keep both ends, to span the range.
            nearest = min(max(nearest, 1), points - 2)
        units = np.delete(units, nearest)
    values = (_in_order(centre, name, range_.decode(unit)) for unit in units.tolist())
    return sorted({own, *values})


def _twins(centre: Particle, name: str, change: float) -> Twins:
    own, row = centre[name], centre.rows[name]
    low, high, scale = Twins.around(name, own, change, whole=row.scale == "integer")
    if high >= row.limits.get("below", math.inf) or high > row.limits.get("at_most", math.inf):
        high = own
    return Twins(_in_order(centre, name, low), _in_order(centre, name, high), scale)


def _in_order(centre: Particle, name: str, value: float) -> float:
    """Keeps one of an ordered pair, such as the time constants, from passing the other."""
    for low, high in ordered_pairs(centre.family.hyperparameters):
        value = min(value, centre[high]) if name == low else value
        value = max(value, centre[low]) if name == high else value
    return value
