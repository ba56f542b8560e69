"""What `tune` and `train` monitor as they go, and the curves that they leave for TensorBoard."""

import shutil
from collections.abc import Callable, Sequence

from liquidjax.errors import warn
from liquidjax.forecast.settings import Settings
from liquidjax.hosts import Hosts
from liquidjax.optim.monitoring import tensorboard
from liquidjax.optim.monitoring.monitor import METRICS
from liquidjax.store.atomic import creating
from liquidjax.store.records import Json, TrialRecord
from liquidjax.store.runs import RunFolder
from liquidjax.swarm import MonitorOptions


def check(command: str, settings: Settings) -> None:
    """Says what cannot be monitored, before any training."""
    if settings.monitor.tensorboard:
        tensorboard.writer_class()
    if settings.train.sensitivity and command != "train":
        warn("train.sensitivity is for `train`. After a search, use `liquidjax sensitivity RUN`.")


def options(
    command: str, settings: Settings, folder: RunFolder, hosts: Hosts, write: Callable[[str], None]
) -> MonitorOptions:
    """A search watches what the flags need; one model, everything, step by step."""
    if command != "train":
        return MonitorOptions(monitor=settings.monitor_of(MonitorOptions().monitor.metrics))
    writes_steps = settings.monitor.tensorboard and hosts.index == 0
    return MonitorOptions(
        monitor=settings.monitor_of(METRICS),
        log_frequency=settings.monitor.log_frequency or None,
        write=write,
        tensorboard=folder.tensorboard / "steps" if writes_steps else None,
        sensitivity_every=settings.sensitivity.every if settings.train.sensitivity else None,
        sensitivity_of=settings.sensitivity.dimensions,
        sensitivity_options={
            name: getattr(settings.sensitivity, name) for name in ("warm_up", "window", "change")
        },
    )


def discard_step_curves(folder: RunFolder) -> None:
    """Those of an attempt that was interrupted."""
    shutil.rmtree(folder.tensorboard / "steps", ignore_errors=True)


def write_epoch_curves(folder: RunFolder, trials: Sequence[TrialRecord]) -> None:
    """A folder for each trial that has none yet."""
    for trial in trials:
        curves = {
            f"{name}/fold-{number}" if trial["folds"] else name: curve
            for number, fold in enumerate(trial["folds"] or [trial], 1)
            for name, curve in fold["curves"].items()
        }
        if not (path := folder.tensorboard / f"trial-{trial['trial']}").exists():
            with creating(path) as fresh:
                tensorboard.write_curves(fresh, curves)


def warn_if_untracked(settings: Settings, summary: Json) -> None:
    tracking = summary["best"]["sensitivity"]
    if not settings.train.sensitivity or (tracking and tracking["dimensions"]):
        return
    why = (
        "training was too short. Lower sensitivity.every or sensitivity.warm_up, and train"
        if tracking
        else "this run trained without it, or its optimizer has none of those dimensions. Train"
    )
    warn(f"No sensitivity was measured: {why} again in another folder.")
