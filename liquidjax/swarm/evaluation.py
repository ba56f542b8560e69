"""Particles in, trials out."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from liquidjax.errors import ConfigError, check_number, unknown_name, warn
from liquidjax.hyperparameters import HYPERPARAMETERS
from liquidjax.optim import Monitor
from liquidjax.search import pruning
from liquidjax.swarm import metrics
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.folds import Fold
from liquidjax.swarm.forms import FORM, Parser
from liquidjax.swarm.losses import Loss
from liquidjax.swarm.model import Model
from liquidjax.swarm.optimizers import Factory
from liquidjax.swarm.preparing import prepare
from liquidjax.swarm.quantiles import Quantiles
from liquidjax.swarm.training import Budget, MonitorOptions, Observer, Plan
from liquidjax.swarm.trial import Trial

# What a network has where neither its particle nor a keyword says.
USUAL_FORM: dict[str, Any] = {
    "mode": "tau",
    "activation": "lecun_tanh",
    "mixed_memory": False,
    "optimizer": "adamw",
}
_FEWEST_EPOCHS, _MOST_EPOCHS = 10, 100
_SEQUENCES_TO_SEE = 30_000  # About a thousand steps of the optimizer.


def evaluate(
    particles: Sequence[Mapping[str, Any]],
    train: Sequences,
    validation: Sequences | None,
    *,
    mode: str | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    seed: int = 0,
    layout: str = "auto",
    windows_per_epoch: int | None = None,
    prune_against: Sequence[Trial] = (),
    memory_mb: float | None = None,
    precision: str = "default",
    optimizer: str | Factory | None = None,
    monitor: Monitor | MonitorOptions | None = None,
    activation: str | None = None,
    mixed_memory: bool | None = None,
    loss: str | Loss | None = None,
    schedule: Callable[[np.ndarray], ArrayLike] | None = None,
    backend: str = "auto",
    metric: str | metrics.Function | None = None,
    maximize: bool | None = None,
    output_weights: ArrayLike | None = None,
    init: Trial | None = None,
    folds: int | Sequence[Fold] | None = None,
    observe: Observer | None = None,
    scale: bool = True,
    outputs: int | None = None,
) -> list[Trial]:
    """Trains a network for each particle, with clipping by global norm.

    Each result is what that network would reach alone, whatever it was batched with.

    Args:
        particles: A dictionary of hyperparameters for each network; see docs/swarm.md. It may
            also set its `cell`, `layers`, `wiring`, `mode`, `activation`, `mixed_memory`,
            `pooling` and `optimizer`.
        train: The sequences to train on.
        validation: The sequences that pick each network's best epoch. With none and no `folds`,
            the last epoch is kept, and a trial has no `val_loss`.
        mode: The CfC's: "tau", the default, "gated", "no_gate" or "pure".
        epochs: The most epochs. Default: 10, or for under 3,000 sequences more, up to 100.
        patience: A network stops after this many epochs without improvement. Default: 10, or a
            third of the default epochs if that is more.
        seed: For weights, order and dropout, unless a particle has its own `seed`.
        layout: "single" is one vmapped batch; "grouped" is batches of like cost; "auto" chooses.
        windows_per_epoch: Caps an epoch with a seeded sample of the training sequences.
        prune_against: Earlier trials. A network that trails their median is stopped early.
        memory_mb: What training may use on each device. Default: most of what is free.
        precision: Of matrix products. On a GPU, "highest" is float32 and "default" TensorFloat-32.
        optimizer: "adamw", the default, "adam", "sgd", "hn_adam", "bge_adam", or a function from
            the learning rate to any of optax's, such as `optax.lion`.
        monitor: The window, metrics and thresholds behind each trial's `health` and `convergence`.
            Default: only the loss and the gradient norm, which the flags need.
        activation: The backbone's: "lecun_tanh", the default, "silu", "relu", "tanh" or "gelu".
        mixed_memory: Whether an LSTM step runs before each update. By default none does.
        loss: "mse", "cross_entropy", "binary_cross_entropy", some `Quantiles`, or a function
            `(outputs, y)` that reduces their last axis. Default: the one that the targets or labels
            call for.
        schedule: A function from the epochs done, such as 2.25, to a factor on the learning rate:
            `optax.cosine_decay_schedule(1.0, epochs)`, for one.
        backend: "native" trains in the CPU kernel all but LTCs, wired CfCs and your own cells, and
            "jax" all in JAX. "auto" is "native" on a CPU that has a C++ compiler, unless the
            layout is "single".
        metric: What picks the best epoch, stops, prunes and ranks, in place of the validation
            loss: "accuracy", "auroc", "auprc", or a function `(outputs, y)` of all the validation
            targets.
        maximize: Whether more of that function is better.
        output_weights: Each output's, or class's, weight in a named loss.
        init: A trial to train further. Every network starts from its weights, and takes its
            scaling. It takes its hyperparameters, optimizer and loss where they are left out.
        folds: With no `validation`, how many folds to cut `train` into; or a `Fold` for each. A
            particle trains once in each fold, and its figures are their means.
        observe: Is given the progress, whose `fraction` goes from 0 to 1, a few times a second.
        scale: Whether the inputs and the targets are scaled, and the time constants that a particle
            leaves out come from `dt`. Losses and outputs are in your units either way.
            Under `Quantiles` the targets always are.
        outputs: How many a network has, for a `loss` that takes more than there are targets.

    Returns:
        A trial for each particle, in the order given.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(200, 10, 2))
        >>> train, validation = swarm.Sequences(x, x.cumsum(axis=1)).split(0.2)
        >>> trials = swarm.evaluate([{"hidden_size": 8}, {"hidden_size": 24}], train, validation)
        >>> [trial.spec.hidden_size for trial in trials]
        [8, 24]
    """
    settings = dict(locals())
    if hasattr(particles, "keys"):
        raise ConfigError("particles is a list of dictionaries; put a single one in a list.")
    prune_against = list(prune_against)
    if not all(isinstance(trial, Trial) for trial in prune_against):
        raise ConfigError("prune_against is a list of trials, as evaluate returns them.")
    parser, swarm, budget = set_up(train, validation, settings)
    parsed = list(map(parser.particle, particles))
    if seed and any(particle["seed"] != seed for particle in parsed):
        warn(
            f"seed={seed} is ignored where a particle has its own seed, as a trial's"
            " hyperparameters do. To retrain a trial on another seed, give trial.particle."
        )
    swarm.warn_of_slips(parsed, budget)
    return list(swarm.evaluate(parsed, with_pruning(budget, prune_against), observe).values())


_DEFAULTS = {
    keyword.name: keyword.default
    for keyword in inspect.signature(evaluate).parameters.values()
    if keyword.kind is keyword.KEYWORD_ONLY and keyword.name not in ("prune_against", "observe")
}


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """All of `evaluate`'s keywords, for a call that passes some of them on."""
    for name in settings.keys() - _DEFAULTS.keys():
        if name in (*HYPERPARAMETERS, *FORM):
            raise ConfigError(f"{name} is a hyperparameter: put it in the space or the particle.")
        raise unknown_name("setting", name, _DEFAULTS)
    return _DEFAULTS | dict(settings)


def set_up(
    train: Sequences,
    validation: Sequences | None,
    settings: Mapping[str, Any],
    keeps_outputs: bool = False,
    frozen: Model | None = None,
) -> tuple[Parser, Swarm, Budget]:
    """Checks `evaluate`'s keywords, and gives each to the part that reads it.

    With a model that is `frozen`, only adapters of it are trained.
    """

    def some(*names: str) -> dict[str, Any]:
        return {name: settings[name] for name in names}

    init = _checked_init(settings["init"], frozen)
    earlier = frozen or (None if init is None else init.require_model())
    train, validation, folds, encoding, times = prepare(
        train, validation, **some("folds", "seed", "scale"), earlier=earlier
    )
    scoring = some("loss", "output_weights", "outputs")
    if earlier is not None:
        scoring["outputs"] = earlier.output_size
    elif scoring["outputs"] is not None:
        check_number("outputs", scoring["outputs"], whole=True, at_least=1)
    if init is not None and scoring["loss"] is None:
        given = scoring["output_weights"]
        scoring["loss"] = init.loss
        scoring["output_weights"] = init.output_weights if given is None else given

    form = {name: settings[name] for name in USUAL_FORM if settings[name] is not None}
    parser = Parser(
        encoding.feature_count(train.input_size),
        **USUAL_FORM | form,
        seed=settings["seed"],
        base=None if init is None else init.particle | form,
        times=times,
        filling=encoding.filling,
    )
    plan = Plan.for_this_machine(**some("layout", "memory_mb", "precision", "backend"))
    keywords = scoring | some("monitor", "init", "backend")
    keywords |= {"frozen": frozen and frozen.params, "encoding": encoding}
    is_scaled = settings["scale"] or isinstance(scoring["loss"], Quantiles)
    keywords["scales_targets"] = is_scaled and not earlier
    swarm = Swarm(train, validation, plan, keeps_outputs, folds, parser.optimizer, **keywords)
    if validation is None and settings["metric"] is not None:
        raise ConfigError("A metric is of the validation sequences. Give some, or folds.")
    ranked = validation or train, swarm.loss, swarm.sizes[1], [fold.validation for fold in folds]
    metric = metrics.to_rank(settings["metric"], settings["maximize"], *ranked)
    limits = _usual_limits(len(train))
    limits |= {name: settings[name] for name in limits if settings[name] is not None}
    budget = Budget(**limits, **some("windows_per_epoch", "schedule"), metric=metric)
    return parser, swarm, budget


def _usual_limits(sequences: int) -> dict[str, Any]:
    epochs = min(max(round(_SEQUENCES_TO_SEE / sequences), _FEWEST_EPOCHS), _MOST_EPOCHS)
    return {"epochs": epochs, "patience": max(_FEWEST_EPOCHS, epochs // 3)}


def _checked_init(init: Trial | None, frozen: Model | None) -> Trial | None:
    if init is None:
        return None
    if not isinstance(init, Trial):
        raise ConfigError(f"init is a trial, as evaluate returns it; got {type(init).__name__}.")
    if len(init.require_model().networks) > 1:
        raise ConfigError("init is a trial of one network, and this one has an average.")
    if init.require_model().scaling is not None and frozen is None:
        raise ConfigError(
            "init has a model with a scaling of your own, which training does not apply. Train"
            " the trial without it further, on scaled data, or adapt this one."
        )
    return init


def with_pruning(
    budget: Budget, earlier: Sequence[Trial], median: bool = True, halving: bool = False
) -> Budget:
    """The budget, with the limits that `earlier` trials set in each of their folds."""
    metric = budget.metric
    if metric and any(t.status == "ok" and t.metric != metric.name for t in earlier):
        raise ConfigError(f"prune_against needs trials that were ranked by {metric.name} too.")

    def curve(trial: Trial, fold: int) -> pruning.Curve:
        own = trial.folds[fold] if trial.folds else trial
        values = list(map(metric.to_minimize, own.val_metrics)) if metric else own.val_losses
        return pruning.Curve(trial.status, values)

    count = max((len(trial.folds) for trial in earlier), default=0) or 1
    limits = (
        pruning.limits([curve(t, fold) for t in earlier], budget.epochs, median, halving, count)
        for fold in range(count)
    )
    return dataclasses.replace(budget, prune_above=tuple(limits))
