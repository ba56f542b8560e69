import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from liquidjax import config
from liquidjax.cli.overrides import stated_config

RELEASES = Path(__file__).parent / "fixtures/interfaces"


def test_a_stored_run_that_lacks_a_key_keeps_its_old_meaning():
    released = json.loads((RELEASES / "05fc6d6.json").read_text())["config"]
    meant = json.loads(json.dumps(config.flatten_stored({})))
    assert {key: meant[key] for key in released} == released

    assert config.flatten({})["search.ensemble"] == 8
    assert config.flatten_stored({"search": {"particles": 2}})["search.ensemble"] == 1
    assert config.flatten_stored({"search": {"ensemble": 3}})["search.ensemble"] == 3


def test_the_single_winner_config_has_every_earlier_default():
    source = Path(__file__).parents[1] / "configs/single_winner.py"
    values = config.flatten(runpy.run_path(str(source))["get_config"]())
    earlier = config.flatten_stored({})
    assert {key for key in values if values[key] != earlier[key]} == {"swarm.backend"}


def test_a_stored_run_keeps_an_earlier_default_but_not_a_value_that_was_chosen():
    stored = {"train": {"epochs": 6}, "search": {"ensemble": 4}}
    kept = config.kept_defaults(stored, config.Sections.parse({"search.halving": False}))
    assert (kept["search.ensemble"], kept["space.hidden_size"]) == (4, (16, 64))
    assert not kept.keys() & {"train.epochs", "search.halving"}


def test_todays_default_is_not_overruled_where_it_was_asked_for():
    def kept(wanted):
        return config.kept_defaults({}, config.Sections.parse(wanted))

    whole = config.default_config()
    assert kept(None) == kept(whole) == kept(whole.to_dict()) == kept(stated_config(None, {}))
    asked = {"train": {"epochs": 15}, "swarm.backend": "auto"}
    for wanted in (asked, stated_config(None, asked)):
        assert kept(None).keys() - kept(wanted).keys() == {"train.epochs"}


_CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
import numpy as np
from liquidjax import LiquidJaxError, swarm
from liquidjax.cli.main import main
for flag in sys.argv[1:]:
    assert main(["tune", "--workdir=run", f"--config.{flag}"]) == 2
data = swarm.Sequences(np.ones((4, 3, 1)), np.ones((4, 3, 1)))
for space, particles in (({"dropout": (0, 0.5)}, 10**8), ({"backbone_depth": 10**5}, 2)):
    try:
        swarm.tune(space, data, data, particles=particles)
    except LiquidJaxError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux holds a cap on address space")
def test_a_huge_setting_is_refused_by_its_limit_within_4_gb(tmp_path):
    huge = {
        "search.particles": 10**8,
        "space.backbone_depth": (1, 10**5),
        "hyperparameters.backbone_depth": 10**5,
        "hyperparameters.hidden_size": 10**30,
        "monitor.window": 10**10,
        "sensitivity.window": 10**10,
        "train.sequence_length": 10**30,
        "target.horizon": 10**400,
    }
    done = subprocess.run(
        [sys.executable, "-c", _CAPPED, *(f"{key}={value}" for key, value in huge.items())],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
    )
    assert done.returncode == 0, done.stderr
    for key in huge:
        assert re.search(f"error: .*{key} must be .* below", done.stderr), done.stderr
    assert re.findall(r"(\w+) must be .* below", done.stdout) == ["particles", "backbone_depth"]
    assert not (tmp_path / "run").exists()
