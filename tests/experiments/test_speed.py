"""The speed benchmark's contenders do the same work. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples


def benchmark(tmp_path, settings):
    pytest.importorskip("ncps", reason="needs ncps")
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    script = Path(__file__).parents[2] / "experiments/benchmarks/swarm_speed.py"
    subprocess.run([sys.executable, script, *flags, f"--json={tmp_path / 'out.json'}"], check=True)
    return json.loads((tmp_path / "out.json").read_text())


def test_every_contender_learns_the_task_about_equally(tmp_path):
    settings = {"workloads": ("compact",), "lengths": (1,), "particles": 2, "repeats": 1}
    rows = benchmark(tmp_path, settings | {"race.seeds": 0})["workloads"]
    contenders = ["ncps", "native", "cached", "grouped", "single", "plain"]
    assert [row["contender"] for row in rows] == contenders
    assert all(row["val_loss"] < 0.04 for row in rows)  # The target's variance is 0.39.


def test_the_other_cells_learn_as_pytorchs_do(tmp_path):
    settings = {"workloads": ("ltc", "gru"), "contenders": ("ncps", "grouped"), "lengths": (1,)}
    rows = benchmark(tmp_path, settings | {"particles": 2, "repeats": 1, "race.seeds": 0})
    ncps, ltc, torch, gru = (row["val_loss"] for row in rows["workloads"])
    assert ltc == pytest.approx(ncps, rel=0.3)  # In so few steps, neither learns much.
    assert max(gru, torch) < 0.04


def test_both_searches_race_on_one_problem(tmp_path):
    pytest.importorskip("optuna", reason="needs Optuna")
    race = {"race.seeds": 1, "race.seconds": 0.1, "race.epochs": 1, "race.bars": 2000}
    (search,) = benchmark(tmp_path, {"workloads": (), **race})["searches"]
    ours, theirs = search["best"].values()
    assert ours == pytest.approx(theirs, rel=0.3)
    assert search["target"] == max(ours, theirs)
