"""Sequences of unlike lengths, and inputs with gaps."""

import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats

from liquidjax import swarm
from liquidjax.swarm.data import buckets
from liquidjax.swarm.data.buckets import Buckets
from liquidjax.swarm.data.encoding import Encoding
from tests.swarm.common import NETWORK, on_both_backends

FAST = NETWORK | {"learning_rate": 0.02, "dropout": 0.2, "batch_size": 11}


def both_ways(seed, by_step, longest):
    """The same sequences as lists, and padded under a mask. One is far longer than the others."""
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([longest, *rng.integers(1, 7, 29)])
    x, dt = rng.normal(size=(30, longest, 2)), rng.exponential(size=(30, longest))
    y = np.tanh(x[..., :1]) if by_step else x[:, 0, :1]
    mask = np.arange(longest) < lengths[:, None]

    def cut(array):
        return [own[:length] for own, length in zip(array, lengths, strict=True)]

    ragged = swarm.Sequences(cut(x), cut(y) if by_step else y, cut(dt))
    return ragged, swarm.Sequences(x, y, dt, mask), mask


def error(outputs, y):
    return np.abs(outputs - y).mean()


@on_both_backends
@pytest.mark.parametrize(
    ("by_step", "pooling", "longest"), [(True, "last", 300), (False, "mean", 40)]
)
def test_ragged_sequences_train_and_predict_as_padded_ones(
    float64, backend, by_step, pooling, longest
):
    (train, padded_train, _), (validation, padded, mask) = (
        both_ways(s, by_step, longest) for s in (0, 1)
    )
    assert len(train.arrays.steps) == 6  # The long one pads no other.
    particle = FAST | {"pooling": pooling}
    settings = {"epochs": 2, "metric": error, "maximize": False}
    [ours] = swarm.evaluate([particle], train, validation, backend=backend, **settings)
    [theirs] = swarm.evaluate([particle], padded_train, padded, **settings)
    for curve in ("train_losses", "val_losses", "val_metrics"):
        assert getattr(ours, curve) == pytest.approx(getattr(theirs, curve), rel=1e-8)
    expected = theirs.predict(padded)
    np.testing.assert_allclose(
        ours.predict(validation), expected[mask] if by_step else expected, atol=1e-8
    )
    assert ours.score(validation, error) == pytest.approx(ours.val_metric, rel=1e-8)


@on_both_backends
def test_each_fold_of_ragged_sequences_is_scored_on_its_own(backend):
    data = both_ways(0, True, 40)[0]
    folds = [swarm.Fold(range(15), range(15, 30)), swarm.Fold(range(10, 30), range(10))]
    settings = {"epochs": 1, "metric": error, "maximize": False, "backend": backend}
    [trial] = swarm.evaluate([FAST], data, None, folds=folds, **settings)
    for own, fold in zip(trial.folds, folds, strict=True):
        assert own.val_metric == pytest.approx(own.score(data[fold.validation], error), rel=1e-4)


def of_lengths(lengths, steps=None):
    """Ragged sequences, or with `steps` padded ones under a mask."""
    if steps is None:
        return swarm.Sequences([np.ones((n, 1)) for n in lengths], np.ones(len(lengths))).arrays
    mask = np.arange(steps) < np.array(lengths)[:, None]
    mask[:, 1] = False  # A hidden step before the last visible one is no padding.
    return swarm.Sequences(np.ones((*mask.shape, 1)), np.ones(len(mask)), mask=mask).arrays


@pytest.mark.parametrize(
    ("arrays", "most", "lengths"),
    [
        (of_lengths([64] * 500, 64), 3, None),
        (of_lengths([16] * 500, 64), 3, (16,)),
        (of_lengths([0, 15] * 250, 64), 1, (16,)),
        (of_lengths([16] * 30, 64), 3, None),  # Too little would be saved to compile for.
        (of_lengths([64, 8, 8, 8, 8] * 400, 64), 3, (8, 64)),
        (of_lengths([64, 64, 64, 8, 8, 8, 8] * 300), 3, (8, 64)),
        (of_lengths([64, 64, 64, 8, 8, 8, 8] * 300), 1, None),
    ],
)
def test_buckets_are_as_few_as_pay(arrays, most, lengths):
    found = Buckets.of(arrays, most)
    assert (found and found.lengths) == lengths


def test_a_batch_is_sorted_into_tiles_that_members_agree_on():
    cut = Buckets(np.array([1, 9, 4, 2, 8, 3, 5], np.int32), (2, 4, 9))
    order = cut.in_order(np.array([0, 1, 2, 3, 4, 5, 6]), batch_size=4)
    assert order.tolist() == [1, 2, 3, 0, 4, 6, 5]
    tiles, live = np.array([[3, 0], [2, 1]]), np.array([[True, True], [True, False]])
    assert [int(cut.holding(*own)) for own in zip(tiles, live, strict=True)] == [0, 1]
    assert jax.vmap(jax.device_put(cut).holding, out_axes=None)(tiles, live) == 1


@pytest.mark.parametrize(("by_step", "is_ragged"), [(True, False), (False, True)])
def test_buckets_change_no_result(float64, monkeypatch, by_step, is_ragged):
    def sequences(seed):
        rng = np.random.default_rng(seed)
        lengths = rng.permutation([7] * 9 + [2] * 50 + [40 if is_ragged else 0])
        x, dt = rng.normal(size=(60, 40, 2)), rng.exponential(size=(60, 40))
        mask = (np.arange(40) < lengths[:, None]) & (rng.random((60, 40)) < 0.8)
        y = np.tanh(x[..., :1]) if by_step else x[:, 0, :1]
        if not is_ragged:
            return swarm.Sequences(x[:, :12], y[:, :12], dt[:, :12], mask[:, :12])
        # Each ends in a hidden step, which its bucket need not hold.
        x, dt, mask = ([a[: n + 1] for a, n in zip(b, lengths, strict=True)] for b in (x, dt, mask))
        return swarm.Sequences(x, y, dt, mask)

    data, cuts, choose = (sequences(0), sequences(1)), [], Buckets.of
    particles = [FAST | {"pooling": "mean", "batch_size": size} for size in (37, 60)]
    settings = {"epochs": 2, "metric": error, "maximize": False}
    whole = swarm.evaluate(particles, *data, **settings)
    monkeypatch.setattr(buckets, "_LEAST_STEPS", 1)
    monkeypatch.setattr(Buckets, "of", lambda own, _: cuts.append(choose(own, 2)) or cuts[-1])
    cut = swarm.evaluate(particles, *data, layout="single", **settings)
    assert [len(own.lengths) for own in cuts] == [2, 2]
    for ours, theirs in zip(cut, whole, strict=True):
        assert ours.work == theirs.work
        for curve in ("train_losses", "val_losses", "val_metrics"):
            assert getattr(ours, curve) == pytest.approx(getattr(theirs, curve), rel=1e-10)


def test_a_gappy_channels_features_are_what_pandas_computes(float64):
    rng = np.random.default_rng(0)
    x, dt = rng.normal(size=(50, 9, 2)), rng.uniform(0.5, 2, (50, 9))
    x[rng.random((50, 9)) < 0.5, 1] = np.nan
    data = swarm.Sequences(x, x[:, 0, 0], dt)
    encoding = Encoding.fit(data, scale=False)
    found = encoding.encoded(data)[0].arrays.x.reshape(50, 9, -1)
    horizon = np.median(dt.sum(axis=1)) / 6
    for own, (complete, gappy), times in zip(
        found, x.swapaxes(1, 2), dt.cumsum(axis=1), strict=True
    ):
        read = pd.Series(gappy)
        last, so_far = read.ffill(), read.expanding()
        age = times - pd.Series(times).where(read.notna()).ffill()
        expected = [last, complete, read.notna(), np.exp(-age / horizon), last.notna()]
        expected += [np.log1p(so_far.count()) / 2, so_far.mean(), so_far.std(ddof=0)]
        expected += [last.abs(), so_far.mean().abs()]
        np.testing.assert_allclose(own, np.nan_to_num(np.array(expected, float).T), atol=1e-6)


def test_for_classes_a_gappy_channel_is_read_by_rank():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 1.5, (2000, 1, 1))
    x[::10] = np.nan
    data = swarm.Sequences.classes(x, np.arange(2000) % 2)
    is_read = ~np.isnan(x.ravel())
    found = Encoding.fit(data, scale=True).encoded(data)[0].arrays.x[is_read, 0]
    expected = scipy.stats.norm.ppf(scipy.stats.rankdata(x.ravel()[is_read]) / 1801)
    assert np.abs(found - expected)[np.abs(expected) < 2.5].max() < 0.1


@pytest.mark.parametrize("cell", ["cfc", "grud"])
def test_gaps_are_filled_from_the_past_alike_in_predict_unroll_and_step(cell, tmp_path):
    rng = np.random.default_rng(0)
    x = 50 + rng.normal(size=(200, 8, 2)).cumsum(axis=1)
    y = x[..., :1].copy()
    x[..., 0][rng.random((200, 8)) < 0.4] = np.nan
    particle = {"cell": cell, "hidden_size": 16, "learning_rate": 0.02}
    swarm.evaluate([particle], *swarm.Sequences(x, y).split(), epochs=20)[0].save(tmp_path)
    model = swarm.load(tmp_path).model
    carried = pd.DataFrame(x[..., 0]).ffill(axis=1).fillna(50).to_numpy()
    assert np.mean((model.predict(x) - y) ** 2) < 1.3 * np.mean((carried - y[..., 0]) ** 2)

    x[0, 3, 1] = np.nan  # Training had no gap in this channel.
    first, state = model.unroll(model.start(), x[0, :3])
    for row, expected in zip(x[0, 3:], model.predict(x)[0, 3:], strict=True):
        outputs, state = model.step(state, row)
        np.testing.assert_allclose(outputs, expected, rtol=1e-5)
    np.testing.assert_allclose(first, model.predict(x)[0, :3], rtol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of peak memory")
@pytest.mark.parametrize("cell", ["cfc", "gru"])
def test_one_long_validation_series_takes_little_memory(cell):
    code = f"""if True:
        import resource, numpy as np
        from liquidjax import swarm
        x = np.random.default_rng(0).normal(size=(120_000, 2))
        train = swarm.Sequences.windows(x[:2000], x[:2000, 0])
        for rows in (5000, 120_000):
            validation = swarm.Sequences(x[None, :rows], x[None, :rows, :1])
            particle = {{"cell": "{cell}", "hidden_size": 128}}
            [trial] = swarm.evaluate([particle], train, validation, epochs=1, memory_mb=200)
            assert abs(trial.score(validation) / trial.val_loss - 1) < 1e-3
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000)
    """
    short, long = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert long - short < 100
