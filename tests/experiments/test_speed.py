"""The speed benchmark's contenders do the same work. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples


def test_every_contender_learns_the_task_about_equally(tmp_path):
    pytest.importorskip("ncps", reason="needs ncps")
    settings = {"workloads": ("compact",), "lengths": (1,), "particles": 2, "repeats": 1}
    flags = [f"--config.{key}={value}" for key, value in (settings | {"race.seeds": 0}).items()]
    script = Path(__file__).parents[2] / "experiments/swarm_speed.py"
    subprocess.run([sys.executable, script, *flags, f"--json={tmp_path / 'out.json'}"], check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["workloads"]
    assert [row["contender"] for row in rows] == ["ncps", "grouped", "single", "plain"]
    assert all(row["val_loss"] < 0.04 for row in rows)  # The target's variance is 0.39.
