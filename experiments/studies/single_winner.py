"""A search that trains every trial in full, with little regularisation, and keeps only the best.

It is where search_quality.py starts from.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = liquidjax.default_config()
    config.search.method = "pso"
    config.search.halving = False
    config.search.ensemble = 1
    config.train.weight_decay = 1e-4
    config.space.learning_rate = (3e-4, 1e-2)
    config.space.hidden_size = (16, 64)
    config.model.activation = "lecun_tanh"
    config.train.epochs = 20
    config.train.schedule = "constant"
    config.target.clip = 0.0
    return config
