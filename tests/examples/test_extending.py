"""Applies the diffs of docs/extending.md to a copy of the package, and checks what the page says.

The test runs this file as a script, in a process that imports the copy.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax import market, swarm
from liquidjax.errors import ConfigError

pytestmark = pytest.mark.examples

ROOT = Path(__file__).parents[2]


def apply(diff, folder):
    """A line `--- PATH` starts a file's changes, and a line `@@` parts one from the next."""
    for change in diff.split("--- ")[1:]:
        name, hunks = change.split("\n", 1)
        text = (folder / name).read_text("utf-8")
        for hunk in hunks.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
            assert text.count(old) == 1, f"{name} must have these lines once:\n{old}"
            text = text.replace(old, new)
        (folder / name).write_text(text, "utf-8")


def test_each_diff_does_what_the_page_says(tmp_path):
    shutil.copytree(ROOT / "liquidjax", tmp_path / "liquidjax")
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    for diff in re.findall(r"```diff\n(.*?)```", page, re.S):
        assert diff.startswith("--- ")
        apply(diff, tmp_path)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, __file__],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


def check_the_hyperparameter(data):
    def train(backend, *penalties):
        network = {"hidden_size": 8, "backbone_depth": 1, "learning_rate": 0.03, "batch_size": 16}
        particles = [network | {"l1_penalty": penalty} for penalty in penalties]
        return swarm.evaluate(particles, data, data, epochs=3, backend=backend)

    def size(trial):
        return sum(np.abs(leaf).sum() for leaf in jax.tree.leaves(trial.params))

    plain, penalized = train("auto", 0.0, 1.0)
    assert size(penalized) < 0.7 * size(plain)
    assert penalized.val_losses == train("jax", 1.0)[0].val_losses
    assert plain.val_losses == train("native", 0.0)[0].val_losses
    with pytest.raises(ConfigError, match="kernel does not implement l1_penalty"):
        train("native", 1.0)
    config = {"train.l1_penalty": 1.0, "swarm.backend": "native"}
    with pytest.raises(ConfigError, match="kernel does not implement l1_penalty"):
        liquidjax.tune(market.simulate(4000).bars, config, "refused", progress=False)


def check_the_metric(data, x, labels):
    [trial] = swarm.evaluate([{"hidden_size": 8}], data, data, epochs=1, metric="balanced_accuracy")
    is_right = trial.predict(x)[:, -1].argmax(axis=1) == labels
    expected = np.mean([is_right[labels == k].mean() for k in (0, 1)])
    assert trial.val_metric == pytest.approx(expected)
    assert expected != pytest.approx(is_right.mean())


def check_the_cell_and_the_rule():
    bars, limit = market.simulate(4000).bars, 0.3
    config = {"model.cell": "mgu", "backtest.max_position": limit, "train.epochs": 2}
    config |= {"hyperparameters.hidden_size": 8, "hyperparameters.signal_low_bps": 0.0}
    run = liquidjax.train(bars, config, "run", progress=False)
    assert "Traded with backtest.max_position=0.3." in " ".join(str(run).split())
    assert run.holdout.position.abs().max() == limit

    forecaster = liquidjax.load(run)
    stream, last = forecaster.stream(bars[:-5]), bars[-5:]
    columns = last.time, last.open, last.high, last.low, last.close, last.volume
    streamed = np.array([stream.update(*bar) for bar in zip(*columns, strict=True)])
    predicted = forecaster.predict(bars)[["forecast", "position"]].tail(5)
    np.testing.assert_allclose(streamed, predicted, atol=1e-3)
    assert np.abs(streamed[:, 1]).max() == limit


def check_the_column_name():
    prices = dict.fromkeys(("open", "high", "low", "close"), (5.0, 5.1, 5.2))
    table = pd.DataFrame({"time": pd.date_range("2024-01-02", periods=3), **prices})
    table.assign(Stueck=[7, 8, 9]).to_csv("bars.csv", index=False)
    assert market.read_bars("bars.csv").volume.tolist() == [7, 8, 9]


if __name__ == "__main__":
    assert Path(liquidjax.__file__).is_relative_to(Path.cwd())
    x = np.random.default_rng(0).normal(size=(96, 4, 2))
    labels = (x[:, -1, 0] > 0.7).astype(int)
    data = swarm.Sequences.classes(x, labels)
    check_the_hyperparameter(data)
    check_the_metric(data, x, labels)
    check_the_cell_and_the_rule()
    check_the_column_name()
