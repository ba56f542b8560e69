"""PhysioNet 2012: who dies in hospital, from the events of a stay's first two days.

    python experiments/paper/physionet.py --data FOLDER

The folder has set-a-events.parquet (id, minute, variable, value) and set-a-outcomes.csv (id, died),
and the same for set B. Each model trains on four fifths of set A, and the rest makes every choice.
Set B scores it once.
"""

import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import trees
from absl import app, flags, logging
from ml_collections import config_flags
from sklearn.metrics import average_precision_score, roc_auc_score

from liquidjax import LiquidJaxError, swarm

_DEFAULT = Path(__file__).parents[2] / "configs/paper/physionet.py"
_CONFIG = config_flags.DEFINE_config_file("config", str(_DEFAULT))
_DATA = flags.DEFINE_string("data", None, "The folder of sets A and B.", required=True)

_COLUMNS = {"id": "id", "time": "minute", "channel": "variable", "value": "value"}
_NAMES = {
    "cfc": "CfC",
    "gru": "GRU",
    "lstm": "LSTM",
    "grud": "GRU-D",
    "ssm": "State-space cell",
    "trees": "LightGBM on summaries",
}
_PUBLISHED = 0.839


class Stays(NamedTuple):
    events: pd.DataFrame
    died: pd.Series

    def sequences(self) -> swarm.Sequences:
        return swarm.Sequences.from_table(self.events, **_COLUMNS, labels=self.died, step=60)


def read(folder: Path, name: str) -> Stays:
    try:
        events = pd.read_parquet(folder / f"set-{name}-events.parquet")
        died = pd.read_csv(folder / f"set-{name}-outcomes.csv", index_col="id")["died"]
    except (OSError, ValueError, KeyError) as error:
        raise LiquidJaxError(f"Cannot read set {name.upper()} in {folder}: {error}") from error
    return Stays(events, died)


def risks_by_cell(cell: str, a: Stays, b: Stays, seed: int, search: dict[str, int]) -> pd.Series:
    """Each stay's chance of death in set B, by the default search's model."""
    train, validation = a.sequences().split(0.2, seed=seed)
    space = swarm.default_space(train, cell=cell)
    result = swarm.tune(space, train, validation, metric="auroc", seed=seed, **search)
    test = b.sequences()
    return pd.Series(result.model.predict_proba(test)[:, 1], test.ids)


def risks_by_trees(a: Stays, b: Stays, seed: int) -> pd.Series:
    """The same by LightGBM, which trains and chooses on the same stays."""
    train, validation = a.sequences().split(0.2, seed=seed)
    known, test = (trees.summaries(stays.events, **_COLUMNS) for stays in (a, b))
    model = trees.fit(known, a.died, train.ids, validation.ids, seed)
    return pd.Series(model.predict(test.reindex(columns=known.columns)), test.index)


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    config = _CONFIG.value
    if not set(config.rows) <= set(_NAMES) or config.seeds < 2:
        raise app.UsageError(
            f"config needs two seeds or more, and rows among: {', '.join(_NAMES)}."
        )
    search = {name: value for name, value in config.search.items() if value is not None}
    search["progress"] = False
    a, b = (read(Path(_DATA.value), name) for name in "ab")

    def figures(row: str, seed: int) -> tuple[float, float, float]:
        start = time.perf_counter()
        is_trees = row == "trees"
        risks = risks_by_trees(a, b, seed) if is_trees else risks_by_cell(row, a, b, seed, search)
        seconds, died = time.perf_counter() - start, b.died[risks.index]
        return roc_auc_score(died, risks), average_precision_score(died, risks), seconds

    print("| Model | Test AUROC | Test AUPRC | Seconds a seed |\n|---|---|---|---|")
    for row in config.rows:
        *scores, seconds = np.transpose([figures(row, seed) for seed in range(config.seeds)])
        auroc, auprc = (f"{each.mean():.3f} ± {each.std(ddof=1):.3f}" for each in scores)
        print(f"| {_NAMES[row]} | {auroc} | {auprc} | {seconds.mean():.0f} |", flush=True)
    print(f"| The CfC paper's, on set A alone | {_PUBLISHED} | | |")


if __name__ == "__main__":
    try:
        app.run(main)
    except LiquidJaxError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
