"""The notebook's first cell, where liquidjax is not installed yet."""

import importlib.machinery
import importlib.util
import json
import subprocess
import tempfile
from pathlib import Path

import jax

NOTEBOOK = Path(__file__).parents[2] / "experiments/liquidjax.ipynb"


def test_a_clone_beside_it_is_installed_and_jax_is_kept(tmp_path, monkeypatch):
    (tmp_path / "liquidjax/liquidjax/cfc").mkdir(parents=True)
    commands, find_spec = [], importlib.util.find_spec

    def find(name):
        if name == "liquidjax":  # As in Colab, where the working folder is on the path.
            return importlib.machinery.PathFinder.find_spec(name, [str(tmp_path)])
        return find_spec(name)

    def run(command, **_):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(importlib.util, "find_spec", find)
    monkeypatch.setattr(subprocess, "run", run)
    exec("".join(json.loads(NOTEBOOK.read_text("utf-8"))["cells"][1]["source"]), {})
    assert len(commands) == 1
    assert {"./liquidjax", f"jax=={jax.__version__}"} <= set(commands[0])
