import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, swarm
from liquidjax.swarm import Sequences


def test_windows_copy_nothing():
    x, y = np.ones((100, 3), np.float32), np.ones((100, 1), np.float32)
    arrays = Sequences.windows(x, y, length=32, stride=28, burn_in=4).arrays
    assert np.shares_memory(arrays.x, x)
    assert np.shares_memory(arrays.y, y)


@pytest.mark.parametrize(("rows", "length", "burn_in"), [(100, 32, 4), (88, 32, 4), (9, 1, 0)])
def test_windows_score_each_row_after_the_burn_in_once(rows, length, burn_in):
    values = np.arange(rows, dtype=float)
    windows = Sequences.windows(values[:, None], values, length, burn_in=burn_in)
    gather = jax.jit(type(windows.arrays).gather)
    batch = jax.device_get(
        gather(windows.arrays, np.arange(len(windows)), np.ones(len(windows), bool))
    )
    assert sorted(batch.y[batch.weight > 0, 0].tolist()) == list(range(burn_in, rows))
    assert np.all(np.diff(batch.x[..., 0], axis=0) == 1)


@pytest.mark.parametrize(("stride", "burn_in"), [(None, 4), (3, 0)])
def test_windows_are_split_by_time_and_share_no_target(stride, burn_in):
    values = np.arange(500.0)
    train, validation = Sequences.windows(values[:, None], values, 16, stride, burn_in).split(0.2)
    first, last = (
        y[weight > 0] for y, weight in (s.arrays.scored_targets() for s in (train, validation))
    )
    assert 380 < train.arrays.x.max() == first.max() < last.min() < 400 + 16
    assert last.max() == 499


def test_what_is_masked_is_missing():
    values = np.ma.masked_equal([[1.0, -999], [3, 4]], -999)
    data = Sequences(values[..., None], values[..., None])
    np.testing.assert_array_equal(data.arrays.x.ravel(), [1, np.nan, 3, 4])
    assert data.targets().ravel().tolist() == [1, 3, 4]
    assert len(Sequences.classes(np.ones((2, 2, 1)), values.astype(int)).targets()) == 3
    assert np.isnan(Sequences([values[0], values[1, :1]], [0, 1]).arrays.x[1])


def test_frames_are_matched_by_their_names_and_their_index():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["flow", "heat"])
    train, swapped = (Sequences.windows(own, x.flow[::-1], 8) for own in (x, x[["heat", "flow"]]))
    np.testing.assert_array_equal(train.targets()[:, 0], x.flow)
    [trial] = swarm.evaluate([{"hidden_size": 8}], train, swapped, epochs=1)
    assert trial.score(train) == pytest.approx(trial.val_loss, rel=1e-5)
    found, _ = trial.model.unroll(trial.model.start(), x[["heat", "flow"]])
    np.testing.assert_allclose(found, trial.predict(x.to_numpy()[None])[0], atol=1e-5)
    with pytest.raises(LiquidJaxError, match="differ in their index, and only one has 199, 0"):
        Sequences.windows(x[1:], x.flow[:-1], 8)


def test_lists_of_frames_are_matched_likewise_and_a_first_gap_may_be_blank():
    frames = [pd.DataFrame({"a": np.arange(n), "b": -np.arange(n)}) for n in (3, 2)]
    y = [frames[0][::-1], frames[1][["b", "a"]]]
    data = Sequences(frames, y, [frame.a.diff() for frame in frames])
    np.testing.assert_array_equal(data.targets(), data.arrays.x)
    assert data.arrays.dt.tolist() == [0, 1, 1, 0, 1]


def test_one_number_or_one_word_for_each_sequence_is_a_target():
    assert Sequences(X, np.arange(4)).targets().tolist() == [[0], [1], [2], [3]]
    assert Sequences.classes(X, ["b", "aa", "b", "c"]).targets().argmax(1).tolist() == [1, 0, 1, 2]
    assert Sequences.classes(X, ["a", "b", np.nan, "a"]).targets().shape == (3, 2)
    assert Sequences.classes(X, np.array([0, 2, 0, 2], object)).output_size == 3


X, Y = np.ones((4, 5, 2)), np.ones((4, 5, 1))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Sequences(X[0], Y), r"\[n, time, features\]"),
        (lambda: Sequences(X, Y[:3]), r"\[4, 5, outputs\]"),
        (lambda: Sequences(X * np.inf, Y), "x is infinite"),
        (lambda: Sequences(X, Y * np.inf), "y is infinite"),
        (lambda: Sequences(X, Y, dt=-np.ones((4, 5))), "dt is negative"),
        (lambda: Sequences(X * 1j, Y), "complex"),
        (lambda: Sequences(X, Y, dt=np.ones((4, 5), "M8[s]")), "dates"),
        (lambda: Sequences.multilabel(X, 2 * Y), "0 or 1"),
        (lambda: Sequences(X[:1], Y[:1]).split(), "too few"),
        (lambda: Sequences(X, Y, dt=np.ones(5)), r"dt must have shape \(4, 5\)"),
        (lambda: Sequences(X, Y, mask=np.zeros((4, 5))), "No target"),
        (lambda: Sequences.windows(X[0], Y[0], length=8), "needs 8 rows"),
        (lambda: Sequences.windows(X[0], Y[0], length=2, burn_in=2), "burn_in"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        make()


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_huge_labels_are_refused_within_4_gb():
    code = """if True:
        import resource, numpy as np, liquidjax
        Sequences = liquidjax.swarm.Sequences
        resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
        for label, count in [(10**9, None), (1e300, None), (1, 10**9), (99_999, None)]:
            try:
                Sequences.classes(np.ones((20_000, 1, 1)), np.full(20_000, label), count=count)
            except liquidjax.LiquidJaxError as error:
                print(error)
    """
    said = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    causes = ["at most 100,000 classes"] * 2 + ["below 100001", "8.0 GB as one-hot rows"]
    assert all(cause in line for cause, line in zip(causes, said, strict=True))
