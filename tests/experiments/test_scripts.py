"""The two main scripts, run as a user would, and what every script may import."""

import ast
import importlib
import json
import os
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
    # Left to choose, JAX logs each backend that it cannot start.
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=environment)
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


@pytest.mark.parametrize(
    ("script", "argument", "cause"),
    [
        ("tune.py", "--config.search.particle=3", 'Did you mean "particles"'),
        ("tune.py", "--config.serch.particles=3", "Unknown config key 'serch'"),
        ("tune.py", "--config=absent.py", "Cannot open the config file.*absent.py"),
        ("tune_arrays.py", "--config=absent.py", "Cannot open the config file.*absent.py"),
        ("tune_arrays.py", "--config.train.epoch=3", 'Did you mean "epochs"'),
    ],
)
def test_a_slip_in_the_config_ends_in_one_line(script, argument, cause):
    (line,) = run(script, argument, status=2).stderr.splitlines()
    assert re.search(cause, line)


def test_the_null_test_takes_a_whole_config():
    done = run("studies/null_test.py", "--config=configs/quick.py", "--nulls=0", "--planted=0")
    assert "all nulls" in done.stdout


def test_a_config_of_bars_is_refused_for_arrays():
    assert "has no load" in run("tune_arrays.py", "--config=configs/quick.py", status=1).stderr


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        ("KeyboardInterrupt", 130, "Interrupted"),
        ("MemoryError", 2, "Out of memory"),
        ("KeyError('a bug')", 1, "Traceback"),
    ],
)
def test_a_script_ends_as_the_command_does_and_keeps_its_own_log(error, status, said):
    script = f"""
from absl import app, logging
from liquidjax import cli
def main(_):
    logging.info("Its own line.")
    raise {error}
with cli.as_script():
    app.run(main)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == status
    assert said in done.stderr
    assert "Its own line." in done.stderr
    assert ("Traceback" in done.stderr) == (status == 1)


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


@pytest.mark.examples
def test_the_study_of_updates_walks_each_from_one_search(tmp_path):
    arguments = ["--config=configs/quick.py", "--config.search.generations=1", "--every=2w"]
    arguments += ["--config.search.ensemble=1", "--method=none", "--method=adapt"]
    done = run("studies/walk_forward.py", *arguments, "--workdir", tmp_path)
    assert done.stderr.count("/periods/0000/run on") == 1
    left, adapted = re.search(r"R² from 2020-03-09\S* +(\S+) +(\S+)", done.stdout).groups()
    assert float(left) < 0 < float(adapted)
