"""A search's `method`: the default, a stored one, and a searcher of the user's own."""

import json

import numpy as np
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, search, swarm
from tests.swarm.common import NETWORK, task

RATES = search.Dimension(3e-3, 1e-1, "log")
SPACE = NETWORK | {"learning_rate": RATES}
SETTINGS = {"particles": 4, "generations": 3, "epochs": 3, "progress": False}


def tune(workdir=None, space=SPACE, **changes):
    return swarm.tune(space, *task(), workdir, **SETTINGS | changes)


def rates(result):
    return list(result.table.learning_rate)


def stored_method(folder):
    return json.loads((folder / "search.json").read_text())["search"]["method"]


class Climber:
    """Draws rates around the best so far."""

    def __init__(self, seed=0):
        self.rng, self.told = np.random.default_rng(seed), []

    def ask(self):
        centre = min(self.told, default=(0, 0.01))[1]
        return [{"learning_rate": RATES.clip(centre * f)} for f in self.rng.lognormal(0, 0.3, 4)]

    def tell(self, scores, points):
        self.told += zip(scores, (point["learning_rate"] for point in points), strict=True)


class Deaf(Climber):
    """Its `tell` takes no points."""

    def ask(self):
        self.asked = super().ask()
        return self.asked

    def tell(self, scores):
        super().tell(scores, self.asked)


class Asking:
    def __init__(self, points):
        self.ask, self.tell = lambda: points, lambda scores, points: None


def test_the_default_is_the_guided_swarm(tmp_path):
    result = tune(tmp_path)
    assert stored_method(tmp_path) == "guided"
    assert rates(result) == rates(tune(method="guided")) != rates(tune(method="pso"))


@pytest.mark.parametrize("method", ["pso", "random"])
def test_a_stored_search_goes_on_under_its_own_method(method, tmp_path):
    tune(tmp_path, method=method, generations=1)
    with pytest.raises(LiquidJaxError, match="differs in: method"):
        tune(tmp_path, method="guided")
    assert rates(tune(tmp_path)) == rates(tune(method=method))
    assert stored_method(tmp_path) == method


@pytest.mark.parametrize("kind", [Climber, Deaf])
def test_a_searcher_of_ones_own_hears_of_every_trial_and_resumes(kind, tmp_path):
    whole = tune(method=(searcher := kind()))
    assert searcher.told == list(zip(whole.table.val_loss, rates(whole), strict=True))
    tune(tmp_path, method=kind(), generations=2)
    assert rates(tune(tmp_path, generations=2)) == rates(whole)[:8]  # It opens without one.
    with pytest.raises(LiquidJaxError, match=rf"method is {kind.__name__}\(\)"):
        tune(tmp_path)
    assert rates(tune(tmp_path, method=kind())) == rates(whole)


def test_a_searcher_that_draws_otherwise_is_told_of_the_stored_points(tmp_path):
    first = tune(tmp_path / "a", method=Climber(), generations=1)
    tune(tmp_path / "a", method=(other := Climber(1)), generations=2)
    assert other.told[:4] == list(zip(first.table.val_loss, rates(first), strict=True))
    tune(tmp_path / "b", method=Deaf(), generations=1)
    with pytest.raises(LiquidJaxError, match="Seed it as before"):
        tune(tmp_path / "b", method=Deaf(1))


def test_a_point_whose_time_constants_are_swapped_is_still_the_searchers_own():
    asked, heard = [{"tau_min": 2.0, "tau_max": 1.0}] * 4, []
    method = Asking(asked)
    method.tell = lambda scores, points: heard.extend(points)
    space = NETWORK | {"mode": "tau", "tau_min": (0.5, 2), "tau_max": (1, 3)}
    assert set(tune(space=space, method=method, generations=1).table.tau_max) == {2.0}
    assert {point["tau_max"] for point in heard} == {1.0}


def test_an_optuna_sampler_is_pruned_and_resumes(tmp_path):
    optuna = pytest.importorskip("optuna", reason="needs Optuna")
    space = SPACE | {"weight_decay": search.Choice(0.0, 0.1)}

    def run(workdir, seed, generations):
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4)
        return tune(workdir, space, method=sampler, generations=generations, halving=True)

    whole = run(None, 0, 3)
    assert set(whole.table.status) == {"ok", "pruned"}
    assert set(whole.table.weight_decay) == {0.0, 0.1}
    run(tmp_path, 0, 2)
    assert rates(run(tmp_path, 0, 3)) == rates(whole)
    assert rates(run(tmp_path, 1, 4))[:12] == rates(whole)
    with pytest.raises(LiquidJaxError, match=r"study\.sampler"):
        tune(method=optuna.create_study())


def test_points_that_make_one_network_are_one_point():
    """Without a backbone, dropout does nothing. So there are four networks, and not six."""
    space = NETWORK | {"backbone_depth": (0, 1), "dropout": search.Choice(0.0, 0.1, 0.2)}
    for seed in range(3):
        table = tune(space=space, particles=2, generations=2, epochs=1, seed=seed).table
        assert sorted(table.backbone_depth) == [0, 1, 1, 1]
        assert table.dropout[table.backbone_depth == 1].is_unique


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("bayes", "one of guided, pso, random"),
        (Climber, "an object with ask"),
        (len, "an object with ask"),
        (Asking({"learning_rate": 0.01}), "list of dictionaries"),
        (Asking([{"learning_rate": 0.01}] * 3), "3 points, but particles is 4"),
        (Asking([{}] * 4), "without learning_rate"),
        (Asking([{"learning_rate": 1.0}] * 4), "learning_rate=1.0, which is outside"),
        (Asking([{"learning_rate": "high"}] * 4), "learning_rate must be a finite number"),
    ],
)
def test_a_bad_method_is_named(method, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        tune(method=method)


def test_a_name_outside_the_space_is_warned_of():
    with pytest.warns(LiquidJaxWarning, match="asks for momentum"):
        tune(method=Asking([{"learning_rate": 0.01, "momentum": 0.5}] * 4), generations=1)


def test_optuna_sees_the_options_themselves_and_may_use_up_a_grid():
    samplers = pytest.importorskip("optuna", reason="needs Optuna").samplers
    grid = {"learning_rate": [0.003, 0.03], "mode": ["tau", "gated"]}
    space = NETWORK | {name: search.Choice(*options) for name, options in grid.items()}
    table = tune(space=space, method=samplers.BruteForceSampler(seed=0), generations=1).table
    assert set(table.learning_rate) | set(table["mode"]) <= {0.003, 0.03, "tau", "gated"}
    only = samplers.GridSampler({"learning_rate": [0.03], "mode": ["gated"]})
    table = tune(space=space, method=only, particles=1, generations=1).table
    assert (table.learning_rate[0], table["mode"][0]) == (0.03, "gated")


@pytest.mark.parametrize(
    "methods",
    [
        {"ask": lambda self, n: []},
        {"tell": lambda self: 0},
        {"tell": lambda self, points, scores: 0},
    ],
)
def test_a_searcher_with_other_signatures_is_refused_before_any_training(methods):
    with pytest.raises(LiquidJaxError, match=r"must have ask\(\) and tell"):
        swarm.Search(SPACE, *task(), particles=4, method=type("Odd", (Climber,), methods)())


def test_a_time_constant_that_passes_its_fixed_partner_is_kept():
    result = tune(space=NETWORK | {"tau_min": (0.1, 30)}, generations=2)
    assert result.table.tau_max.nunique() > 2
    for trial, record in zip(result.trials, result.records, strict=True):
        assert trial.hyperparameters == record["hyperparameters"]
        assert trial.score(task()[1]) == pytest.approx(trial.val_loss, rel=1e-4)
