"""The GPU's benchmark takes all its figures, here at a tiny size. Nothing is asserted of time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.examples

SCRIPT = Path(__file__).parents[2] / "experiments/benchmarks/gpu_speed.py"


def benchmark(tmp_path, *flags):
    command = [sys.executable, SCRIPT, "--tiny", f"--json={tmp_path / 'out.json'}", *flags]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return printed, json.loads((tmp_path / "out.json").read_text())


def test_every_figure_is_taken(tmp_path):
    pytest.importorskip("ncps", reason="needs ncps")
    printed, figures = benchmark(tmp_path)
    machine, market, arrays, gpu, ours, theirs, full = figures.values()
    assert f"device {machine['device']}" in printed
    assert "times as fast as ncps" in printed
    assert "configs/full.py, shortened" in printed
    for search in (market, arrays, gpu, full):
        assert (search["training_programs"], search["too_large"]) == (1, 0)
    assert max(ours["val_loss"], theirs["val_loss"]) < 0.3  # The target's variance is 0.39.


def test_a_part_that_has_no_time_left_is_ended(tmp_path):
    printed, figures = benchmark(tmp_path, "--seconds=0.01")
    assert figures == {"machine": None}
    assert "not done in time" in printed
