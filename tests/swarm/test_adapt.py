"""`swarm.adapt` on an average of unlike cells."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import optax
import pytest

from liquidjax import LiquidJaxError, lora, swarm
from tests.swarm.common import DECAY, needs_kernel, task
from tests.swarm.test_model import SCALING, model_of

MODEL = model_of("cfc", "own", scaling=SCALING)
DATA = task(lambda y: np.concatenate([y, -y], axis=-1))
RANKS, RATES = (1, 2), (3e-3, 3e-2)


def adapt(model=MODEL, data=DATA, **changes):
    return swarm.adapt(model, *data, **{"epochs": 4, "batch_size": 16} | changes)


@pytest.fixture(scope="module")
def adapted():
    return adapt(rank=RANKS, learning_rate=RATES)


def test_each_candidate_equals_its_rank_and_rate_trained_alone(adapted):
    pairs = itertools.product(RANKS, RATES)
    for candidate, (rank, rate) in zip(adapted.candidates, pairs, strict=True):
        alone = adapt(rank=rank, learning_rate=rate)
        assert candidate.hyperparameters["learning_rate"] == rate
        assert max(factors.rank for factors in candidate.adapter.values()) == rank
        np.testing.assert_allclose(candidate.val_losses, alone.val_losses, rtol=1e-4)
        np.testing.assert_allclose(candidate.predict(DATA[1]), alone.predict(DATA[1]), atol=1e-4)
    losses = [candidate.val_loss for candidate in adapted.candidates]
    assert (adapted.val_loss, len(set(losses))) == (min(losses), 4)


def test_the_average_is_adapted_as_a_whole_behind_its_scaling(adapted):
    assert adapted.score(DATA[1]) == pytest.approx(adapted.val_loss, rel=1e-4)
    assert adapted.val_loss < 0.7 * MODEL.score(DATA[1])
    before, after = (lora.paths.by_path(model.params) for model in (MODEL, adapted.model))
    assert {path for path in before if before[path].ndim == 2} == set(adapted.adapter)
    for path in before:
        factors = adapted.adapter.get(path)
        update = 0 if factors is None else factors.scale * factors.a @ factors.b
        assert factors is None or update.any()
        np.testing.assert_allclose(after[path], before[path] + update, atol=1e-6)


@needs_kernel
def test_the_kernel_adapts_as_jax_does():
    model = model_of("pooled", "lstm", scaling=SCALING)
    settings = {"rank": RANKS, "alpha": 3, "learning_rate": 0.01, "epochs": 2}
    ours, theirs = (adapt(model, backend=backend, **settings) for backend in ("native", "jax"))
    for own, other in zip(ours.candidates, theirs.candidates, strict=True):
        np.testing.assert_allclose(own.val_losses, other.val_losses, rtol=1e-5)
        close = functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True)
        jax.tree.map(close, own.adapter, other.adapter)


@needs_kernel
def test_the_kernel_adapts_under_an_optimizer_that_it_calls_back():
    settings = {"model": model_of("gru"), "rank": 2, "learning_rate": 0.01, "epochs": 2}
    own, called = (adapt(optimizer=optimizer, **settings) for optimizer in ("adam", optax.adam))
    np.testing.assert_allclose(called.val_losses, own.val_losses, rtol=1e-5)


def test_an_adapted_average_is_saved_with_its_adapter(adapted, tmp_path):
    adapted.save(tmp_path)
    loaded = swarm.load(tmp_path, DECAY)
    jax.tree.map(np.testing.assert_array_equal, loaded.adapter, adapted.adapter)
    np.testing.assert_array_equal(loaded.predict(DATA[1]), adapted.predict(DATA[1]))
    assert loaded.val_losses == adapted.val_losses


def test_training_goes_on_from_an_adapter_with_its_own_rank_and_alpha():
    first = adapt(rank=2, alpha=6, learning_rate=0.01)
    still, further = adapt(start=first.adapter, rank=1, learning_rate=[1e-30, 0.01]).candidates
    jax.tree.map(np.testing.assert_allclose, still.adapter, first.adapter)
    assert still.val_loss == pytest.approx(first.val_loss, rel=1e-5)
    assert further.val_loss < first.val_loss
    assert further.score(DATA[1]) == pytest.approx(further.val_loss, rel=1e-4)


def test_an_adapted_model_of_one_network_can_be_adapted_again(tmp_path):
    adapt(model_of("own", scaling=SCALING), learning_rate=0.01).save(tmp_path)
    first = swarm.load(tmp_path, DECAY)
    assert (first.particle["hidden_size"], first.particle["speed"]) == (6, 0.4)
    assert adapt(first, learning_rate=1e-30).val_loss == pytest.approx(first.val_loss, rel=1e-4)
    with pytest.raises(LiquidJaxError, match="scaling of your own"):
        swarm.evaluate([{}], *DATA, init=first)


def test_an_adapted_model_scores_by_the_loss_that_it_was_adapted_under():
    found = adapt(rank=2, loss=lambda outputs, y: abs(outputs - y).mean(axis=-1))
    assert found.score(DATA[1]) == pytest.approx(found.val_loss, rel=1e-4)


def test_without_validation_the_last_epoch_is_kept(adapted):
    blind = adapt(data=(DATA[0], None), rank=2, learning_rate=RATES[0])
    assert (blind.best_epoch, blind.val_loss) == (4, None)
    assert blind.score(DATA[1]) == pytest.approx(adapted.candidates[2].val_losses[-1], rel=1e-4)


def test_a_candidate_that_diverges_is_passed_over():
    found = adapt(rank=2, learning_rate=[1e30, 0.01])
    assert [each.status for each in found.candidates] == ["diverged", "ok"]
    assert (found.candidates[0].model, found.val_loss) == (None, found.candidates[1].val_loss)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": MODEL.networks[0]}, "a trial or a model"),
        ({"model": dataclasses.replace(MODEL, has_memory=False)}, "one step"),
        ({"data": task()}, "2 outputs"),
        ({"data": (DATA[0], np.ones(3))}, "swarm.Sequences"),
        ({"data": (DATA[0], None), "rank": RANKS}, "validation"),
        ({"rank": []}, "rank"),
        ({"rank": [2, 0]}, "rank"),
        ({"alpha": 0}, "alpha"),
        ({"learning_rate": [0.1, -1]}, "learning_rate"),
        ({"start": MODEL}, "start"),
        ({"start": {"absent.kernel": lora.Factors(np.ones((2, 1)), np.ones((1, 2)), 1)}}, "absent"),
    ],
)
def test_mistakes_are_named(changes, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        adapt(**changes)
