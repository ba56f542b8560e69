"""A whole search: our PSO against Optuna's TPE and median pruner driving ncps.

Both get the same planted market, the default ranges and the same time. Each clock starts when its
libraries are imported, so ours includes compiling.
"""

import tempfile
import time
from typing import Any

import numpy as np

from speed.workloads import Data, fresh_processes

Curve = list[tuple[float, float]]  # Seconds, and a validation loss known by then.
_NAMES = (
    "learning_rate",
    "hidden_size",
    "backbone_depth",
    "dropout",
    "gradient_clip",
    "batch_size",
)


def race(settings: dict[str, Any], machine: dict[str, Any], seed: int) -> dict[str, Any]:
    """Each side's time to the best loss that both reach."""
    with fresh_processes() as pool:
        ours, *problem = pool.submit(_with_liquidjax, settings, seed).result()
    workers = 1 if machine["accelerator"] else machine["cores"]
    with tempfile.TemporaryDirectory() as folder, fresh_processes(workers) as pool:
        shared = (settings, *problem, machine["accelerator"], f"{folder}/journal")
        futures = [pool.submit(_with_optuna, *shared, seed * workers + i) for i in range(workers)]
        theirs = sorted(point for future in futures for point in future.result())

    curves = {"liquidjax": ours, "optuna": theirs}
    best = {name: min(loss for _, loss in curve) for name, curve in curves.items()}
    target = max(best.values())
    seconds = {
        name: next(t for t, loss in curve if loss <= target) for name, curve in curves.items()
    }
    return {"seed": seed, "target": target, "seconds": seconds, "best": best}


def _with_liquidjax(settings: dict[str, Any], seed: int) -> tuple[Curve, list[Data], dict, dict]:
    from liquidjax import market, search, swarm
    from liquidjax.forecast.dataset import Dataset
    from liquidjax.forecast.settings import Settings, as_space

    bars = market.simulate(settings["bars"], seed=seed).bars
    defaults = Settings.parse(None)
    (split,) = defaults.splits(bars).folds
    dataset = Dataset.build(bars, split.train, defaults)
    parts = dataset.training(split.train), dataset.validation(split.validation)
    space = as_space({name: defaults.space[name] for name in _NAMES})
    pso = search.PSO(space, defaults.search.particles, seed=seed, start=defaults.hyperparameters)

    began, trials, curve = time.perf_counter(), [], []
    while True:
        options = {"mode": "gated", "epochs": settings["epochs"], "prune_against": trials}
        latest = swarm.evaluate(pso.ask(), *parts, scale=False, **options)
        if (seconds := time.perf_counter() - began) > settings["seconds"] and curve:
            break
        pso.tell([trial.val_loss for trial in latest])
        trials += latest
        curve += [(seconds, trial.val_loss) for trial in latest if trial.val_loss is not None]

    def arrays(windows: swarm.Sequences) -> Data:
        rows = windows.arrays.starts[:, None] + windows.arrays.steps
        x, dt, _ = windows.arrays.steps_at(rows, np.ones(rows.shape, bool))
        return Data(x, windows.arrays.y[rows], dt, weight=windows.is_scored.astype(np.float32))

    first = {name: space[name].clip(defaults.hyperparameters[name]) for name in space}
    return curve, list(map(arrays, parts)), {name: vars(space[name]) for name in space}, first


def _with_optuna(
    settings: dict[str, Any],
    data: list[Data],
    space: dict,
    first: dict,
    accelerator: bool,
    journal: str,
    seed: int,
) -> Curve:
    import optuna

    from speed import with_torch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with_torch.prepare(*data, accelerator)
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(journal)),
        study_name="race",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=settings["epochs"] // 4 + 1),
        load_if_exists=True,
    )
    study.enqueue_trial(first, skip_if_exists=True)  # The particle that PSO starts from.
    began, curve = time.perf_counter(), []

    def suggest(trial: optuna.Trial, name: str, low: Any, high: Any, scale: str) -> float:
        if scale == "integer":
            return trial.suggest_int(name, low, high)
        return trial.suggest_float(name, low, high, log=scale == "log")

    def objective(trial: optuna.Trial) -> float:
        particle = {name: suggest(trial, name, **space[name]) for name in space}
        losses: list[float] = []
        for loss in with_torch.epochs(particle, settings["epochs"]):
            if (seconds := time.perf_counter() - began) > settings["seconds"] and curve:
                break
            curve.append((seconds, loss))
            losses.append(loss)
            trial.report(loss, len(losses))
            if trial.should_prune():
                raise optuna.TrialPruned
            if len(losses) - 1 - np.argmin(losses) >= 10:  # Our default patience.
                break
        return min(losses, default=np.inf)

    study.optimize(objective, timeout=settings["seconds"])
    return curve
