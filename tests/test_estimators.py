"""The estimators, inside scikit-learn's own tools."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

from liquidjax import LiquidJaxError, swarm
from liquidjax.estimators import LiquidClassifier, LiquidRegressor

SMALL = {
    "space": {"hidden_size": 16, "learning_rate": 0.02, "pooling": "mean", "input_l1": 0.0},
    "particles": 1,
    "generations": 1,
    "epochs": 30,
    "random_state": 0,
}
RNG = np.random.default_rng(0)
LEVEL = RNG.uniform(-1, 1, 240)
# The first channel is that level in noise, and in units of its own. A tenth of all are missing.
X = 500 + 100 * (0.2 * RNG.normal(size=(240, 8, 2)) + LEVEL[:, None, None] * [1, 0])
X[RNG.random(X.shape) < 0.1] = np.nan
Y = np.where(LEVEL > 0, "high", "low")
RAGGED = [x[: RNG.integers(4, 9)] for x in X]


def table():
    """Events whose ids run against the order of `X`, and their labels by id."""
    ids = pd.Index(1000 - np.arange(len(X)), name="stay")
    index = pd.MultiIndex.from_product([ids, np.arange(8.0), ["a", "b"]], names=["stay", "t", "c"])
    return pd.Series(X.ravel(), index, name="v").dropna().reset_index(), pd.Series(Y, ids)


def from_table(events):
    return swarm.Sequences.from_table(events, id="stay", time="t", channel="c", value="v")


@functools.cache
def fitted():
    return LiquidClassifier(**SMALL).fit(X[:160], Y[:160])


def test_the_default_classifier_learns_three_classes():
    labels = np.array([7, -1, 3])[np.digitize(LEVEL, [-1 / 3, 1 / 3])]
    classifier = LiquidClassifier(random_state=0).fit(X[:160], labels[:160])
    assert list(classifier.classes_) == [-1, 3, 7]
    assert classifier.score(X[160:], labels[160:]) > 0.8
    np.testing.assert_allclose(classifier.predict_proba(X[160:]).sum(axis=1), np.ones(80))


def test_the_default_regressor_learns_targets_in_any_units():
    y = 3 + 1e-4 * LEVEL
    regressor = LiquidRegressor(random_state=0).fit(X[:160], y[:160])
    assert regressor.predict(X[160:]).shape == (80,)
    assert regressor.score(X[160:], y[160:]) > 0.9


@pytest.mark.parametrize(
    "inputs",
    [
        X,
        RAGGED,
        pd.Series([x[:, 0] for x in RAGGED]),
        pd.DataFrame(X[..., 0]),
        swarm.Sequences(RAGGED, None),
    ],
    ids=["array", "ragged", "ragged numbers", "frame", "sequences"],
)
def test_cross_validation_takes_every_form_of_input(inputs):
    assert cross_val_score(LiquidClassifier(**SMALL), inputs, Y, cv=2).min() > 0.85


def test_a_table_is_paired_with_its_labels_and_matched_by_name():
    events, labels = table()
    data = from_table(events)
    classifier = LiquidClassifier(**SMALL)
    assert cross_val_score(classifier, data, labels.loc[data.ids], cv=2).min() > 0.85
    with pytest.raises(LiquidJaxError, match=r"y.loc\[X.ids\]"):
        classifier.fit(data, labels.loc[data.ids[::-1]])

    classifier.fit(data, labels.loc[data.ids])
    np.testing.assert_array_equal(
        classifier.predict_proba(data), classifier.model_.predict_proba(data)
    )
    assert classifier.score(from_table(events[events["c"] == "a"]), labels.loc[data.ids]) > 0.85


def test_sequences_keep_their_dt_and_mask():
    dt, mask = np.exp(LEVEL)[:, None] * np.ones(8), np.tile(np.arange(8) != 3, (240, 1))
    data = swarm.Sequences(np.where(mask[..., None], X, np.inf), None, dt, mask)
    regressor = LiquidRegressor(**SMALL).fit(data, LEVEL)
    expected = regressor.model_.predict(data)[:, 0]
    np.testing.assert_array_equal(regressor.predict([data[i] for i in range(240)]), expected)
    with pytest.raises(LiquidJaxError, match="dt"):
        regressor.predict(X)


def test_a_pipeline_is_searched_over_a_grid():
    pipeline = make_pipeline(SimpleImputer(), LiquidRegressor(**SMALL))
    grid = GridSearchCV(pipeline, {"liquidregressor__epochs": [1, 30]}, cv=2).fit(X[..., 0], LEVEL)
    assert grid.best_params_ == {"liquidregressor__epochs": 30}
    assert grid.best_score_ > 0.85


@pytest.mark.parametrize("inputs", [RAGGED, swarm.Sequences(X, None)], ids=["ragged", "sequences"])
def test_probabilities_can_be_calibrated(inputs):
    calibrated = CalibratedClassifierCV(LiquidClassifier(**SMALL), cv=2).fit(inputs[:160], Y[:160])
    assert roc_auc_score(Y[160:], calibrated.predict_proba(inputs[160:])[:, 1]) > 0.95


def test_a_pickle_and_a_refitted_clone_predict_the_same_and_another_seed_does_not():
    expected = fitted().predict_proba(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted())).predict_proba(X), expected)
    again = clone(fitted())
    with pytest.raises(NotFittedError):
        again.predict(X)
    np.testing.assert_array_equal(again.fit(X[:160], Y[:160]).predict_proba(X), expected)
    again.set_params(random_state=1).fit(X[:160], Y[:160])
    assert not np.allclose(again.predict_proba(X), expected)


def test_several_labels_and_several_targets():
    labels = np.column_stack([LEVEL > 0.4, LEVEL < 0]).astype(int)
    assert LiquidClassifier(**SMALL).fit(X, labels).score(X, labels) > 0.85
    targets = np.column_stack([LEVEL, -1e3 * LEVEL])
    assert LiquidRegressor(**SMALL).fit(X, targets).score(X, targets) > 0.9


def test_sequences_without_weight_teach_nothing():
    is_wrong = np.arange(160) % 3 > 0
    labels = np.where(is_wrong, LEVEL[:160] < 0, LEVEL[:160] > 0)
    classifier = LiquidClassifier(**SMALL).fit(X[:160], labels, sample_weight=~is_wrong)
    assert classifier.score(X[160:], LEVEL[160:] > 0) > 0.85


@pytest.mark.parametrize(
    ("settings", "inputs", "y", "cause"),
    [
        ({}, X, None, "y is None"),
        ({}, X, Y[1:], "240"),
        ({}, X, np.zeros(240), "only one class"),
        ({}, X, LEVEL, "continuous"),
        ({}, X, np.zeros((240, 8, 1)), "target at each step"),
        ({}, X[:0], Y[:0], "none zero"),
        ({}, sparse.eye(240), Y, "X is sparse"),
        ({}, LEVEL, Y, "x must have shape"),
        ({"validation_fraction": 0}, X, Y, "validation_fraction"),
        ({"cell": "gur"}, X, Y, "Did you mean 'gru'"),
    ],
)
def test_mistakes_are_named(settings, inputs, y, cause):
    with pytest.raises(ValueError, match=cause):
        LiquidClassifier(**settings).fit(inputs, y)


def test_only_the_estimators_need_scikit_learn():
    code = (
        "import sys; sys.modules['sklearn'] = None; from liquidjax import swarm;"
        " import liquidjax.estimators"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: The estimators need the extra")


def test_a_masked_target_is_missing_and_a_frames_steps_keep_their_order():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["mon", "tue", "wed"])
    y = np.ma.masked_equal(np.where(np.arange(60) % 5, x.wed, -9999), -9999)
    fitted = LiquidRegressor(particles=1, generations=1, epochs=2, random_state=0).fit(x, y)
    assert np.abs(fitted.predict(x)).max() < 5
    with pytest.raises(ValueError, match="not those of fit"):
        fitted.predict(x[["wed", "tue", "mon"]])
