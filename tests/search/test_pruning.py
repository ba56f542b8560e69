import numpy as np
import pytest

from liquidjax.search import pruning
from liquidjax.search.pruning import Curve


@pytest.mark.parametrize(
    ("epochs", "rungs"), [(1, []), (2, [1]), (4, [1, 2]), (15, [2, 5]), (27, [3, 9])]
)
def test_the_rungs_are_at_a_ninth_and_a_third(epochs, rungs):
    assert pruning.rungs(epochs) == rungs


def test_a_third_of_alike_trials_pass_each_rung():
    rng, curves = np.random.default_rng(0), []
    for _ in range(1500):
        losses = np.repeat(rng.random(3) - [0, 1, 2], [3, 6, 18])
        limits = pruning.halving_limits(curves[-200:], 27) or [np.inf] * 27
        failed = np.flatnonzero(losses > limits)
        curves.append(
            Curve("pruned", losses[: failed[0] + 1]) if len(failed) else Curve("ok", losses)
        )
    lengths = np.array([len(curve.losses) for curve in curves])
    assert set(lengths) == {3, 9, 27}
    assert np.mean(lengths > 3) == pytest.approx(1 / 3, abs=0.03)
    assert np.mean(lengths > 9) == pytest.approx(1 / 9, abs=0.03)


def test_each_of_several_folds_lets_more_through():
    curves = [Curve("ok", [loss] * 3) for loss in range(1, 12)]
    assert [pruning.halving_limits(curves, 3, folds)[0] for folds in (1, 2, 4)] == [4, 6, 9]


def test_trials_that_diverged_or_never_ran_stop_nobody():
    failed = [Curve("diverged", [None]), Curve("too_large", [])] * 4
    assert pruning.limits(failed, 9, median=True, halving=True) == ()


def test_both_rules_together_take_the_lower_limit():
    curves = [Curve("ok", [loss] * 9) for loss in (1, 2, 3, 4, 5)]
    inf = np.inf
    assert pruning.limits(curves, 9, False, True) == (2, inf, 2, *[inf] * 6)
    assert pruning.limits(curves, 9, True, True) == (2, inf, 2, 3, 3, 3, 3, 3, inf)
