"""Lets validation say whether a universe's market-wide inputs are worth having."""

import math
from collections.abc import Mapping

import numpy as np

from liquidjax import swarm
from liquidjax.forecast.settings import as_space
from liquidjax.forecast.tuning.study import Study
from liquidjax.hyperparameters import Range, in_order
from liquidjax.market.universe import closing
from liquidjax.store.records import MarketWide

_SEEDS, _MOST_EPOCHS = 3, 5


def weigh(study: Study, ranges: Mapping[str, Range], memory_mb: float) -> MarketWide:
    """Trains a few networks from the middle of the space, with those inputs and without.

    Inputs that leak would win, so they are not tried.
    """
    if sign := closing.sign_of_unlike_closes(study.dataset.universe):
        return {"is_used": False, "val_loss_with": None, "val_loss_without": None, "leak": sign}
    settings = study.settings.with_epochs(min(_MOST_EPOCHS, study.settings.train.epochs))
    middle = in_order({name: range_.decode(0.5) for name, range_ in as_space(ranges).items()})
    particles = [settings.particle(middle, seed) for seed in range(_SEEDS)]

    def loss(own: Study) -> float | None:
        keywords = own.keywords | settings.keywords
        keywords["memory_mb"] = memory_mb
        trials = swarm.evaluate(particles, own.train, own.validation, **keywords)
        losses = [trial.val_loss for trial in trials if trial.val_loss is not None]
        return float(np.mean(losses)) if losses else None

    with_them, without = loss(study), loss(study.without_market_wide())
    is_used = (with_them or math.inf) < (without or math.inf)
    return {"is_used": is_used, "val_loss_with": with_them, "val_loss_without": without}
