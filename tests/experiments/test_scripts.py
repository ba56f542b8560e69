"""The two main scripts, run as a user would, and what every script may import."""

import ast
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COPYABLE = [
    path
    for folder in ("experiments", "configs")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if "benchmarks" not in path.parts[-3:]
]


def run(script, *arguments, status=0):
    command = [sys.executable, ROOT / "experiments" / script, *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert not re.search(r"^I\d{4} |Traceback", done.stderr, re.M)
    return done


@pytest.mark.parametrize("path", COPYABLE, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_script_imports_public_names_only(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(name.name.startswith("liquidjax.") for name in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("liquidjax"):
            public = getattr(importlib.import_module(node.module), "__all__", [])
            assert {name.name for name in node.names} <= set(public)


def test_no_folder_of_the_source_has_more_than_18_modules():
    folders = {path.parent for path in (ROOT / "liquidjax").rglob("*.py")}
    assert max(len(list(folder.glob("*.py"))) for folder in folders) <= 18


@pytest.mark.examples
def test_the_array_search_uses_the_time_gaps_and_resumes(tmp_path):
    arguments = ["--config", "configs/arrays.py", "--workdir", tmp_path]
    arguments += ["--config.search.particles=3", "--config.train.epochs=12"]
    run("tune_arrays.py", *arguments, "--config.search.generations=1")
    done = run("tune_arrays.py", *arguments, "--config.search.generations=2")
    assert done.stderr.count("Validation losses") == 1
    # Without the gaps, the last one alone leaves an error of var(exp(−dt / 2)) var(y), over 0.1.
    assert float(re.search(r"loss: ([\d.]+),", done.stdout)[1]) < 0.1


@pytest.mark.examples
def test_the_market_search_runs_on_real_bars(data, tmp_path):
    arguments = ["--config", "configs/quick.py", "--data", data / "dbn/spy.ohlcv-1h.dbn.zst"]
    done = run("tune.py", *arguments, "--config.search.generations=1", "--workdir", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["trials"] == 4
    assert summary["verdict"]["text"][:30] in done.stdout
    refused = run("tune.py", *arguments, "--workdir", tmp_path, "--config.seed=1", status=2)
    assert "seed was 0, not 1" in refused.stderr
