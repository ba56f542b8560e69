"""What d543e30 stored of a universe's volatility, before it had `volatility_bps`."""

import shutil

import numpy as np
import pandas as pd
import pytest

import liquidjax
from tests.compatibility.release_d543e30 import UNIVERSE, walk
from tests.compatibility.searches import FIXTURES
from tests.universes import long_table

pytestmark = [
    pytest.mark.usefixtures("blank_charts"),
    pytest.mark.filterwarnings("ignore::liquidjax.LiquidJaxWarning"),
]

STORED = FIXTURES / "d543e30"
RUN, EXPECTED = STORED / "walk/periods/0000/run", pd.read_csv(STORED / "forecasts.csv")


def test_its_model_and_its_stream_forecast_as_they_did():
    model, now = liquidjax.load(RUN), UNIVERSE.time[-1]
    table = model.predict(UNIVERSE, UNIVERSE.time[-20])
    assert list(table) == list(EXPECTED)
    np.testing.assert_allclose(table["forecast"], EXPECTED["forecast"], atol=1e-5)
    last = model.resume(STORED / "stream.npz").update_all(now, long_table(UNIVERSE.between(now)))
    np.testing.assert_allclose(last["forecast"], EXPECTED["forecast"][-3:], atol=1e-5)


def test_a_refit_gives_it_a_volatility_to_size_by(tmp_path):
    refitted = liquidjax.refit(RUN, UNIVERSE, tmp_path, progress=False)
    assert refitted.backtest(UNIVERSE).figures["variance_ratio"] == pytest.approx(1, abs=0.01)


def test_its_walk_goes_on_and_can_be_compared(tmp_path):
    shutil.copytree(STORED / "walk", tmp_path, dirs_exist_ok=True)
    before = pd.read_csv(tmp_path / "holdout.csv")
    after = walk(tmp_path, 699).holdout
    assert len(after) > len(before)
    np.testing.assert_allclose(after["forecast"][: len(before)], before["forecast"], atol=1e-5)
    assert "volatility, 2" in str(liquidjax.compare(tmp_path, RUN))
