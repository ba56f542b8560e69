"""A small whole search, to be repeated many times.

python experiments/studies/null_test.py --config configs/null_test.py
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = liquidjax.default_config()
    config.search.particles = 4
    config.search.generations = 3
    config.space.learning_rate = (2e-3, 2e-2)
    config.space.hidden_size = (17, 32)
    config.space.backbone_depth = (1, 1)
    config.train.epochs = 10
    return config
