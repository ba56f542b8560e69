"""The full ranges, as one vmapped batch. It is meant for a large GPU.

    liquidjax tune --config configs/full.py --data BARS

Device memory narrows the width: to 256 under 8,000 MB, 512 under 16,000 and 1024 under 40,000.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = liquidjax.default_config()
    config.search.particles = 32
    config.search.generations = 10
    config.space.learning_rate = (1e-5, 1e-2)
    config.space.hidden_size = (32, 2048)
    config.space.backbone_depth = (1, 6)
    config.space.batch_size = (8, 512)
    config.train.epochs = 50
    config.swarm.layout = "single"
    return config
