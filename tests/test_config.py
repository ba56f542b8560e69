import os
import re
import subprocess
import sys

import pytest

from liquidjax import config
from liquidjax.cli.overrides import stated_config
from liquidjax.forecast.settings import Settings


def continued(first, wanted):
    """The settings under which a run goes on, when it was begun with 20 epochs as the default."""
    began = Settings.parse(first)
    values = began.values if "train.epochs" in began.stated else began.values | {"train.epochs": 20}
    stored = {"config": config.nest(values), "stated": sorted(began.stated)}
    return Settings.parse(wanted).continuing(stored)


def test_a_run_keeps_the_default_that_it_began_with_however_the_config_is_given():
    whole = config.default_config()
    for wanted in (None, whole, whole.to_dict(), stated_config(None, {})):
        assert continued(None, wanted).train.epochs == 20


def test_todays_default_is_not_overruled_where_it_was_asked_for():
    asked = {"train": {"epochs": 15}}
    for wanted in (asked, stated_config(None, asked)):
        assert continued(None, wanted).train.epochs == 15


def test_a_value_that_was_chosen_is_not_kept_in_silence():
    assert continued({"train.epochs": 6}, None).train.epochs == 15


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
