"""What the page of a search says of each hyperparameter."""

import re

import numpy as np
import pytest

from liquidjax import swarm
from liquidjax.report import search_effects
from liquidjax.search import Choice, Dimension
from tests.swarm.common import NETWORK, task


def record(objective, val_loss=None, status="ok", **hyperparameters):
    figures = {"objective": objective, "val_loss": val_loss or objective}
    curves = {"val_loss": [figures["val_loss"]]}
    return {"hyperparameters": hyperparameters, "status": status, "curves": curves, **figures}


@pytest.mark.usefixtures("blank_charts")
def test_the_page_ranks_the_rate_above_what_hardly_matters(tmp_path):
    space = NETWORK | {"learning_rate": (1e-5, 3e-2), "epsilon": (1e-9, 1e-8)}
    found = swarm.tune(space, *task(), generations=3, epochs=3, halving=True, progress=False)
    found.report(path := tmp_path / "search.html")
    bars = re.findall(r'<bdi>(\w+)</bdi><i style="width: ([\d.]+)%', path.read_text())
    assert [name for name, _ in bars] == ["learning_rate", "epsilon"]
    assert float(bars[1][1]) < 25


def test_a_threshold_that_a_sweep_chose_is_no_cause():
    def trials(val_loss):
        return [record(n + 1.0, val_loss, seed=n, signal_low_bps=n / 2) for n in range(3)]

    assert not search_effects.tried_space(trials(None))
    assert search_effects.tried_space(trials(9.0)) == {"signal_low_bps": Dimension(0, 1)}


def test_failures_and_names_that_some_cells_lack_have_their_place():
    taus = np.geomspace(0.01, 10, 30).tolist()
    trials = [record(2 + np.log10(tau) / 2, cell="cfc", tau_max=tau) for tau in taus]
    trials += [record(None, status="diverged", cell="gru")] * 10
    space = search_effects.tried_space(trials)
    assert space == {"cell": Choice("cfc", "gru"), "tau_max": Dimension(0.01, 10, "log")}
    found = search_effects.of(trials, space).by_name
    assert found["tau_max"].size == pytest.approx(1.5, abs=0.1)
    assert found["cell"].scores.argmax() == 1
