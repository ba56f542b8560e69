"""The default search: successive halving, and an average of the best trials."""

import shutil
import types

import numpy as np
import pytest

import liquidjax
from liquidjax import swarm
from liquidjax.forecast.settings import Settings
from liquidjax.forecast.tuning.study import Judge
from liquidjax.market.universe.layout import Layout
from tests.small import SMALL, trials

pytestmark = [
    pytest.mark.usefixtures("blank_charts", "remembered_trees"),
    pytest.mark.filterwarnings("ignore:.*trained or selected"),
]

DEFAULT = {key: SMALL[key] for key in SMALL if not key.startswith("search.")}
DEFAULT |= {"search.particles": 4, "search.generations": 4}


def tune(bars, folder, **changes):
    config = DEFAULT | {f"search.{key}": value for key, value in changes.items()}
    return liquidjax.tune(bars, config, folder, progress=False)


@pytest.fixture(scope="module")
def averaged(bars, tmp_path_factory):
    return tune(bars, tmp_path_factory.mktemp("averaged"))


def test_most_trials_stop_at_a_rung_and_the_checks_count_them_all(averaged):
    table, summary = averaged.trials, averaged.summary
    pruned = table[table["status"] == "pruned"]
    assert len(table) == summary["trials"] == 16
    assert len(pruned) >= 4
    assert set(pruned["epochs"]) <= {1, 2}
    assert all(trial["blocks"] and trial["variants"] for trial in trials(averaged))
    assert summary["variants"] == table["variants"].sum()
    assert not set(summary["ensemble"]) & set(pruned.index)


def test_the_model_averages_the_best_and_the_report_lists_them(averaged):
    members = averaged.summary["ensemble"]
    finished = averaged.trials.query("status == 'ok'")["val_loss"]
    assert len(members) > 1
    assert members == finished.nsmallest(len(members)).index.tolist()
    page = (averaged.path / "report.html").read_text()
    assert f"average of these {len(members)} networks" in page
    assert all(f"<td>{finished[trial]:.4f}</td>" in page for trial in members)


def test_an_extended_search_ends_as_an_unbroken_one(averaged, bars, tmp_path):
    tune(bars, tmp_path, generations=2)
    extended = tune(bars, tmp_path)
    assert trials(extended) == trials(averaged)
    assert extended.holdout.equals(averaged.holdout)


def test_train_repeats_a_member_from_its_hyperparameters_and_its_own_seed(averaged, bars, tmp_path):
    member = trials(averaged)[max(averaged.summary["ensemble"])]
    config = DEFAULT | {"hyperparameters": member["hyperparameters"], "seed": member["trial"]}
    alone = liquidjax.train(bars, config, tmp_path, progress=False)
    assert alone.summary["best"]["curves"] == member["curves"]


def test_a_lost_average_is_trained_again(averaged, bars, tmp_path):
    folder = shutil.copytree(averaged.path, tmp_path / "run", ignore=lambda *_: ["model"])
    with pytest.warns(liquidjax.LiquidJaxWarning, match=r"trials [\d, ]+ and \d+ are missing"):
        again = tune(bars, folder)
    assert again.summary == averaged.summary


def test_an_average_is_refitted(averaged, bars, tmp_path, capsys):
    refitted, count = (
        liquidjax.refit(averaged, bars[:8000], tmp_path),
        len(averaged.summary["ensemble"]),
    )
    assert f"Network {count}/{count}" in capsys.readouterr().err
    later = refitted.backtest(bars, start=bars.time[8000])
    assert later.figures["r2"] > 0.9 * averaged.summary["holdout"]["r2"]


@pytest.mark.parametrize(
    ("losses", "config", "kept"),
    [
        ([0.9, 0.91, 0.95, 0.905], {}, [0, 3, 1]),  # The third has lost half of the gain.
        ([1.001, 1.0, 1.002, 1.05], {}, [1, 0, 2]),  # With no gain, only chance sets the margin.
        ([0.9] * 12, {}, list(range(8))),
        ([-4, 0, -2.5, -1], {"search.objective": "sharpe"}, [0, 2]),
        ([3, 0, 1], {"search.objective": "sharpe"}, [1, 2, 0]),
        ([0.9, 1.5], {"search.ensemble": 8}, [0, 1]),
        ([0.9, 0.99, 1.5], {"search.ensemble": 2}, [0, 1]),
    ],
)
def test_only_trials_far_behind_the_best_are_left_out(losses, config, kept):
    study = types.SimpleNamespace(
        settings=Settings.parse(config),
        dataset=types.SimpleNamespace(y=np.ones(10_000)),
        rows=slice(None),
        layout=Layout.of_series(10_000),
    )
    data = swarm.Sequences(np.ones((4, 3, 1)), np.ones((4, 3, 1)))
    choice = {"objective": Judge(study, {}), "ensemble": study.settings.search.ensemble}
    search = swarm.Search({"dropout": (0, 0.5)}, data, data, **choice)
    search.records = [
        {"trial": i, "status": "ok", "objective": loss, "val_loss": loss}
        for i, loss in enumerate(losses)
    ]
    assert [trial["trial"] for trial in search.members] == kept


@pytest.mark.parametrize(
    ("config", "is_searched"),
    [({}, True), ({"train.weight_decay": 1e-4}, False), ({"train.optimizer": "sgd"}, False)],
)
def test_the_weight_decay_is_searched_unless_it_is_fixed_or_unused(config, is_searched):
    assert ("weight_decay" in Settings.parse(config).ranges(fixed=False)) == is_searched


def test_the_learning_rate_falls_by_a_half_cosine():
    factors = Settings.parse({"train.epochs": 2}).keywords["schedule"](np.arange(0, 2, 0.5))
    np.testing.assert_allclose(factors, [1, (2 + 2**0.5) / 4, 0.5, (2 - 2**0.5) / 4])
