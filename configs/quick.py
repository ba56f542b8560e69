"""A first look at some bars.

    python experiments/tune.py --config configs/quick.py --data BARS

It tries 12 small networks.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = liquidjax.default_config()
    config.search.particles = 4
    config.search.generations = 3
    config.space.learning_rate = (1e-3, 1e-2)
    config.space.hidden_size = (17, 32)
    config.train.epochs = 10
    return config
