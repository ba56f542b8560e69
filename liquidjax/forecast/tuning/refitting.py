"""Retrains a run's model on all the bars, to deploy it."""

import dataclasses
import os

from liquidjax import swarm
from liquidjax.errors import DivergenceError, RunError
from liquidjax.forecast.dataset import Dataset
from liquidjax.forecast.forecasting import history
from liquidjax.forecast.forecasting.forecaster import Forecaster, load_model
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning import manifest
from liquidjax.market import Bars, Universe
from liquidjax.market.features import WARM_UP
from liquidjax.market.splits import fewest_training_rows
from liquidjax.report.progress import Display
from liquidjax.store import models
from liquidjax.store.runs import RunFolder


def refit(
    run: str | os.PathLike, bars: Bars | Universe, out: str | os.PathLike, *, progress: bool = True
) -> Forecaster:
    """Trains each of a run's networks afresh on every bar, up to its best epoch.

    No bar is kept back, so the result has no verdict. It keeps the run's thresholds.

    Args:
        run: A finished run's folder, which is left as it is.
        bars: All the bars to train on. A universe may have other members than the run had.
        out: A new folder for the model.
        progress: Whether to show progress on standard error.

    Returns:
        The new model.

    Examples:
        >>> bars = market.simulate(8000).bars
        >>> forecaster = liquidjax.refit("runs/example", bars, "models/example")
    """
    settings = Settings.of_run(RunFolder(run).require_manifest())
    model, folder = load_model(run), RunFolder(out)
    model = dataclasses.replace(model, skips_absences=True)  # It learns anew.
    horizon, length = model.horizon, model.sequence_length
    bars = history.checked(model, bars, fewest=WARM_UP + fewest_training_rows(length) + horizon)

    def check_is_free() -> None:
        stored = folder.read_manifest()  # An unfinished refit's folder holds nothing to lose.
        if stored and (stored["command"] != "refit" or models.exists(folder.model)):
            raise RunError(f"{folder.path} already holds a run. Choose another folder with --out.")

    check_is_free()
    span = slice(WARM_UP, len(bars.time) - horizon)
    dataset = Dataset.build(bars, span, settings, model.inputs.market_wide)
    dataset.inputs.warn_of_gaps(dataset.panel(span))
    windows = dataset.training(span)
    with folder.locked(), Display(len(model.networks), visible=progress, unit="network") as display:
        check_is_free()
        folder.write_manifest(manifest.identity("refit", bars, settings))
        epochs = ", ".join(str(network.epochs) for network in model.networks)
        display.say(f"Refitting on {bars}. Each network's epochs: {epochs}.")
        refitted = dataclasses.replace(
            model,
            networks=tuple(_retrain(n, windows, settings, display) for n in model.networks),
            inputs=dataset.inputs,
            scaling=dataset.scaling,
            target=dataset.target,
            instruments=len(bars),
            symbol=bars.symbol,
            cut_off=bars.time[-1],
            last_seen=max(bars.time[-1], model.last_seen),
        )
        refitted = refitted.calibrated(dataset.panel(span))
        models.write(folder.model, refitted.stored())
    return Forecaster(refitted)


def _retrain(
    network: swarm.Network, windows: swarm.Sequences, settings: Settings, display: Display
) -> swarm.Network:
    """Under the schedule that it first had, but only up to its best epoch."""
    particle = settings.particle(network.hyperparameters, network.trial or 0)
    keywords = settings.keywords
    keywords.update(epochs=network.epochs, patience=network.epochs, seed=0)
    [trial] = swarm.evaluate(
        [particle], windows, None, observe=lambda p: display.update(*p), **keywords
    )
    if trial.status == "too_large":
        raise RunError("The model does not fit in this machine's memory with these bars.")
    if trial.params is None or trial.best_epoch != network.epochs:
        raise DivergenceError("The refit diverged on these bars. Tune on them instead.")
    display.finish_step()
    return dataclasses.replace(network, params=trial.params, encoding=trial.encoding)
