"""After a search with folds, trains its best networks on all the data."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from liquidjax.networks import Network
from liquidjax.swarm.data.sequences import Sequences
from liquidjax.swarm.evaluation import set_up
from liquidjax.swarm.trial import Trial


def on_everything(
    trials: Sequence[Trial], train: Sequences, settings: Mapping[str, Any]
) -> list[Network]:
    """Nothing is left to validate on, so each stops at the mean of its folds' best epochs."""
    unranked = {**settings, "folds": None, "metric": None, "maximize": None}
    parser, swarm, budget = set_up(train, None, unranked)
    networks = []
    for trial in trials:
        epochs = round(np.mean([fold.best_epoch or 1 for fold in trial.folds or [trial]]))
        particle = parser.particle(trial.hyperparameters)
        [again] = swarm.evaluate(
            [particle], dataclasses.replace(budget, stop_after=epochs)
        ).values()
        [network], [first] = again.require_model().networks, trial.require_model().networks
        networks.append(dataclasses.replace(network, trial=first.trial))
    return networks
