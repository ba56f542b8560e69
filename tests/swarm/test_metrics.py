"""Metrics, missing targets and the weights of outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

from liquidjax import LiquidJaxError, LiquidJaxWarning, swarm
from liquidjax.swarm import losses, metrics
from tests.swarm.common import NETWORK, arrays, on_both_backends, task

FAST = NETWORK | {"learning_rate": 0.05}


def labelled(seed):
    x, y = arrays(seed)
    noise = np.random.default_rng(seed + 9).normal(size=y.shape[:2])
    return x, (y[..., 0] + 0.5 * noise > 0).astype(int)


CLASSES = [swarm.Sequences.classes(*labelled(seed)) for seed in (0, 1)]


def mann_whitney(scores, is_positive):
    pairs = is_positive.sum() * (~is_positive).sum()
    return scipy.stats.mannwhitneyu(scores[is_positive], scores[~is_positive]).statistic / pairs


def figure(name, data, logits):
    return metrics.choose(name, data, data.loss, logits.shape[1])(logits)


def test_the_areas_are_scikit_learns_with_ties_several_classes_and_several_labels():
    peer = pytest.importorskip("sklearn.metrics")
    rng, x = np.random.default_rng(0), np.zeros((200, 1, 1))
    labels = rng.integers(3, size=200)
    logits = rng.normal(size=(200, 3)) + np.eye(3)[labels]
    several, tied = rng.random((200, 3)) < scipy.special.expit(logits - 1), logits.round()
    for name, area in {"auroc": peer.roc_auc_score, "auprc": peer.average_precision_score}.items():
        expected = area(np.eye(3)[labels], scipy.special.softmax(logits, 1))
        assert figure(name, swarm.Sequences.classes(x, labels), logits) == pytest.approx(expected)
        assert figure(name, swarm.Sequences.multilabel(x, several), tied) == pytest.approx(
            area(several, tied)
        )
        expected = area(labels == 1, tied[:, 1] - tied[:, 0])
        assert figure(name, swarm.Sequences.classes(x, labels == 1), tied[:, :2]) == pytest.approx(
            expected
        )
        text = swarm.Sequences.classes(x, np.where(labels == 1, "died", "survived"))
        assert figure(name, text, tied[:, 1::-1]) == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["accuracy", "auroc", "auprc", lambda o, y: abs(o - y).sum(1)])
def test_a_weight_counts_in_the_loss_and_in_no_metric(metric):
    [trial], (x, labels) = swarm.evaluate([FAST], *CLASSES, epochs=1), labelled(1)
    weighted = swarm.Sequences.classes(x, labels, weight=1 + 9 * labels)
    assert trial.score(weighted, metric) == trial.score(CLASSES[1], metric)
    assert trial.score(weighted) != pytest.approx(trial.score(CLASSES[1]), rel=1e-3)


@on_both_backends
def test_several_labels_are_learnt_at_once_though_some_are_missing(backend):
    def given(seed):
        x, _ = arrays(seed)
        is_known = np.random.default_rng(seed).random(x.shape) < 0.8
        return x, np.where(is_known, x > [0, 0.5], np.nan)

    data = [swarm.Sequences.multilabel(*given(seed)) for seed in (0, 1)]
    [trial] = swarm.evaluate([FAST], *data, metric="auprc", epochs=10, backend=backend)
    x, labels = given(1)
    chances = trial.predict_proba(x)
    surprise = -np.log(np.where(labels == 1, chances, 1 - chances))[~np.isnan(labels)]
    assert trial.val_loss == pytest.approx(surprise.mean(), rel=1e-3)
    assert min(trial.val_metric, trial.score(data[1], "accuracy")) > 0.95


@on_both_backends
@pytest.mark.parametrize("metric", ["accuracy", "auroc"])
def test_a_metric_picks_the_epoch_and_stops_training(metric, backend):
    [trial] = swarm.evaluate(
        [FAST], *CLASSES, metric=metric, epochs=60, patience=4, backend=backend
    )
    assert trial.val_metric == max(trial.val_metrics) == trial.val_metrics[trial.best_epoch - 1]
    assert trial.epochs == trial.best_epoch + 4
    x, labels = labelled(1)
    odds = np.diff(trial.predict(x)).ravel()
    plain = np.mean((odds > 0) == labels.ravel()), mann_whitney(odds, labels.ravel() == 1)
    assert trial.val_metric == pytest.approx(plain[metric == "auroc"], abs=1e-4)
    assert trial.score(CLASSES[1], metric) == pytest.approx(trial.val_metric, abs=1e-4)
    assert trial.score(CLASSES[1]) == pytest.approx(trial.val_loss, rel=1e-4)


def error(outputs, y):
    return np.mean((outputs - y) ** 2)


def test_a_function_ranks_prunes_and_searches_in_the_direction_asked():
    settings = {"metric": error, "maximize": True, "epochs": 4}
    space = NETWORK | {"learning_rate": (1e-4, 3e-2)}
    result = swarm.tune(space, *task(), particles=4, generations=1, **settings)
    best = result.best
    assert best.val_metric == result.table.val_metric.max() > result.table.val_metric.min()
    assert best.best_epoch == 1 != 1 + np.argmin(best.val_losses)
    assert best.score(task()[1]) == pytest.approx(best.val_losses[0], rel=1e-4)
    rates = [NETWORK | {"learning_rate": rate} for rate in (1e-6, 3e-2)]
    trials = swarm.evaluate(rates, *task(), prune_against=result.trials, **settings)
    assert [trial.status for trial in trials] == ["ok", "pruned"]


def test_a_function_without_a_direction_is_warned_of():
    with pytest.warns(LiquidJaxWarning, match="maximize"):
        swarm.evaluate([], *task(), metric=error)


def with_gaps(seed):
    x, y = arrays(seed)
    y = np.concatenate([y, 3 * x[..., 1:]], axis=-1)
    return x, np.where(np.random.default_rng(seed).random(y.shape) < 0.3, np.nan, y)


@on_both_backends
def test_the_loss_is_the_weighted_mean_over_the_values_that_are_present(backend):
    data = [swarm.Sequences(*with_gaps(seed)) for seed in (0, 1)]
    x, y = with_gaps(1)
    [trial] = swarm.evaluate([FAST], *data, output_weights=[3, 1], epochs=8, backend=backend)
    expected = np.nanmean((trial.predict(x) - y) ** 2 * np.array([1.5, 0.5]))
    assert trial.val_loss == pytest.approx(expected, rel=1e-4) == trial.score(data[1])
    assert trial.val_loss < 0.1 * np.nanvar(y)


def test_a_class_weight_weighs_its_targets_and_a_missing_label_has_none():
    def given(seed, explicit):
        x, labels = labelled(seed)
        is_known = x[..., 0] < 1
        if explicit:
            return swarm.Sequences.classes(x, labels, weight=is_known)
        return swarm.Sequences.classes(x, np.where(is_known, labels, np.nan))

    np.testing.assert_array_equal(given(0, True).targets(), given(0, False).targets())
    data = given(0, False), given(1, False)
    [trial] = swarm.evaluate([FAST], *data, output_weights=[1, 3], epochs=2)
    x, labels = labelled(1)
    logs = scipy.special.log_softmax(trial.predict(x), axis=-1)
    costs = -np.where(labels, 1.5 * logs[..., 1], 0.5 * logs[..., 0])
    assert trial.val_loss == pytest.approx(costs[x[..., 0] < 1].mean(), rel=1e-4)


def absolute(outputs, y):
    return jnp.abs(outputs - y).mean(axis=-1)


GAPS = [swarm.Sequences(*with_gaps(0))] * 2
ONE_CLASS = [swarm.Sequences.classes(arrays(0)[0], np.ones(64))] * 2


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        (task(), {"metric": "accuracy"}, "Sequences.classes"),
        (CLASSES, {"metric": "f1"}, "accuracy, auroc"),
        (CLASSES, {"metric": "accuracy", "maximize": False}, "worst"),
        (CLASSES, {"maximize": True}, "needs a metric"),
        (CLASSES, {"metric": lambda outputs, y: outputs}, "one number"),
        (CLASSES, {"metric": lambda outputs: 0}, "two NumPy arrays"),
        (ONE_CLASS, {"metric": "auroc"}, "two classes"),
        (GAPS, {"loss": absolute}, "missing values"),
        (GAPS, {"loss": "cross_entropy"}, "probability"),
        (GAPS, {"output_weights": [1]}, "2 finite numbers"),
        (GAPS, {"output_weights": [1, -1]}, "none negative"),
        (task(), {"output_weights": [1], "loss": absolute}, "named losses"),
    ],
)
def test_mistakes_are_named(data, settings, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        swarm.evaluate([NETWORK], *data, **settings)


def test_a_loss_compiles_once_for_any_number_of_targets():
    def scored(count):
        logits = np.random.default_rng(count).normal(size=(count, 1, 3))
        data = swarm.Sequences.classes(logits, labels := np.arange(count) % 3)
        expected = -scipy.special.log_softmax(logits[:, 0], axis=1)[range(count), labels]
        found = metrics.of_loss(losses.cross_entropy, data)(logits[:, 0])
        assert found == pytest.approx(expected.mean(), rel=1e-12)

    scored(5)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    scored(6)
    scored(9000)
    assert not [name for name in events if "backend_compile" in name]
