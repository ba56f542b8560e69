"""What the keys and figures of earlier releases mean today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import liquidjax
from liquidjax.config import flatten
from liquidjax.store import upgrade
from liquidjax.store.runs import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_config_that_lacks_a_key_keeps_its_meaning():
    values = flatten(RunFolder(FIXTURES / "format-1/run").require_manifest()["config"])
    meant = {"search.ensemble": 1, "search.halving": False, "model.activation": "lecun_tanh"}
    meant |= {"train.schedule": "constant", "train.weight_decay": 1e-4, "target.clip": 0}
    assert {key: values[key] for key in meant} == meant


@pytest.mark.parametrize(
    ("search", "ensemble", "weight_decay"),
    [
        ({}, None, None),
        ({"ensemble": 3}, 3, None),
        ({"drop_trailing": False, "tune_decay": False, "own_seeds": False}, 8, 1e-4),
    ],
)
def test_the_keys_that_are_gone_become_todays(search, ensemble, weight_decay):
    stored = json.loads((FIXTURES / "40c9f3c/run/config.json").read_text())
    stored["config"]["search"] |= search
    values = flatten(upgrade.manifest(stored)["config"])
    assert (values["search.ensemble"], values["train.weight_decay"]) == (ensemble, weight_decay)


def test_only_log_profits_are_remarked_on_and_converted(run, tmp_path):
    old, new = liquidjax.Run(FIXTURES / "40c9f3c/run"), liquidjax.Run(run)
    assert ("log returns" in str(old), "log returns" in str(new)) == (True, False)
    doubled = pd.DataFrame(1e4 * np.log(2), [0], ["forecast", "pnl_bps", "ridge_pnl_bps"])
    np.testing.assert_allclose(upgrade.profits(doubled, old.summary), [[6931.4718, 1e4, 1e4]])
    assert upgrade.profits(doubled, new.summary).equals(doubled)

    folder = shutil.copytree(old.path, tmp_path / "run")
    summary = json.loads((folder / "summary.json").read_text())
    summary["verdict"]["edge"] = True
    summary["holdout"].pop("alpha_t", None)
    (folder / "summary.json").write_text(json.dumps(summary))
    assert "not tested against holding" in str(liquidjax.Run(folder))
    assert not liquidjax.Run(folder).summary["warnings"], "A walk would pass them on as its own."
