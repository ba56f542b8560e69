"""What 5ebf5ed stored on arrays, before anything was scaled."""

import shutil

import numpy as np

from liquidjax import swarm
from tests.compatibility.promises import NO_RETRAINING
from tests.compatibility.release_5ebf5ed import DT, X, tune
from tests.compatibility.searches import FIXTURES
from tests.swarm.common import DECAY

pytestmark = NO_RETRAINING

STORED = FIXTURES / "5ebf5ed"
OF_SEARCH, OF_MODEL = np.load(STORED / "expected.npy")


def test_its_model_forecasts_as_it_did():
    model = swarm.load(STORED / "model", DECAY)
    assert {network.family.name for network in model.networks} == {"cfc", "ltc", "decay"}
    np.testing.assert_allclose(model.predict(X, DT), OF_MODEL, atol=1e-5)


def test_its_search_has_its_model_and_goes_on_as_it_began(tmp_path):
    shutil.copytree(STORED / "search", tmp_path, dirs_exist_ok=True)
    first = tune(tmp_path, 1)
    np.testing.assert_allclose(first.model.predict(X, DT), OF_SEARCH, atol=1e-5)
    later = tune(tmp_path, 2).trials
    assert [trial.val_loss for trial in later[:3]] == [trial.val_loss for trial in first.trials]
    assert [trial.epochs for trial in later] == [10] * 6
