"""Five ways to keep a model current, each scored on the period after the one that it learnt from.

    python experiments/benchmarks/walk_forward_adaptation.py --data spy.ohlcv-1h.dbn.zst

With the 40,832 hourly SPY bars it takes about three minutes on two cores.
docs/adapters.md has results.
"""

from ml_collections import ConfigDict

import liquidjax


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.liquidjax = liquidjax.default_config()  # For the search and for the adapters.
    config.updates = 4
    config.period_bars = 4000
    config.retrain_bars = 20_000  # The latest bars, on which the winner is trained afresh.
    config.fine_tune_rates = (1e-3, 3e-3, 1e-2)
    # The signal reverses after the bars that the search is given.
    config.simulated = {"search_bars": 40_000, "strength": 0.1, "seed": 0}
    return config.lock()
