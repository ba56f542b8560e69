import subprocess
import sys

import jax
import numpy as np
import pytest

from liquidjax import LiquidJaxError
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
