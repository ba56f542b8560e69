"""From a user's sequences to a swarm's: cut into folds, and matched to one encoding."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from liquidjax.errors import ConfigError, DataError
from liquidjax.swarm import folds as folding
from liquidjax.swarm.data.encoding import Encoding
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.data.timing import Timing
from liquidjax.swarm.folds import Fold
from liquidjax.swarm.model import Model


class Prepared(NamedTuple):
    """A swarm's data, with the `times` that it sets as defaults of hyperparameters."""

    train: Sequences
    validation: Sequences | None
    folds: Sequence[Fold]
    encoding: Encoding
    times: dict[str, float]


def prepare(
    train: Sequences,
    validation: Sequences | None,
    folds: int | Sequence[Fold] | None,
    seed: int,
    scale: bool,
    earlier: Model | None,
) -> Prepared:
    """The encoding is that of an `earlier` model, if one is trained further or adapted."""
    if scale not in (True, False):
        raise ConfigError(f"scale must be True or False; got {scale!r}.")
    train, validation, folds = _with_folds(train, validation, folds, seed)
    encoding, times = (earlier.encoding, {}) if earlier else _fitted(_learnt(train, folds), scale)
    is_one_set, train = validation is train, (earlier or encoding).matched(train)
    if validation is not None:
        validation = train if is_one_set else encoding.matched(validation)
        if (validation.input_size, validation.output_size) != (train.input_size, train.output_size):
            raise DataError(f"Training and validation data differ: {train} against {validation}.")
    return Prepared(train, validation, folds, encoding, times)


def _fitted(train: Sequences, scale: bool) -> tuple[Encoding, dict[str, float]]:
    if train.loss == "cross_entropy" and train.output_size == 1:
        raise DataError("The training labels are all of one class, so there is nothing to tell.")
    times = Timing.of(train.arrays).defaults(train.arrays) if scale else {}
    return Encoding.fit(train, scale), times


def _learnt(train: Sequences, folds: Sequence[Fold]) -> Sequences:
    """The sequences that any fold trains on."""
    is_learnt = np.full(len(train), not folds)
    for fold in folds:
        is_learnt[np.asarray(fold.train) % len(train)] = True
    return train if is_learnt.all() else train[is_learnt]


def _with_folds(
    train: Sequences, validation: Sequences | None, folds: int | Sequence[Fold] | None, seed: int
) -> tuple[Sequences, Sequences | None, Sequence[Fold]]:
    if not (isinstance(train, Sequences) and isinstance(validation, Sequences | None)):
        raise DataError("train and validation must each be a swarm.Sequences(x, y).")
    if folds is None:
        return train, validation, ()
    if isinstance(folds, list | tuple):
        folding.check(folds, train, validation)
        return train, validation or train, folds
    if validation is not None:
        raise ConfigError(f"folds={folds!r} takes its validation from train. Give None for it.")
    train, cut = folding.cross_validation(train, cast(int, folds), seed)
    return train, train, cut
