"""Folds that are given, and those that `folds=k` cuts."""

import numpy as np
import pytest

from liquidjax import LiquidJaxError, swarm
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.folds import cross_validation
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.plan import Plan
from tests.swarm.common import NETWORK, arrays, on_both_backends, particle_of, task

PARTICLES = [
    {"hidden_size": 9, "backbone_depth": 1, "batch_size": 5, "learning_rate": 1e-2},
    {"hidden_size": 12, "backbone_depth": 1, "batch_size": 11},
]
TRAIN, VALIDATION = [slice(0, 150), slice(0, 260)], [slice(150, 255), slice(260, 400)]


def test_each_fold_equals_a_swarm_given_only_its_rows(float64):
    x = np.random.default_rng(0).normal(size=(400, 3))
    y = np.cumsum(x[:, :1], axis=0) % 1
    windows_by_part = swarm.Sequences.windows_by_part
    train, own = windows_by_part(x, y, None, [(rows, 7) for rows in TRAIN], 8, 1)
    validation, held_out = windows_by_part(x, y, None, [(rows, 7) for rows in VALIDATION], 8, 1)
    folds = list(map(swarm.Fold, own, held_out))
    pooled = Swarm(train, validation, Plan.for_this_machine("single"), True, folds).evaluate(
        [particle_of(**values) for values in PARTICLES], Budget(3, 3, windows_per_epoch=30)
    )

    for k, parts in enumerate(zip(TRAIN, VALIDATION, strict=True)):
        data = [swarm.Sequences.windows(x[rows], y[rows], length=8) for rows in parts]
        alone = swarm.evaluate(
            PARTICLES, *data, epochs=3, layout="single", windows_per_epoch=30, scale=False
        )
        for i, trial in enumerate(alone):
            assert pooled[i].folds[k].val_losses == pytest.approx(trial.val_losses, rel=1e-10)
            assert pooled[i].folds[k].convergence.steps == trial.convergence.steps
            assert set(trial.health) <= set(pooled[i].health)

    targets = np.concatenate([y[rows][1:] for rows in VALIDATION])
    for i, trial in pooled.items():
        errors = trial.outputs[validation.is_scored] - targets
        assert trial.val_loss == pytest.approx(np.mean(errors**2), rel=1e-10)
        kernels = (t.params["heads"]["kernel"] for t in (trial, alone[i]))
        np.testing.assert_allclose(*kernels, atol=1e-10)


def inputs(data):
    return data.arrays.x[data.arrays.starts[:, None] + data.arrays.steps]


def members(data, fold):
    """The places in `data` of a fold's training sequences, and of its validation ones."""
    return np.array(fold.train) % len(data), np.array(fold.validation)


@pytest.mark.parametrize("count", [2, 3, 5])
def test_each_sequence_validates_once_and_each_fold_has_its_share_of_each_class(count):
    labels = np.repeat([0, 1, 2], [37, 11, 5])
    x = np.arange(53.0)[:, None, None].repeat(4, axis=1)  # Each holds its own number.
    given = swarm.Sequences.classes(x, labels, weight=1 + np.arange(53))
    data, folds = cross_validation(given, count, 0)
    numbers = inputs(data)[:, 0, 0].astype(int)
    np.testing.assert_array_equal(data.arrays.y.argmax(axis=1), labels[numbers])
    np.testing.assert_array_equal(data.arrays.weight, 1 + numbers)
    parts = [[numbers[places] for places in members(data, fold)] for fold in folds]
    assert sorted(np.concatenate([held_out for _, held_out in parts])) == list(range(53))
    for train, held_out in parts:
        assert sorted([*train, *held_out]) == list(range(53))
        assert (abs(np.bincount(labels[held_out]) - np.bincount(labels) / count) < 1).all()
    for seed in (0, 1):
        again = cross_validation(given, count, seed)[0].ids
        assert np.array_equal(again, numbers) == (seed == 0)


@pytest.mark.parametrize(("stride", "burn_in"), [(None, 2), (1, 0), (3, 1), (8, 0), (11, 0)])
def test_a_fold_of_windows_trains_on_just_those_that_share_no_row_with_its_own(stride, burn_in):
    rows = np.arange(203.0)[:, None]
    data, folds = cross_validation(swarm.Sequences.windows(rows, rows, 8, stride, burn_in), 4, 0)
    windows = inputs(data)[..., 0]
    assert [i for fold in folds for i in fold.validation] == list(range(len(data)))
    assert (np.diff(windows[:, 0]) > 0).all()
    for fold in folds:
        train, held_out = members(data, fold)
        apart = ~np.isin(windows, windows[held_out]).any(axis=1)
        assert sorted(train) == list(np.flatnonzero(apart))


def labelled():
    x, y = arrays(0)
    labels = y[:50, -1, 0] + np.random.default_rng(1).normal(size=50) > 0.3
    return swarm.Sequences.classes(x[:50], labels, weight=1 + np.arange(50) % 3)


def by_hand(data, places):
    weight = data.arrays.weight[places]
    x, labels = inputs(data)[places], data.arrays.y[places].argmax(axis=1)
    return swarm.Sequences.classes(x, labels, weight=weight)


@on_both_backends
def test_each_of_k_folds_equals_that_split_trained_by_hand(float64, backend):
    particle = NETWORK | {"learning_rate": 0.02}
    settings = {"epochs": 4, "metric": "auroc", "backend": backend, "seed": 3, "scale": False}
    [trial] = swarm.evaluate([particle], labelled(), None, folds=3, **settings)
    data, folds = cross_validation(labelled(), 3, 3)
    splits = [[by_hand(data, places) for places in members(data, fold)] for fold in folds]
    alone = [swarm.evaluate([particle], *split, **settings)[0] for split in splits]
    for ours, theirs in zip(trial.folds, alone, strict=True):
        assert ours.val_losses == pytest.approx(theirs.val_losses, rel=1e-10)
        assert ours.val_metrics == pytest.approx(theirs.val_metrics, rel=1e-10)
        assert ours.best_epoch == theirs.best_epoch
    weights = {
        "val_loss": [held_out.arrays.weight.sum() for _, held_out in splits],
        "val_metric": [len(held_out) for _, held_out in splits],
    }
    for name in weights:
        mean = np.average([getattr(each, name) for each in alone], weights=weights[name])
        assert getattr(trial, name) == pytest.approx(mean, rel=1e-10)
    np.testing.assert_allclose(trial.predict(data), alone[-1].predict(data), atol=1e-10)


@on_both_backends
def test_no_fold_of_windows_learns_from_its_validation_targets(backend):
    x = np.random.default_rng(0).normal(size=(200, 2))

    def folds(y):
        data = swarm.Sequences.windows(x, y, length=8, stride=3)
        return swarm.evaluate([NETWORK], data, None, folds=3, epochs=2, backend=backend)[0].folds

    middle = (np.arange(200) >= 66) & (np.arange(200) < 137)  # The rows of windows 22 to 43.
    plain, spoiled = folds(x[:, 0]), folds(x[:, 0] + 100 * middle)
    is_same = [a.train_losses == b.train_losses for a, b in zip(plain, spoiled, strict=True)]
    assert is_same == [False, True, False]
    assert spoiled[1].val_loss > 100 * plain[1].val_loss


@on_both_backends
@pytest.mark.filterwarnings("ignore:seed=3 is ignored")
def test_a_search_over_folds_halves_by_its_metric_and_resumes(tmp_path, backend):
    def tune(workdir, generations, **changes):
        settings = {"folds": 3, "metric": "auroc", "halving": True, "seed": 3, "backend": backend}
        settings |= {"particles": 6, "generations": generations, "epochs": 9, "method": "random"}
        space = NETWORK | {"learning_rate": (1e-5, 3e-2)}
        return swarm.tune(space, labelled(), None, workdir, **settings | changes)

    whole = tune(None, 2)
    table, first = whole.table, whole.trials[:6]
    assert whole.best.val_metric == table.val_metric[table.status == "ok"].max()
    assert "pruned" in set(table.status[6:])
    for trial in whole.trials[6:]:
        for k, fold in enumerate(trial.folds):
            # Of seven trials, four pass a rung in each of three folds.
            trails = [
                max(fold.val_metrics[:rung])
                < sorted(max(t.folds[k].val_metrics[:rung]) for t in first)[-4]
                for rung in (1, 3)
            ]
            assert fold.epochs == (1 if trails[0] else 3 if trails[1] else 9)

    tune(tmp_path, 1)
    resumed = tune(tmp_path, 2)
    assert resumed.table.drop(columns="seconds").equals(table.drop(columns="seconds"))
    np.testing.assert_array_equal(*(s.model.predict(labelled()) for s in (resumed, whole)))
    with pytest.raises(LiquidJaxError, match="differs in: folds"):
        tune(tmp_path, 2, folds=4)

    [again] = swarm.evaluate(
        [whole.best.hyperparameters], labelled(), None, folds=3, metric="auroc", epochs=9, seed=3
    )
    assert again.val_loss == pytest.approx(whole.best.val_loss, rel=1e-4)


def test_after_folds_the_model_is_trained_on_everything():
    train, space = task()[0], NETWORK | {"learning_rate": (0.03, 0.3), "anneal": 0.5}
    result = swarm.tune(
        space, train, None, folds=3, particles=3, generations=1, epochs=12, ensemble=2
    )
    for network in result.model.networks:
        trial = result.trials[network.trial]
        assert network.epochs == round(np.mean([fold.best_epoch for fold in trial.folds]))
        [whole] = swarm.evaluate([trial.hyperparameters], train, train, epochs=12, patience=12)
        alone = swarm.Model(networks=(network,))
        assert alone.score(train) == pytest.approx(whole.val_losses[network.epochs - 1], rel=1e-4)


def test_without_validation_the_last_epoch_is_kept():
    train, particle = task()[0], NETWORK | {"learning_rate": 0.01}
    [blind] = swarm.evaluate([particle], train, None, epochs=3, patience=1)
    [seeing] = swarm.evaluate([particle], train, train, epochs=3)
    assert (blind.status, blind.val_loss, blind.best_epoch, seeing.best_epoch) == ("ok", None, 3, 3)
    np.testing.assert_allclose(blind.predict(train), seeing.predict(train), atol=1e-5)


def test_folds_of_ones_own_are_scored_on_their_validation_sequences():
    x = np.random.default_rng(0).normal(size=(60, 5, 2))
    folds = [swarm.Fold(range(20), range(20, 40)), swarm.Fold(range(40), range(40, 60))]
    [trial] = swarm.evaluate([NETWORK], swarm.Sequences(x, x), None, epochs=2, folds=folds)
    for own, fold in zip(trial.folds, folds, strict=True):
        held_out = swarm.Sequences(x[fold.validation], x[fold.validation])
        assert own.score(held_out) == pytest.approx(own.val_loss, rel=1e-4)


SHORT = swarm.Sequences.windows(np.ones((12, 2)), np.ones(12), length=8, stride=1)


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        (task(), {"folds": 3}, "Give None"),
        ((task()[0], None), {"folds": 1}, "folds"),
        ((task()[0], None), {"folds": 65}, "too few"),
        ((SHORT, None), {"folds": 2}, "too few"),
        ((task()[0], None), {"folds": []}, "empty"),
        (task(), {"folds": [(range(9), range(9))]}, "swarm.Fold"),
        (task(), {"folds": [swarm.Fold(range(9), range(65))]}, "within"),
        ((SHORT, None), {"folds": [swarm.Fold(range(3), range(2, 5))]}, "own validation"),
        ((SHORT, None), {"folds": [swarm.Fold(range(3, 6), range(2))]}, "own validation"),
        ((labelled(), None), {"metric": "auroc"}, "Give some, or folds"),
        ((labelled(), None), {"metric": "auroc", "folds": 40}, "two classes"),
    ],
)
def test_mistakes_are_named(data, settings, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        swarm.evaluate([NETWORK], *data, **settings)
