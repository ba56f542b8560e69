"""`swarm.Search`: its seeds, its model, its objective, its page and its resuming."""

import base64
import gc
import html
import json
import re
import shutil
import weakref
import xml.etree.ElementTree as ET
from copy import deepcopy

import jax
import numpy as np
import pytest
import scipy.stats

from liquidjax import LiquidJaxError, LiquidJaxWarning, cells, search, swarm
from liquidjax.hyperparameters import Hyperparameter
from liquidjax.search import pso
from tests.swarm.common import DECAY, NETWORK, arrays, task

SPACE = NETWORK | {"learning_rate": (3e-3, 1e-1)}
SETTINGS = {"particles": 4, "generations": 3, "epochs": 3, "progress": False}
X, Y = arrays(1)


def tune(workdir=None, space=SPACE, **changes):
    return swarm.tune(space, *task(), workdir, **SETTINGS | changes)


def numbers(model):
    return [network.trial for network in model.networks]


def rates(result):
    return list(result.table.learning_rate)


def edit(folder, change):
    path = folder / "trials.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    change(records)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return tune(folder := tmp_path_factory.mktemp("search"), seed=5), folder


@pytest.fixture
def found(stored):
    return stored[0]


@pytest.fixture
def folder(stored, tmp_path):
    return shutil.copytree(stored[1], tmp_path / "search")


@pytest.fixture(scope="module")
def alone(stored):
    """Each of the search's trials, trained without it."""
    particles = [
        NETWORK | {"learning_rate": rate, "seed": 5 + number}
        for number, rate in enumerate(rates(stored[0]))
    ]
    return swarm.evaluate(particles, *task(), epochs=3)


def test_each_trial_has_the_searchs_seed_plus_its_number(found, alone):
    assert list(found.table.seed) == list(range(5, 17))
    np.testing.assert_allclose(*([t.val_losses for t in ts] for ts in (found.trials, alone)), 1e-4)
    assert list(tune(seed=2**31 - 2, generations=1).table.seed) == [2**31 - 2, 2**31 - 1, 0, 1]


def test_the_model_is_the_average_of_the_most_that_are_not_plainly_worse(found, alone):
    order = np.argsort([trial.val_loss for trial in alone])[:8]
    averages = np.cumsum([alone[i].predict(X) for i in order], axis=0).T / np.arange(1, 9)
    errors = ((averages - Y.T[..., None]) ** 2).T.reshape(8, -1)
    losses = errors.mean(axis=1)
    blocks = np.array_split(errors - errors[losses.argmin()], 20, axis=1)
    noise = scipy.stats.sem([block.mean(axis=1) for block in blocks])
    last = np.flatnonzero(losses - losses.min() <= 3 * noise)[-1]
    assert numbers(found.model) == list(order[: last + 1])
    assert len(found.model.networks) > 1
    assert found.model.score(task()[1]) == pytest.approx(losses[last], rel=1e-3)


def test_a_winner_that_leads_by_luck_is_still_averaged():
    rng = np.random.default_rng(0)
    noise = swarm.Sequences.classes(rng.normal(size=(200, 4, 2)), rng.integers(2, size=200)).split()
    result = swarm.tune(SPACE, *noise, metric="auroc", particles=16, generations=1, epochs=3)
    assert result.model.score(noise[1], "auroc") < result.best.val_metric
    assert len(result.model.networks) == 8


def test_a_metric_chooses_the_size_of_the_average():
    def error(outputs, y):
        return np.mean((outputs - y) ** 2)

    result = tune(metric=error, maximize=True, generations=1)  # No average is as bad as the worst.
    assert numbers(result.model) == [result.table.val_metric.idxmax()]


@pytest.mark.parametrize("count", [1, 3, 10, 50])
def test_ensemble_averages_just_so_many_and_a_folder_remembers_it(alone, count, tmp_path):
    order = np.argsort([trial.val_loss for trial in alone])[:count]
    expected = np.mean([alone[i].predict(X) for i in order], axis=0)
    for result in (tune(tmp_path, seed=5, ensemble=count), tune(tmp_path, seed=5)):
        assert numbers(result.model) == list(order)
        np.testing.assert_allclose(result.model.predict(X), expected, atol=1e-4)
    assert {path.name for path in tmp_path.glob("leader-*")} == {f"leader-{i}" for i in order}


def test_a_search_goes_on_in_memory_and_its_model_keeps_up(found):
    running, sizes = swarm.Search(SPACE, *task(), particles=4, epochs=3, seed=5), []
    running.run(1, progress=False)
    running.run(3, on_generation=lambda _: sizes.append(running.model), progress=False)
    assert rates(running) == rates(found)
    assert numbers(running.model) == numbers(found.model) != numbers(sizes[0])


def test_a_resumed_search_goes_on_as_an_unbroken_one(found, folder):
    tune(folder / "short", seed=5, generations=1)
    for resumed in (tune(folder / "short", seed=5), tune(folder, seed=5)):
        assert resumed.table.drop(columns="seconds").equals(found.table.drop(columns="seconds"))
        np.testing.assert_array_equal(resumed.model.predict(X), found.model.predict(X))


def test_after_a_change_of_the_draws_scores_go_to_the_stored_points(monkeypatch, tmp_path):
    first = tune(tmp_path, generations=1, method="pso")
    draw, searchers, tell = pso.first_positions, [], pso.PSO.tell
    monkeypatch.setattr(pso, "first_positions", lambda *given: 1 - draw(*given))
    assert not set(rates(tune(generations=1, method="pso"))) & set(rates(first))

    monkeypatch.setattr(pso.PSO, "tell", lambda *a: tell(*a) or searchers.append(deepcopy(a[0])))
    assert rates(tune(tmp_path, generations=2))[:4] == rates(first)
    searcher = searchers[0]
    remembered = pso.decode(searcher._space, searcher._best_position)
    assert [point["learning_rate"] for point in remembered] == pytest.approx(rates(first))
    assert [score[0] for score in searcher._best_score] == list(first.table.val_loss)


def test_lost_and_damaged_leaders_are_trained_again(found, folder):
    lost, damaged, *_ = numbers(found.model)
    shutil.rmtree(folder / f"leader-{lost}")
    (folder / f"leader-{damaged}/model.safetensors").write_bytes(b"cut")
    with pytest.warns(LiquidJaxWarning, match="trials {} and {}".format(*sorted([lost, damaged]))):
        resumed = tune(folder, seed=5)
    np.testing.assert_array_equal(resumed.model.predict(X), found.model.predict(X))
    assert resumed.records == found.records
    jax.tree.map(
        np.testing.assert_array_equal,
        swarm.load(folder / f"leader-{lost}").params,
        found.trials[lost].params,
    )


def test_a_lost_leader_is_trained_again_on_the_seed_that_it_had(found, folder):
    """Earlier releases gave all trials one seed."""
    number = numbers(found.model)[0]
    [trial] = swarm.evaluate([found.best.particle], *task(), epochs=3, seed=0)

    def reseed(records):
        records[number]["hyperparameters"]["seed"] = 0
        records[number]["val_loss"] = trial.val_loss

    edit(folder, reseed)
    shutil.rmtree(folder / f"leader-{number}")
    with pytest.warns(LiquidJaxWarning, match="trained again"):
        resumed = tune(folder, seed=5, ensemble=12)
    np.testing.assert_allclose(resumed.trials[number].predict(X), trial.predict(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore:The weights of")
def test_a_leader_that_trains_to_another_loss_is_refused(found, folder):
    number = numbers(found.model)[0]
    shutil.rmtree(folder / f"leader-{number}")
    edit(folder, lambda records: records[number].update(val_loss=1e-9))
    with pytest.raises(LiquidJaxError, match=f"trial {number} has a validation loss of"):
        tune(folder, seed=5)


class Shifted(swarm.Objective):
    """The mean absolute error, after a shift of the outputs that is itself searched."""

    name = "shifted error"
    hyperparameters = {"shift": Hyperparameter(0.0, "linear", {})}  # noqa: RUF012

    def judge(self, trial, point):
        error = np.abs(trial.outputs + point["shift"] - Y).mean(dtype=np.float32)
        return {"objective": np.nan if point["shift"] > 0.5 else error, "doubled": 2 * error}

    def members(self, leaders):
        return leaders[:2]


def test_an_objective_ranks_the_trials_and_has_hyperparameters_of_its_own(tmp_path):
    space = SPACE | {"shift": (-1, 1)}
    result = tune(space=space, objective=Shifted(), generations=2, method="pso")
    table = result.table
    assert table.objective.isna().equals(table["shift"] > 0.5)
    assert table.objective.isna().any()
    assert numbers(result.model) == list(table.objective.nsmallest(2).index)
    assert table.objective.idxmin() != table.val_loss.idxmin()
    for number in numbers(result.model):
        error = np.abs(result.trials[number].predict(X) + table["shift"][number] - Y).mean()
        assert table.objective[number] == pytest.approx(error, rel=1e-4)
        assert result.records[number]["doubled"] == pytest.approx(2 * error, rel=1e-4)
    assert "best shifted error" in repr(result)

    tune(tmp_path, space, objective=Shifted(), generations=1, method="pso")
    resumed = tune(tmp_path, space, objective=Shifted(), generations=2)
    assert resumed.table.drop(columns="seconds").equals(table.drop(columns="seconds"))


def test_the_earliest_of_equal_trials_leads():
    still = NETWORK | {"learning_rate": 1e-30}
    result = tune(space=still, init=tune(generations=1).best)
    assert result.table.val_loss.nunique() == 1
    assert [record["trial"] for record in result.members] == list(range(8))


def test_the_report_draws_choices_and_shows_any_name_as_text(tmp_path):
    name, number = '<script>alert("$x^$")</script>', "<b>$\\rate$"
    cell = cells.Cell(
        name,
        DECAY.init,
        lambda p, h, x, dt, **own: DECAY.step(p, h, x, dt, own[number]),
        hyperparameters={number: 1.0},
    )
    space = {"cell": search.Choice(cell, "cfc"), "mixed_memory": search.Choice(False, True)}
    space |= {"hidden_size": 8, "batch_size": 16, number: (0.5, 2), "learning_rate": (3e-3, 0.1)}
    result = tune(space=space, particles=6, generations=1, epochs=2, ensemble=6)
    assert set(result.table.cell) == {name, "cfc"}
    for _ in range(2):
        result.report(path := tmp_path / "<i>.html")
    page = path.read_text()
    assert not re.search("<(script|b|i)>", page)
    assert all(
        text in html.unescape(page) for text in (name, number, f"{result.best.val_loss:.4f}")
    )
    charts = [ET.fromstring(base64.b64decode(svg)) for svg in re.findall('base64,(.*?)"', page)]
    texts = [{text.strip() for text in chart.itertext()} for chart in charts]
    assert any({name, "cfc"} <= each for each in texts)
    assert any({"trial", "validation loss"} <= each for each in texts)

    path.write_text("mine")
    with pytest.raises(LiquidJaxError, match="would be lost"):
        result.report(path)
    assert path.read_text() == "mine"


@pytest.mark.usefixtures("blank_charts")
def test_the_report_gives_each_member_the_metric_that_ranked_it(tmp_path):
    def worst_error(outputs, y):
        return np.abs(outputs - y).max()

    result = tune(generations=1, epochs=2, ensemble=2, metric=worst_error, maximize=False)
    result.report(path := tmp_path / "search.html")
    assert all(f"{record['val_metric']:.4f}" in path.read_text() for record in result.members)


def test_a_resumed_search_writes_the_same_report(found, folder, tmp_path):
    found.report(path := tmp_path / "search.html")
    first = path.read_text()
    tune(folder, seed=5).report(path)
    assert path.read_text() == first


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda w: tune(w, ensemble=0), "ensemble"),
        (lambda w: tune(w, objective="accuracy"), "use metric="),
        (lambda w: tune(w, SPACE | {"seed": (0, 9)}), "keyword seed="),
        (lambda w: tune(w, SPACE | {"hidden_size": 10**6}), "smallest network"),
        (lambda w: swarm.tune(SPACE, task()[0], None, w), "Give some, or folds"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(call, cause, tmp_path):
    with pytest.raises(LiquidJaxError, match=cause):
        call(tmp_path / "search")
    assert not (tmp_path / "search").exists()


def test_a_search_that_is_dropped_frees_its_data_at_once():
    gc.disable()  # It runs seldom, and counts objects, not their bytes.
    try:
        result = tune(generations=1)
        trainer = weakref.ref(result._swarm._trainer)
        assert result.model.networks
        del result
        assert trainer() is None
    finally:
        gc.enable()
