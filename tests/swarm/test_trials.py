"""Searches over cells, and trials that are saved, trained further, retrained and adapted."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from liquidjax import LiquidJaxError, cells, cfc, lora, search, swarm
from tests.swarm.common import DECAY, NETWORK, arrays, needs_kernel, on_both_backends, task

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = arrays(2)[0]
OWN = {"cell": DECAY, "hidden_size": 8, "batch_size": 16, "learning_rate": 0.03}
SPACE = OWN | {
    "cell": search.Choice("cfc", "gru", DECAY),
    "learning_rate": (1e-2, 5e-2),
    "speed": (0.5, 2.0),
    "backbone_depth": 1,
    "mode": "gated",
}
SLOWER = dataclasses.replace(DECAY, step=lambda p, h, x, dt, speed: DECAY.step(p, h, x, dt, 0.1))


def tune(workdir=None, space=SPACE, generations=2):
    return swarm.tune(space, *task(), workdir, particles=4, generations=generations, epochs=3)


def trained(particle, **settings):
    return swarm.evaluate([particle], *task(), **{"epochs": 3} | settings)[0]


@pytest.fixture(scope="module")
def found():
    return tune()


def test_each_cell_gets_only_its_own_hyperparameters(found):
    table = found.table
    assert set(table.cell) == {"cfc", "gru", "decay"}
    assert (table.speed.notna() == (table.cell == "decay")).all()
    assert ((table["mode"] == "gated") == (table.cell == "cfc")).all()
    assert list(table.val_loss) == [trial.val_loss for trial in found.trials]
    assert found.trials[table.val_loss.idxmin()] is found.best


def test_any_trials_particle_gives_the_same_network_on_its_seed(found):
    particles = [trial.particle | {"seed": seed} for seed, trial in enumerate(found.trials)]
    again = swarm.evaluate(particles, *task(), epochs=3)
    assert [t.spec for t in again] == [t.spec for t in found.trials]
    np.testing.assert_allclose(*([t.val_loss for t in ts] for ts in (again, found.trials)), 1e-4)
    assert trained(trained(NETWORK, mode="gated").particle).spec.mode == "gated"


def test_a_search_over_cells_resumes_unless_a_cell_has_changed(found, tmp_path, capsys):
    tune(tmp_path, generations=1)
    for _ in range(2):  # The second time, nothing is left to train.
        resumed = tune(tmp_path)
        assert resumed.table.drop(columns="seconds").equals(found.table.drop(columns="seconds"))
        for name in ("spec", "val_losses"):
            assert [getattr(t, name) for t in resumed.trials] == [
                getattr(t, name) for t in found.trials
            ]
        np.testing.assert_array_equal(resumed.best.predict(X), found.best.predict(X))
    said = capsys.readouterr().err
    assert said.count(f"Generation 2/2: best validation loss {found.best.val_loss:.5g}") == 1
    with pytest.raises(LiquidJaxError, match="differs in: cell"):
        tune(tmp_path, SPACE | {"cell": search.Choice("cfc", "gru", SLOWER)})


def test_optimizers_are_a_choice_and_each_function_is_told_from_the_others(tmp_path):
    def space(momentum):
        return OWN | {"optimizer": search.Choice("adamw", lambda rate: optax.sgd(rate, momentum))}

    fresh = tune(tmp_path, first := space(0.9), 1)
    stored = tune(tmp_path, first, 1)  # Its leader is a user's cell, read back from the folder.
    np.testing.assert_array_equal(stored.best.predict(X), fresh.best.predict(X))
    by_name = {callable(t.particle["optimizer"]): t for t in stored.trials}
    for is_own, name in enumerate(["adamw", "sgd"]):
        alone = trained(OWN, optimizer=name, seed=by_name[is_own].hyperparameters["seed"])
        assert by_name[is_own].val_loss == pytest.approx(alone.val_loss, rel=1e-4)
    with pytest.raises(LiquidJaxError, match="differs in: space"):
        tune(tmp_path, space(0.5), 1)


@needs_kernel
def test_a_search_of_format_2_opens_and_extends(tmp_path):
    shutil.copytree(FIXTURES / "search-2", tmp_path, dirs_exist_ok=True)
    stored = [json.loads(line) for line in (tmp_path / "trials.jsonl").read_text().splitlines()]
    best = tune(tmp_path, generations=1).best
    assert best.score(task()[1]) == pytest.approx(min(t["val_loss"] for t in stored), rel=1e-4)
    assert list(tune(tmp_path).table.val_loss[:4]) == [t["val_loss"] for t in stored]


def test_retraining_gives_the_mean_and_spread_over_seeds(found):
    test = swarm.Sequences(*arrays(2))
    result = found.retrain(test, seeds=3)
    seeds = [trial.hyperparameters["seed"] for trial in (*found.trials, *result.trials)]
    assert seeds == list(range(8 + 3))  # The winner's own seed was picked for its luck.
    alone = trained(found.best.particle, seed=8)
    assert found.retrain(seeds=2).scores[0] == pytest.approx(alone.val_loss, rel=1e-4)
    errors = [np.mean((trial.predict(X) - arrays(2)[1]) ** 2) for trial in result.trials]
    assert len(set(errors)) == 3
    assert result[:2] == pytest.approx((np.mean(errors), np.std(errors, ddof=1)), rel=1e-3)


@pytest.mark.parametrize(
    "particle",
    [
        NETWORK | {"mode": "gated"},
        OWN,
        OWN | {"cell": "gru", "layers": 2},
        {"wiring": cfc.Wiring.ncp(2, 7, 2)},
    ],
    ids=["cfc", "own", "stack", "wired"],
)
def test_a_saved_trial_comes_back_whole(particle, tmp_path):
    trial = trained(particle)
    trial.save(tmp_path)
    loaded = swarm.load(tmp_path, DECAY if particle is OWN else None)
    np.testing.assert_array_equal(loaded.predict(X), trial.predict(X))
    for name in ("spec", "hyperparameters", "particle", "val_losses", "best_epoch", "health"):
        assert getattr(loaded, name) == getattr(trial, name)
    assert loaded.score(task()[1]) == pytest.approx(trial.val_loss, rel=1e-5)


def test_a_trial_of_format_1_opens():
    trial = swarm.load(FIXTURES / "trial-1", DECAY)
    assert trial.score(task(np.negative)[1]) == pytest.approx(trial.val_loss, rel=1e-4)
    assert trial.adapter["readout.kernel"].rank == 2


def test_loading_needs_the_same_cell_and_saving_destroys_nothing(tmp_path):
    trial = trained(OWN)
    for _ in range(2):
        trial.save(tmp_path / "trial")
    for cell, cause in [(None, "Give it as cell="), (cells.GRU, "'decay'"), (SLOWER, "changed")]:
        with pytest.raises(LiquidJaxError, match=cause):
            swarm.load(tmp_path / "trial", cell)
    with pytest.raises(LiquidJaxError, match="would destroy"):
        trial.save(tmp_path)
    with pytest.raises(LiquidJaxError, match="no model at"):
        swarm.load(tmp_path / "absent")


def test_a_function_that_was_not_saved_is_asked_for(tmp_path):
    def absolute(outputs, y):
        return abs(outputs - y).mean(axis=-1)

    trained(NETWORK, loss=absolute, optimizer=optax.adam).save(tmp_path)
    loaded, validation = swarm.load(tmp_path), task()[1]
    with pytest.raises(LiquidJaxError, match="absolute, a function that was not saved"):
        loaded.score(validation)
    with pytest.raises(LiquidJaxError, match="adam, a function that was not saved"):
        trained({}, init=loaded, loss="mse")
    x, y = arrays(1)
    assert loaded.score(validation, absolute) == pytest.approx(abs(loaded.predict(x) - y).mean())


@pytest.mark.parametrize("particle", [NETWORK | {"mode": "gated"}, OWN | {"cell": "gru"}, OWN])
def test_training_goes_on_from_a_trials_weights(particle):
    first = trained(particle | {"learning_rate": 0.003})
    still, further = swarm.evaluate([{"learning_rate": 1e-30}, {}], *task(), epochs=3, init=first)
    jax.tree.map(np.testing.assert_allclose, still.params, first.params)
    assert still.val_loss == pytest.approx(first.val_loss, rel=1e-5)
    assert further.spec == first.spec
    assert further.val_loss < first.val_loss
    with pytest.raises(LiquidJaxError, match="Leave hidden_size out"):
        trained({"hidden_size": 9}, init=first)


def test_a_keyword_beside_init_holds_even_where_it_names_the_default():
    first = trained(NETWORK, optimizer="sgd")
    assert trained({}, init=first).optimizer == "sgd"
    by_keyword, by_particle = (
        trained({}, init=first, optimizer="adamw"),
        trained({"optimizer": "adamw"}, init=first),
    )
    assert (by_keyword.optimizer, by_keyword.val_losses) == ("adamw", by_particle.val_losses)
    with pytest.raises(LiquidJaxError, match="Leave mode out"):
        trained({}, init=trained(NETWORK, mode="gated"), mode="tau")


def _changed(change):
    return dataclasses.replace(DECAY, step=lambda p, h, x, dt, speed: change(p, h, x, dt, speed))


SUBTLE = {
    "long gaps": lambda p, h, x, dt, speed: DECAY.step(p, h, x, dt.clip(max=3), speed),
    "short gaps": lambda p, h, x, dt, speed: DECAY.step(p, h, x, dt.clip(min=0.3), speed),
    "large inputs": lambda p, h, x, dt, speed: DECAY.step(p, h, x.clip(-3, 3), dt, speed),
    "a zero weight": lambda p, *given: DECAY.step(p | {"bias": 0 * p["bias"]}, *given),
}


@pytest.mark.parametrize("change", SUBTLE)
def test_a_cell_that_has_changed_only_a_little_is_refused(tmp_path, change):
    tune(tmp_path / "search", OWN, 1).model.save(tmp_path / "model")
    with pytest.raises(LiquidJaxError, match="has changed"):
        swarm.load(tmp_path / "model", _changed(SUBTLE[change]))
    with pytest.raises(LiquidJaxError, match="differs in: cell"):
        tune(tmp_path / "search", OWN | {"cell": _changed(SUBTLE[change])}, 1)
    rewritten = _changed(lambda p, h, x, dt, speed: DECAY.step(p, h, x, dt / 3, 3 * speed))
    assert swarm.load(tmp_path / "model", rewritten).networks
    assert len(tune(tmp_path / "search", OWN | {"cell": rewritten}, 1).trials) == 4


@on_both_backends
def test_an_optimizer_that_keeps_a_key_and_a_copy_of_the_weights_starts_from_the_trials(backend):
    def schedule_free(rate):
        return optax.contrib.schedule_free(optax.noisy_sgd(rate, key=jax.random.key(0)), rate)

    first = trained(NETWORK | {"learning_rate": 0.03})
    later = trained(
        {"learning_rate": 1e-6, "optimizer": schedule_free}, init=first, backend=backend
    )
    assert later.val_loss == pytest.approx(first.val_loss, rel=1e-3)


@pytest.mark.parametrize("particle", [NETWORK, OWN], ids=["cfc", "own"])
def test_an_adapter_learns_a_new_task_and_changes_only_its_targets(particle, tmp_path):
    base, flipped = trained(particle | {"learning_rate": 0.03}), task(np.negative)
    adapted = swarm.adapt(base, *flipped, rank=2, targets=["readout", "input"], epochs=20)
    assert adapted.val_loss < 0.1 * base.score(flipped[1])
    assert adapted.score(flipped[1]) == pytest.approx(adapted.val_loss, rel=1e-4)
    before, after = (lora.paths.by_path(trial.params) for trial in (base, adapted))
    assert len(adapted.adapter) == 2
    for path in before:
        factors = adapted.adapter.get(path)
        update = 0 if factors is None else factors.a @ factors.b
        np.testing.assert_allclose(after[path], before[path] + update, atol=1e-6)

    adapted.save(tmp_path)
    loaded = swarm.load(tmp_path, particle.get("cell"))
    jax.tree.map(np.testing.assert_array_equal, loaded.adapter, adapted.adapter)
    np.testing.assert_array_equal(loaded.predict(X), adapted.predict(X))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sped": 1.0}, "Did you mean 'speed'"),
        ({"cell": ("cfc", "gru")}, "search.Choice"),
        ({"cell": "gru"}, "Unknown hyperparameter 'speed'"),
        ({"cell": search.Choice(DECAY, "cfc", "rnn")}, "Unknown cell 'rnn'"),
        ({"cell": search.Choice(DECAY, SLOWER)}, "Two of the cells are called 'decay'"),
        ({"mode": search.Choice("tau", "gate")}, "mode must be one of"),
        ({"batch_size": search.Choice(8, 16.5, 32)}, "whole number"),
        ({"layers": (0, 2)}, "layers"),
    ],
)
def test_a_bad_space_is_named_and_nothing_is_written(changes, cause, tmp_path):
    with pytest.raises(LiquidJaxError, match=cause):
        tune(tmp_path / "search", SPACE | changes)
    assert not (tmp_path / "search").exists()
