"""Races the five optimizers on one network, each over a ladder of learning rates."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from liquidjax import cfc
from liquidjax.cfc import parameters
from liquidjax.errors import ConfigError, RunError, check_number, warn
from liquidjax.optim.catalog import OPTIMIZERS
from liquidjax.swarm.diagnostics.ranking import Entrant, Race, parse_needs, rank
from liquidjax.swarm.evaluation import Swarm, check_sequences
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.sequences import Sequences
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.plan import Plan
from liquidjax.swarm.training.trainer import Observer, Progress
from liquidjax.swarm.trial import Trial

LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
DEFAULT_NETWORK: dict[str, Any] = {"hidden_size": 32, "backbone_depth": 1}
_NO_LEARNING = 1e-30  # A rate that leaves every weight as it started.
_CHECKS = 15  # Of the validation loss, in one race.
_FEWEST_TIMINGS, _MOST_TIMINGS, _TIMING_SECONDS = 7, 60, 4.0


def rank_optimizers(
    particle: Mapping[str, Any] | None = None,
    train: Sequences | None = None,
    validation: Sequences | None = None,
    *,
    needs: Mapping[str, float] | None = None,
    steps: int = 300,
    learning_rates: Sequence[float] = LEARNING_RATES,
    mode: str = "tau",
    seed: int = 0,
    layout: str = "auto",
    observe: Observer | None = None,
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
        observe: Called with the progress, a few times a second.

    The other arguments are `evaluate`'s.
    """
    if train is None and validation is None:
        train, validation = built_in_task()
    check_sequences(train, validation)
    assert train is not None
    values = {} if particle is None else particle
    values = {**DEFAULT_NETWORK, **values} if isinstance(values, Mapping) else values
    network = Particle.parse(values, seed)
    swarm = Swarm(train, validation, mode, Plan.for_this_machine(layout))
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
    budget = _budget(steps, particle.batch_size, len(swarm.train))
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
        hyperparameters=particle.values(),
        weights=parameters.size(control.spec),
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


def state_bytes(name: str, particle: Particle, spec: cfc.Spec) -> int:
    """The size of the state that the optimizer builds for this network, without padding."""

    def state() -> Any:
        return OPTIMIZERS[name].build(particle).init(cfc.init(jax.random.key(0), spec))

    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(jax.eval_shape(state)))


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
        entrants = [dataclasses.replace(particle, learning_rate=rate) for rate in tried]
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
            dataclasses.replace(particle, learning_rate=trial.hyperparameters["learning_rate"]),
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
