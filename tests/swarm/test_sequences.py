import jax
import numpy as np
import pytest

from liquidjax import LiquidJaxError
from liquidjax.swarm import Sequences


def test_windows_copy_nothing():
    x, y = np.ones((100, 3), np.float32), np.ones((100, 1), np.float32)
    table = Sequences.windows(x, y, length=32, stride=28, burn_in=4).table
    assert np.shares_memory(table.x, x)
    assert np.shares_memory(table.y, y)


@pytest.mark.parametrize(("rows", "length", "burn_in"), [(100, 32, 4), (88, 32, 4), (9, 1, 0)])
def test_windows_score_each_row_after_the_burn_in_once(rows, length, burn_in):
    values = np.arange(rows, dtype=float)
    windows = Sequences.windows(values[:, None], values, length, burn_in=burn_in)
    batch = jax.device_put(windows.table).gather(
        np.arange(len(windows)), np.ones(len(windows), bool)
    )
    assert sorted(batch.y[batch.weight > 0, 0].tolist()) == list(range(burn_in, rows))
    assert np.all(np.diff(batch.x[..., 0], axis=0) == 1)


X, Y = np.ones((4, 5, 2)), np.ones((4, 5, 1))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Sequences(X[0], Y), r"\[n, time, features\]"),
        (lambda: Sequences(X, Y[:3]), r"\[4, 5, outputs\]"),
        (lambda: Sequences(X * np.nan, Y), "x is not finite"),
        (lambda: Sequences(X, Y * np.inf), "y is not finite"),
        (lambda: Sequences(X, Y, dt=-np.ones((4, 5))), "dt is negative"),
        (lambda: Sequences(X, Y, dt=np.ones(5)), r"dt must have shape \(4, 5\)"),
        (lambda: Sequences(X, Y, mask=np.zeros((4, 5))), "No target"),
        (lambda: Sequences.windows(X[0], Y[0], length=8), "needs 8 rows"),
        (lambda: Sequences.windows(X[0], Y[0], length=2, burn_in=2), "burn_in"),
    ],
)
def test_mistakes_are_named(make, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        make()
