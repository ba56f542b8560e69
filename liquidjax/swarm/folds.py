"""Folds: one particle trained several times, each on its own part of the shared windows."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from liquidjax.optim.monitoring.flags import FLAGS
from liquidjax.swarm.sequences import Sequences, scored_steps
from liquidjax.swarm.training import loop
from liquidjax.swarm.trial import Trial

_WORST_FIRST = ("too_large", "diverged", "pruned", "ok")


class Fold(NamedTuple):
    """Which of the training windows, and which of the validation windows, a fold takes."""

    train: range
    validation: range


def portions(folds: Sequence[Fold]) -> list[loop.Portion | None]:
    """The folds as the loop takes them, all of one shape. A lone fold has all the data."""
    if len(folds) < 2:
        return [None]
    most = max(len(fold.validation) for fold in folds)

    def portion(number: int, fold: Fold) -> loop.Portion:
        held_out = np.full(most, -1, np.int32)
        held_out[: len(fold.validation)] = fold.validation
        return loop.Portion._make(
            [*np.array([number, fold.train.start, len(fold.train)], np.int32), held_out]
        )

    return [portion(number, fold) for number, fold in enumerate(folds)]


def pool(trials: Sequence[Trial], folds: Sequence[Fold], validation: Sequences) -> Trial:
    """One trial from a particle's folds: their joint loss, and the last one's weights."""
    whole = dataclasses.replace(
        trials[-1],
        status=min((trial.status for trial in trials), key=_WORST_FIRST.index),
        seconds=sum(trial.seconds for trial in trials),
        health=[name for name in FLAGS if any(name in trial.health for trial in trials)],
        folds=tuple(trials),
    )
    losses = [trial.val_loss for trial in trials if trial.val_loss is not None]
    if len(losses) < len(trials):
        lacking = ("val_loss", "train_loss", "best_epoch", "params", "outputs")
        return dataclasses.replace(whole, **dict.fromkeys(lacking))  # type: ignore[arg-type]
    targets = [scored_steps(validation)[fold.validation].sum() for fold in folds]
    outputs = [
        trial.outputs[: len(fold.validation)]
        for trial, fold in zip(trials, folds, strict=True)
        if trial.outputs is not None
    ]
    return dataclasses.replace(
        whole,
        val_loss=float(np.average(losses, weights=targets)),
        outputs=np.concatenate(outputs) if outputs else None,
    )
