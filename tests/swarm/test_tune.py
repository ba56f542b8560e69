"""`swarm.tune`, and classification, on arrays that are no market."""

import dataclasses
import json
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import ml_collections
import numpy as np
import optax
import pytest

import liquidjax
from liquidjax import LiquidJaxError, LiquidJaxWarning, cfc, search, swarm

SPACE = {"learning_rate": (1e-3, 1e-1), "hidden_size": (4, 12), "backbone_depth": 1, "dropout": 0}
SPACE |= {"batch_size": 16}
SETTINGS = {"particles": 3, "generations": 3, "epochs": 4, "mode": "gated", "layout": "single"}


def arrays(seed, count):
    """The class is the sign of the last visible input, or 2 after a long wait."""
    rng = np.random.default_rng(seed)
    x, dt = rng.normal(size=(count, 5, 1)), rng.choice([0.5, 3.0], (count, 5), p=[0.7, 0.3])
    last = np.arange(count), rng.integers(5, size=count)
    labels = np.where(dt[last] > 1, 2, x[last][:, 0] > 0)
    return x, labels, dt, np.arange(5) <= last[1][:, None]


DATA = [swarm.Sequences.classes(*arrays(seed, count)) for seed, count in enumerate((400, 100))]


def tune(workdir=None, space=SPACE, **changes):
    return swarm.tune(space, *DATA, workdir, **SETTINGS | changes)


def plain(trials):
    return [vars(t) | {"seconds": 0, "model": None} for t in trials]


@pytest.fixture(scope="module")
def found():
    return tune()


def test_the_best_trial_classifies_unseen_sequences(found):
    assert len(found.trials) == 9
    assert found.best.val_loss == min(trial.val_loss for trial in found.trials)
    worst = max(found.trials, key=lambda trial: trial.val_loss)
    assert [trial for trial in found.trials if trial.params is None] == [worst]
    assert all(4 <= trial.spec.hidden_size <= 12 for trial in found.trials)
    x, labels, dt, mask = arrays(2, 500)
    assert np.mean(found.best.predict(x, dt, mask)[:, -1].argmax(axis=1) == labels) > 0.9

    x, labels, dt, mask = arrays(1, 100)
    logits = found.best.predict(x, dt, mask)[:, -1]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(100), labels]
    assert found.best.val_loss == pytest.approx(losses.mean(), rel=1e-4)


def test_halving_stops_trials_at_its_rungs_and_resumes(tmp_path, optimized):
    settings = {"particles": 4, "epochs": 9, "halving": True}
    whole = tune(**settings)
    pruned = [trial for trial in whole.trials if trial.status == "pruned"]
    assert pruned
    assert {trial.epochs for trial in pruned} <= {1, 3}
    tune(tmp_path, **settings, generations=2)
    assert plain(tune(tmp_path, **settings).trials) == plain(whole.trials)
    with pytest.raises(LiquidJaxError, match="halving"):
        tune(tmp_path, **settings | {"halving": False})


def test_an_interrupted_search_resumes_to_the_same_trials(found, tmp_path):
    seen = []

    def interrupt(trials):
        seen.extend(trials)
        if len(seen) == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path, on_generation=interrupt)
    for _ in range(2):  # The second time, nothing is left to train.
        resumed = tune(tmp_path, on_generation=interrupt)
        assert (len(seen), plain(resumed.trials)) == (9, plain(found.trials))
        np.testing.assert_array_equal(*(cfc.flatten(s.best.params) for s in (resumed, found)))
    assert len(list(tmp_path.glob("leader-*"))) == 8

    for changes, cause in [
        ({"epochs": 5}, "epochs"),
        ({"space": SPACE | {"dropout": 0.1}}, "space"),
        ({"schedule": optax.cosine_decay_schedule(1.0, 4)}, "schedule"),
    ]:
        with pytest.raises(LiquidJaxError, match=f"differs in: {cause}"):
            tune(tmp_path, **changes)
    with pytest.raises(LiquidJaxError, match="differs in: train, validation"):
        swarm.tune(SPACE, *DATA[::-1], tmp_path, **SETTINGS)
    with pytest.raises(LiquidJaxError, match="not a run folder"):
        liquidjax.load(tmp_path)


def test_a_search_of_format_1_opens_and_extends(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/search-1", tmp_path, dirs_exist_ok=True)
    stored = [json.loads(line) for line in (tmp_path / "trials.jsonl").read_text().splitlines()]
    x, labels, dt, mask = arrays(1, 100)
    best = tune(tmp_path, generations=1).best
    losses = optax.softmax_cross_entropy_with_integer_labels(
        best.predict(x, dt, mask)[:, -1], labels
    )
    assert losses.mean() == pytest.approx(min(t["val_loss"] for t in stored), rel=1e-4)
    extended = tune(tmp_path, generations=2).trials
    assert [t.val_loss for t in extended[:-3]] == [t["val_loss"] for t in stored]


def test_a_resumed_search_has_its_model_at_every_generation(tmp_path):
    tune(tmp_path, generations=1)
    search, sizes = (
        swarm.Search(SPACE, *DATA, particles=3, mode="gated", layout="single", ensemble=6),
        [],
    )
    search.run(2, tmp_path, on_generation=lambda _: sizes.append(len(search.model.networks)))
    assert sizes == [6]
    assert {trial.epochs for trial in search.trials} == {4}  # The stored number, as none was given.


def test_what_cannot_matter_is_left_out_and_a_failed_search_says_so():
    space = SPACE | {"tau_max": (1, 5), "learning_rate": 1e30}
    with (
        pytest.warns(LiquidJaxWarning, match="no use for tau_max"),
        pytest.raises(LiquidJaxError, match="diverged"),
    ):
        tune(space=space, generations=2)


def test_a_changed_loss_is_neither_resumed_nor_taken_from_compiled_programs(tmp_path):
    @dataclasses.dataclass  # And so not hashable.
    class Scaled:
        factor: float

        def __call__(self, outputs, y):
            return self.factor * optax.softmax_cross_entropy(outputs, y)

    loss, settings = Scaled(1), {"generations": 1, "seed": np.int64(0)}
    first = tune(tmp_path, loss=loss, **settings).best.val_loss
    assert tune(tmp_path, loss=Scaled(1), **settings).best.val_loss == first
    loss.factor = 100
    with pytest.raises(LiquidJaxError, match="differs in: loss"):
        tune(tmp_path, loss=loss, **settings)
    assert tune(loss=loss, **settings).best.val_loss > 20 * first


def test_likely_slips_are_warned_of():
    x, _, dt, _ = arrays(0, 8)
    data = swarm.Sequences(x, x[..., 0]), swarm.Sequences(x, x[..., 0], dt)
    rates = optax.cosine_decay_schedule(1e-3, 1000)
    with pytest.warns(LiquidJaxWarning) as caught:  # With no memory, nothing is compiled.
        swarm.evaluate([{}], *data, schedule=rates, memory_mb=1)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(slip in said for slip in ("has dt", "y[..., None]", "not a rate"))


def test_predict_refuses_time_that_is_missing_or_runs_backwards(found):
    undated = swarm.Sequences.classes(X, [0, 1, 2, 0])
    model = found.model
    for call in (
        lambda: model.predict(X),
        lambda: model.score(undated),
        lambda: model.step(model.start(), X[0, 0]),
        lambda: model.unroll(model.start(), X[0]),
        lambda: swarm.evaluate([{}], DATA[0], undated),
    ):
        with pytest.raises(LiquidJaxError, match="training data has dt"):
            call()
    dt = np.tile([1, -1], (4, 1))
    with pytest.raises(LiquidJaxError, match="negative"):
        found.best.predict(X, dt)
    assert np.isfinite(found.best.predict(X, dt, dt > 0)).all()


def test_predict_refuses_what_is_not_finite_unless_it_is_hidden(found):
    x, dt = X.copy(), np.ones((4, 2))
    x[2, 1] = np.inf
    with pytest.raises(LiquidJaxError, match="x is not finite in 1 rows, first in row 5"):
        found.best.predict(x, dt)
    dt[3, 1] = np.nan
    with pytest.raises(
        LiquidJaxError, match="dt is negative or not finite in 1 rows, first in row 7"
    ):
        found.best.predict(X, dt)
    assert np.isfinite(found.best.predict(x, dt, np.isfinite(x[..., 0] + dt))).all()


def test_a_gradient_through_evaluate_is_refused():
    def val_loss(rate):
        return swarm.evaluate([{"learning_rate": rate}], *DATA)[0].val_loss

    with pytest.raises(LiquidJaxError, match=r"learning_rate is traced.* swarm\.fit"):
        jax.grad(val_loss)(0.01)


def test_a_config_dict_is_a_space(found):
    trials = tune(space=ml_collections.ConfigDict(SPACE), generations=1).trials
    assert plain(trials) == plain(found.trials[:3])


def test_a_seed_that_is_ignored_is_warned_of(found):
    with pytest.warns(LiquidJaxWarning, match="seed=99 is ignored"):
        swarm.evaluate([found.best.hyperparameters], *DATA, seed=99, memory_mb=0.001)


def test_too_little_memory_is_named_and_more_of_it_starts_the_search(found, tmp_path):
    with pytest.raises(LiquidJaxError, match="raise memory_mb"):
        tune(tmp_path, memory_mb=0.001)
    assert plain(tune(tmp_path, generations=1).trials) == plain(found.trials[:3])


def test_it_imports_no_market_code():
    code = "from liquidjax.swarm import tune; import sys; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "liquidjax.swarm.tuning.driver" in loaded
    assert not [
        m for m in loaded.split() if m.startswith(("liquidjax.market", "databento", "flax"))
    ]


X = np.zeros((4, 2, 1))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda w: tune(w, {}), "space is a dictionary"),
        (lambda w: tune(w, {"learning_rte": 1e-3}), "Did you mean 'learning_rate'"),
        (lambda w: tune(w, {"hidden_size": (64, 8)}), "hidden_size"),
        (lambda w: tune(w, {"hidden_size": search.Dimension(8, 64)}), "integer"),
        (lambda w: tune(w, {"dropout": (0, 1)}), "dropout"),
        (lambda w: tune(w, {"dropout": [0, 0.1, 0.2]}), "low, high"),
        (lambda w: tune(w, {"tau_min": 5}, mode="tau"), "must not exceed tau_max"),
        (lambda w: tune(w, {"activation": ["relu", "silu"]}), "search.Choice"),
        (lambda w: swarm.evaluate([{"loss": "mse"}], *DATA), "keyword loss="),
        (lambda w: tune(w, loss=lambda o, y: np.abs(o - y).sum(-1)), "jax.numpy"),
        (lambda w: tune(w, loss=optax.softmax_cross_entropy_with_integer_labels), "one-hot"),
        (lambda w: swarm.Sequences.classes([X[0], X[1, :1]], [0, 1], X[:2, :, 0]), "as long as"),
        (lambda w: tune(w, epoch=3), "Did you mean 'epochs'"),
        (lambda w: tune(w, dropout=0.1), "in the space"),
        (lambda w: tune(w, activation="swish"), "activation"),
        (lambda w: tune(w, loss="mae"), "mse, cross_entropy"),
        (lambda w: tune(w, schedule=0.95), "function"),
        (lambda w: tune(w, schedule=lambda done: -1), "at least 0"),
        (lambda w: swarm.Sequences.classes(X, [0, 1, 2, 0.5]), "whole numbers"),
        (lambda w: swarm.Sequences.classes(X, [0, 1, 2, 3], count=3), "0 to 2"),
        (lambda w: swarm.Sequences.classes(X, np.zeros((4, 2, 1))), r"\[n\] or"),
        (
            lambda w: swarm.evaluate([], *[swarm.Sequences(X, X + 2)] * 2, loss="cross_entropy"),
            "classes",
        ),
        (
            lambda w: swarm.evaluate(
                [SPACE | {"learning_rate": 1, "hidden_size": 2}], *DATA, loss=lambda o, y: o.sum()
            ),
            "last axis",
        ),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(call, cause, tmp_path):
    with pytest.raises(LiquidJaxError, match=cause):
        call(tmp_path / "search")
    assert not (tmp_path / "search").exists()
