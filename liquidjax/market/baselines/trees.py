"""Gradient-boosted trees, the baseline that a network has most trouble beating."""

from collections.abc import Callable

import numpy as np

from liquidjax.market.baselines.linear import Features
from liquidjax.market.returns import Series

_MOST_TREES, _PATIENCE = 1000, 20
_ROWS_FOR_THREADS = 1_000_000  # On fewer, threads spend their time waiting for each other.


def why_unavailable() -> str | None:
    try:
        import lightgbm  # noqa: F401
    except ImportError:
        return 'LightGBM is not installed. Add it with pip install "lightgbm>=4", the extra `trees`'
    except OSError:
        return "LightGBM cannot load OpenMP. Install libomp (macOS) or libgomp1 (Debian, Ubuntu)"
    return None


def fit(
    train: tuple[Features, Series], validation: tuple[Features, Series], seed: int
) -> Callable[[Features], Series]:
    """LightGBM at fixed settings. Validation chooses only the number of trees."""
    import lightgbm

    rows = len(train[1])
    threads = 1 if rows < _ROWS_FOR_THREADS else 0  # Zero means all.
    settings = {
        "objective": "l2",
        "learning_rate": 0.05,
        "num_leaves": 15,
        "min_data_in_leaf": min(200, max(5, rows // 50)),
        "feature_fraction": 0.6,
        "max_bin": 63,
        "early_stopping_round": _PATIENCE,
        "seed": seed % 2**31,
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": threads,
        "verbosity": -1,
    }
    data = lightgbm.Dataset(*train, params=settings)
    booster = lightgbm.train(settings, data, _MOST_TREES, [data.create_valid(*validation)])
    return lambda x: np.asarray(booster.predict(x, num_threads=threads))
