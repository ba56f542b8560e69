"""LightGBM on each channel's summaries: the baseline to beat on a table of events."""

import lightgbm
import pandas as pd

SUMMARIES = ["mean", "std", "min", "max", "first", "last", "count"]
_LEAVES = 4, 8, 16
_MOST_TREES = 3000
_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.03,
    "extra_trees": True,  # Random thresholds did better in cross-validation within set A.
    "feature_fraction": 0.2,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 10.0,
    "max_bin": 63,
    "early_stopping_round": 100,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}


def summaries(events: pd.DataFrame, id: str, time: str, channel: str, value: str) -> pd.DataFrame:
    """A row for each id, and a column for each summary of each channel."""
    readings = events.sort_values(time, kind="stable").groupby([id, channel], observed=True)[value]
    table = readings.agg(SUMMARIES).unstack(channel)
    table["count"] = table["count"].fillna(0)
    table.columns = [f"{name}_{summary}" for summary, name in table.columns]
    return table


def fit(
    table: pd.DataFrame, labels: pd.Series, train: pd.Index, validation: pd.Index, seed: int
) -> lightgbm.Booster:
    """Trees for the ids `train`. The loss on the ids `validation` chooses their size and number."""

    def grown(leaves: int) -> lightgbm.Booster:
        settings = _SETTINGS | {"num_leaves": leaves, "seed": seed}
        data = lightgbm.Dataset(table.loc[train], labels.loc[train], params=settings)
        held_out = data.create_valid(table.loc[validation], labels.loc[validation])
        return lightgbm.train(settings, data, _MOST_TREES, [held_out])

    return min(map(grown, _LEAVES), key=lambda own: own.best_score["valid_0"]["binary_logloss"])
