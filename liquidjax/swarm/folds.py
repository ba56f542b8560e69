"""Folds: the sequences that each takes, and the one trial that their results make."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from liquidjax.errors import ConfigError, DataError, check_number
from liquidjax.optim.monitoring.flags import FLAGS
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.training.loop import Portion
from liquidjax.swarm.trial import Trial

_WORST_FIRST = ("too_large", "diverged", "pruned", "ok")


class Fold(NamedTuple):
    """The sequences that one fold takes, by their places.

    Attributes:
        train: Among the training sequences. Past the last, it goes on from the first.
        validation: Among the validation sequences.
    """

    train: range
    validation: range


def cross_validation(data: Sequences, count: int, seed: int) -> tuple[Sequences, list[Fold]]:
    """`data`, in an order in which each fold's validation sequences are neighbours, and the folds.

    Separate sequences are shuffled, and dealt out by class. Windows of one series keep their order,
    and a fold does not train on those that overlap its validation windows.
    """
    check_number("folds", count, whole=True, at_least=2)
    total, starts = len(data), np.asarray(data.arrays.starts)
    parts = np.array_split(np.arange(total), count)
    if not data.is_one_series:
        order = data.shuffled_by_class(seed)
        data = (
            data[np.concatenate([order[k::count] for k in range(count)])]
            if total >= count
            else data
        )

    def fold(own: np.ndarray) -> Fold:
        first, stop = int(own[0]), int(own[-1]) + 1
        if data.is_one_series:
            first = int(starts.searchsorted(starts[first] - data.length, "right"))
            stop = int(starts.searchsorted(starts[stop - 1] + data.length))
        return Fold(range(stop, total + first), range(own[0], own[-1] + 1))

    folds = list(map(fold, parts)) if total >= count else []
    if not folds or not all(fold.train for fold in folds):
        raise DataError(f"{data} are too few for {count} folds.")
    return data, folds


def check(folds: Sequence[Fold], train: Sequences, validation: Sequences | None) -> None:
    """Refuses folds that do not fit. Without `validation`, both of a fold's parts are `train`'s."""
    is_one_set, validation = validation is None, validation or train
    if not folds:
        raise ConfigError("folds is empty. Give a number of folds, or a swarm.Fold for each.")
    for fold in folds:
        is_ranges = isinstance(fold, Fold) and all(
            isinstance(part, range) and part and part.step == 1 and part.start >= 0 for part in fold
        )
        if not is_ranges or len(fold.train) > len(train) or fold.validation.stop > len(validation):
            raise ConfigError(
                f"A fold is a swarm.Fold of two ranges, within the {len(train)} training and the"
                f" {len(validation)} validation sequences; got {fold!r}."
            )
        if is_one_set and any(place % len(train) in fold.validation for place in fold.train):
            raise ConfigError(
                f"{fold!r} would train on its own validation sequences, of the {len(train)}."
                " Give it two ranges that do not overlap."
            )


def portions(folds: Sequence[Fold]) -> list[Portion]:
    """The folds as the loop takes them, all of one shape."""
    most = max(len(fold.validation) for fold in folds)

    def portion(number: int, fold: Fold) -> Portion:
        held_out = np.full(most, -1, np.int32)
        held_out[: len(fold.validation)] = fold.validation
        counts = np.array([number, fold.train.start, len(fold.train)], np.int32)
        return Portion._make([*counts, held_out])

    return [portion(number, fold) for number, fold in enumerate(folds)]


def pool(
    trials: Sequence[Trial], weights: Sequence[Float[np.ndarray, " targets"]], is_loss: bool
) -> Trial:
    """One trial from a particle's folds: their figures' means, and the last model.

    A loss counts by the `weights` of each fold's targets, and any other metric by their number.
    """
    whole = dataclasses.replace(
        trials[-1],
        status=min((trial.status for trial in trials), key=_WORST_FIRST.index),
        seconds=sum(trial.seconds for trial in trials),
        health=[name for name in FLAGS if any(name in trial.health for trial in trials)],
        folds=tuple(trials),
    )
    if any(trial.val_loss is None for trial in trials):
        lacking = ("val_loss", "val_metric", "train_loss", "best_epoch", "model", "outputs")
        return dataclasses.replace(whole, **dict.fromkeys(lacking))  # type: ignore[arg-type]

    def mean(name: str, is_weighted: bool) -> float:
        shares = [np.sum(own if is_weighted else own > 0) for own in weights]
        return float(np.average([getattr(trial, name) for trial in trials], weights=shares))

    outputs = [trial.outputs for trial in trials if trial.outputs is not None]
    return dataclasses.replace(
        whole,
        val_loss=mean("val_loss", is_weighted=True),
        val_metric=mean("val_metric", is_loss) if whole.metric else None,
        outputs=np.concatenate(outputs) if outputs else None,
    )
