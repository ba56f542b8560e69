"""A search that trains every trial in full, with little regularisation, and keeps only the best.

    liquidjax tune --config configs/single_winner.py --data BARS

It is slower than the default search and forecasts worse; docs/measurements.md compares them.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = liquidjax.default_config()
    config.search.halving = False
    config.search.own_seeds = False
    config.search.ensemble = 1
    config.search.drop_trailing = False
    config.search.tune_decay = False
    config.space.learning_rate = (3e-4, 1e-2)
    config.space.hidden_size = (16, 64)
    config.model.activation = "lecun_tanh"
    config.train.epochs = 20
    config.train.schedule = "constant"
    config.target.clip = 0.0
    return config
