"""Races the five optimizers on one network, and ranks them for what the user needs."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from liquidjax.errors import ConfigError, DataError, RunError, check_number, unknown_name, warn
from liquidjax.networks import Spec
from liquidjax.optim.monitoring.reports import Plain
from liquidjax.optim.optimizers import OPTIMIZERS
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.evaluation import set_up, with_defaults
from liquidjax.swarm.particle import Particle, as_mapping
from liquidjax.swarm.training import Budget, Observer, Progress
from liquidjax.swarm.trial import Trial

NEEDS = ("time", "memory", "convergence", "robustness", "adaptive")
_USUAL_NEEDS = {"time": 1.0, "memory": 1.0, "convergence": 1.0, "robustness": 1.0}
LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
DEFAULT_NETWORK: dict[str, Any] = {"hidden_size": 32, "backbone_depth": 1}
_NO_LEARNING = 1e-30  # A rate that leaves every weight as it started.
_CHECKS = 15  # Of the validation loss, in one race.
_FEWEST_TIMINGS, _MOST_TIMINGS, _TIMING_SECONDS = 7, 60, 4.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entrant(Plain):
    """One optimizer's showing, at its own best learning rate.

    Attributes:
        name: The optimizer's.
        score: The mean of `scores`, weighted by the needs.
        scores: For each need, from 0 to 1: its figure as a share of the best entrant's.
        learning_rate: The rate with the lowest validation loss; None if all diverged.
        val_loss: That loss.
        step_seconds: The time of one training step, gradient included.
        relative_step_time: That, over Adam's.
        state_bytes: The size of its state for this network.
        steps_to_target: Steps until the validation loss reached the target; None if it never did.
        working_rates: The learning rates at which it reached the target.
        adapts: What it adjusts by itself as it trains.
        good_for: When to choose it.
    """

    name: str
    score: float = 0.0
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    learning_rate: float | None
    val_loss: float | None
    step_seconds: float
    relative_step_time: float
    state_bytes: int
    steps_to_target: float | None
    working_rates: tuple[float, ...]
    adapts: tuple[str, ...]
    good_for: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Race(Plain):
    """The five optimizers on one network.

    Attributes:
        ranking: Best first.
        needs: The weight that each need was given.
        hyperparameters: The network's; the learning rate among them was not used.
        weights: How many weights it has.
        steps: How long each entrant trained.
        learning_rates: Those that each was tried at.
        untrained_loss: The validation loss before any training.
        target_loss: Nine tenths of the way from there to the lowest loss of any entrant.
    """

    ranking: tuple[Entrant, ...]
    needs: dict[str, float]
    hyperparameters: dict[str, float]
    weights: int
    steps: int
    learning_rates: tuple[float, ...]
    untrained_loss: float
    target_loss: float

    def for_needs(self, needs: Mapping[str, float] | None) -> "Race":
        """Returns the same measurements, ranked for other `needs`, without racing again."""
        weights = parse_needs(needs)
        return dataclasses.replace(self, ranking=rank(self.ranking, weights), needs=weights)


def parse_needs(needs: Mapping[str, float] | None) -> dict[str, float]:
    """A weight for each of `NEEDS`: zero for one that is not named."""
    needs = _USUAL_NEEDS if needs is None else needs
    if not isinstance(needs, Mapping):
        raise ConfigError(f'needs maps names to weights, as in {{"memory": 1}}; got {needs!r}.')
    for name, weight in needs.items():
        if name not in NEEDS:
            raise unknown_name("need", name, NEEDS)
        check_number(f"The weight of {name}", weight, at_least=0)
    if not any(needs.values()):
        raise ConfigError(f"Give a weight above zero to at least one of: {', '.join(NEEDS)}.")
    return {name: float(needs.get(name, 0)) for name in NEEDS}


def rank(entrants: Sequence[Entrant], needs: Mapping[str, float]) -> tuple[Entrant, ...]:
    """Best first. Among equal scores, the lower validation loss wins."""
    merits = [_merits(entrant) for entrant in entrants]
    best = {need: max(merit[need] for merit in merits) or 1.0 for need in NEEDS}

    def scored(entrant: Entrant, merit: Mapping[str, float]) -> Entrant:
        scores = {need: merit[need] / best[need] for need in NEEDS}
        score = sum(needs[need] * scores[need] for need in NEEDS) / sum(needs.values())
        return dataclasses.replace(entrant, score=score, scores=scores)

    every = map(scored, entrants, merits)
    return tuple(sorted(every, key=lambda e: (-e.score, e.val_loss is None, e.val_loss)))


def _merits(entrant: Entrant) -> dict[str, float]:
    """For each need, a figure of which more is better."""
    steps = entrant.steps_to_target
    return {
        "time": 1 / entrant.step_seconds,
        "memory": 1 / entrant.state_bytes,
        "convergence": 0.0 if steps is None else 1 / max(steps, 1),
        "robustness": len(entrant.working_rates),
        "adaptive": len(entrant.adapts),
    }


def rank_optimizers(
    particle: Mapping[str, Any] | None = None,
    train: Sequences | None = None,
    validation: Sequences | None = None,
    *,
    needs: Mapping[str, float] | None = None,
    steps: int = 300,
    learning_rates: Sequence[float] = LEARNING_RATES,
    observe: Observer | None = None,
    **settings: Any,
) -> Race:
    """Measures the five optimizers here and now, and ranks them for `needs`.

    Args:
        particle: The network, as for `evaluate`; but the default size is one layer of 32 units.
        train: The sequences to train on. Default: a small built-in task.
        validation: The sequences to score on. Give both or neither.
        needs: Weights for any of "time", "memory", "convergence", "robustness" and "adaptive".
            Default: the first four, equally.
        steps: About how many optimizer steps each entrant takes.
        learning_rates: Those that each optimizer is tried at.
        observe: As for `evaluate`.
        **settings: Keywords of `evaluate`, such as `mode`, `seed` and `layout`.

    Returns:
        The race, whose `.ranking` has the best optimizer first.
    """
    if train is None and validation is None:
        train, validation = built_in_task()
    if train is None or validation is None:
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")
    parser, swarm, _ = set_up(train, validation, with_defaults(settings) | {"backend": "jax"})
    values = as_mapping(particle or {})
    sizes = {name: size for name, size in DEFAULT_NETWORK.items() if name in parser.names(values)}
    network = dataclasses.replace(parser.particle({**sizes, **values}), optimizer=None)
    return race(swarm, network, needs=needs, steps=steps, rates=learning_rates, observe=observe)


def race(
    swarm: Swarm,
    particle: Particle,
    *,
    needs: Mapping[str, float] | None = None,
    steps: int = 300,
    rates: Sequence[float] = LEARNING_RATES,
    observe: Observer | None = None,
) -> Race:
    """`rank_optimizers`, on a swarm that is already set up. Of several folds, the last counts."""
    weights, rates = parse_needs(needs), _parse_rates(rates)
    budget = _budget(steps, particle["batch_size"], len(swarm.train))
    by_optimizer = _train_at_rates(swarm, particle, rates, budget, observe)
    control = by_optimizer["adamw"].pop(_NO_LEARNING)
    if control.val_loss is None or control.convergence is None:
        raise RunError("The loss is not finite even before training. Scale the data down.")

    untrained, taken = control.val_losses[0], control.convergence.steps
    lowest = min(_lowest(trial) for ladder in by_optimizer.values() for trial in ladder.values())
    if lowest >= untrained:
        warn("No optimizer lowered the validation loss, so convergence cannot tell them apart.")
    target = untrained - 0.9 * max(0.0, untrained - lowest)
    best = {name: min(by_optimizer[name].values(), key=_lowest) for name in by_optimizer}
    seconds = _epoch_seconds(swarm, particle, best, budget)
    per_epoch = max(1, taken) / control.epochs

    def entrant(name: str) -> Entrant:
        trial, is_known = best[name], math.isfinite(_lowest(best[name]))
        epochs = epochs_to_reach(target, [untrained, *trial.val_losses])
        return Entrant(
            name=name,
            learning_rate=trial.hyperparameters["learning_rate"] if is_known else None,
            val_loss=_lowest(trial) if is_known else None,
            step_seconds=seconds[name] / per_epoch,
            relative_step_time=seconds[name] / seconds["adam"],
            state_bytes=state_bytes(name, particle, control.spec),
            steps_to_target=None if epochs is None else epochs * per_epoch,
            working_rates=tuple(r for r in rates if _lowest(by_optimizer[name][r]) <= target),
            adapts=OPTIMIZERS[name].adapts,
            good_for=OPTIMIZERS[name].good_for,
        )

    return Race(
        ranking=rank(list(map(entrant, OPTIMIZERS)), weights),
        needs=weights,
        hyperparameters=dict(particle.values),
        weights=particle.family.size(control.spec),
        steps=taken,
        learning_rates=rates,
        untrained_loss=untrained,
        target_loss=target,
    )


def built_in_task() -> tuple[Sequences, Sequences]:
    """Irregularly sampled noise; the target is a fading memory of one input, gated by another."""
    rng = np.random.default_rng(0)
    x, dt = rng.normal(size=(1280, 16, 3)), rng.exponential(0.5, size=(1280, 16))
    y, memory = np.zeros((1280, 16, 1)), np.zeros(1280)
    for t in range(16):
        memory = np.exp(-dt[:, t]) * memory + x[:, t, 0]
        y[:, t, 0] = np.tanh(memory) * (1 + np.tanh(x[:, t, 1])) + 0.1 * rng.normal(size=1280)
    return Sequences(x[:1024], y[:1024], dt[:1024]), Sequences(x[1024:], y[1024:], dt[1024:])


def state_bytes(name: str, particle: Particle, spec: Spec) -> int:
    """The size of the state that the optimizer builds for this network, without padding."""
    optimizer = OPTIMIZERS[name].build(particle.member())
    state = jax.eval_shape(optimizer.init, particle.family.shapes(spec))
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))


def epochs_to_reach(target: float, losses: Sequence[float]) -> float | None:
    """When a curve that starts at epoch 0 first falls to `target`, between epochs if need be."""
    for epoch in range(1, len(losses)):
        before, after = losses[epoch - 1], losses[epoch]
        if after <= target:
            is_crossing = math.isfinite(before) and before > target
            return epoch - (target - after) / (before - after) if is_crossing else float(epoch)
    return None


def _train_at_rates(
    swarm: Swarm,
    particle: Particle,
    rates: Sequence[float],
    budget: Budget,
    observe: Observer | None,
) -> dict[str, dict[float, Trial]]:
    """Each optimizer's trial at each rate. AdamW also trains a control that cannot learn."""
    by_optimizer: dict[str, dict[float, Trial]] = {}

    def report(progress: Progress) -> None:
        if observe is not None:
            observe(
                progress._replace(
                    fraction=(len(by_optimizer) + progress.fraction) / len(OPTIMIZERS)
                )
            )

    for name in OPTIMIZERS:
        tried = [*rates, _NO_LEARNING] if name == "adamw" else rates
        entrants = [particle.replace(learning_rate=rate) for rate in tried]
        trials = swarm.with_optimizer(name).evaluate(entrants, budget, report)
        by_optimizer[name] = dict(zip(tried, trials.values(), strict=True))
        if any(trial.status == "too_large" for trial in trials.values()):
            raise RunError("This network does not fit in memory. Race a smaller one.")
    return by_optimizer


def _epoch_seconds(
    swarm: Swarm, particle: Particle, best: Mapping[str, Trial], budget: Budget
) -> dict[str, float]:
    """The training in one epoch, without its validation.

    The optimizers take turns, and each keeps its lower quartile: other work only ever adds, but
    on a shared machine the very least time is one lucky moment.
    """
    runs = {
        name: swarm.with_optimizer(name).alone(
            particle.replace(learning_rate=trial.hyperparameters["learning_rate"]),
            budget,
        )
        for name, trial in best.items()
    }
    rounds, end = [], time.monotonic() + _TIMING_SECONDS
    for count in range(_MOST_TIMINGS):
        if count >= _FEWEST_TIMINGS and time.monotonic() > end:
            break
        rounds.append([[run.time_epoch(t) for t in (True, False)] for run in runs.values()])
    whole, rest = np.quantile(rounds, 0.25, axis=0).T
    # Validation is the same work for all five. The floor holds if it swamps the training.
    return dict(zip(runs, np.maximum(whole - rest.min(), 0.01 * whole).tolist(), strict=True))


def _budget(steps: int, batch_size: int, sequences: int) -> Budget:
    """Short epochs, so that the validation loss is seen often; and no early stopping."""
    check_number("steps", steps, whole=True, at_least=1)
    windows = min(sequences, math.ceil(steps / _CHECKS) * batch_size)
    epochs = math.ceil(steps / math.ceil(windows / batch_size))
    return Budget(epochs, epochs, windows)


def _parse_rates(rates: Sequence[float]) -> tuple[float, ...]:
    if np.ndim(rates) != 1 or not len(rates):
        raise ConfigError(f"learning_rates must be a list of at least one number; got {rates!r}.")
    for rate in rates:
        check_number("A learning rate", rate, above=_NO_LEARNING)
    return tuple(sorted(set(map(float, rates))))


def _lowest(trial: Trial) -> float:
    return min(filter(math.isfinite, trial.val_losses), default=math.inf)
