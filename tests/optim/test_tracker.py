import json
import math

import numpy as np
import pytest

from liquidjax import LiquidJaxError, optim

VALUES = {"learning_rate": 0.1, "momentum": 0.9, "weight_decay": 0.0, "layers": 3, "idle": 2.0}


def loss_with(h):
    return (
        50 * h["learning_rate"] ** 2
        - 2 * h["momentum"]
        + 1.4 * h["weight_decay"]
        + h["layers"] / 30
    )


def test_a_known_derivative_is_matched_and_ranked():
    tracker = optim.SensitivityTracker(VALUES)
    for step in range(101):
        tracker.update(step, loss_with)
    found = tracker.report().dimensions
    assert [d.name for d in found[:4]] == ["weight_decay", "learning_rate", "momentum", "layers"]
    assert [d.samples for d in found] == [4] * 5  # At steps 25, 50, 75 and 100.
    assert [d.derivative for d in found] == pytest.approx([1.4, 10, -2, 1 / 30, 0])
    assert [d.sensitivity for d in found] == pytest.approx([0, 1, -0.2, 0.1, 0])
    assert [d.importance for d in found] == pytest.approx(np.array([1.4, 1, 0.2, 0.1, 0]) / 2.7)
    assert [d.advice for d in found] == ["tune with care"] * 3 + ["safe to leave"] * 2
    assert "lower value" in found[0].recommendation
    assert "higher value" in found[2].recommendation


def test_twins_move_momentum_through_its_complement_integers_whole_and_zero_by_adding():
    twins = optim.SensitivityTracker(VALUES).twins()
    ends = [twins[2 * i + side][name] for i, name in enumerate(VALUES) for side in (0, 1)]
    assert ends == pytest.approx([0.099, 0.101, 0.899, 0.901, 0, 0.01, 2, 4, 1.98, 2.02])


def test_a_zero_that_was_typed_as_an_integer_moves_as_a_zero():
    twins = optim.SensitivityTracker({"weight_decay": 0, "momentum": 0}).twins()
    assert (twins[1]["weight_decay"], twins[3]["momentum"]) == (0.01, 0.01)


def test_rounding_is_safe_to_leave_even_with_nothing_to_compare_it_with():
    tracker = optim.SensitivityTracker({"epsilon": 1e-8})
    tracker.record([np.float32(1), np.nextafter(np.float32(1), np.float32(2))])
    (found,) = tracker.report().dimensions
    assert (found.importance, found.advice) == (0, "safe to leave")


def test_the_window_holds_the_latest_of_a_users_own_losses_until_reset():
    tracker = optim.SensitivityTracker({"rate": 2.0}, window=20)
    slopes = np.random.default_rng(0).uniform(1, 2, 50) * (-1) ** np.arange(50)
    for slope in slopes:
        tracker.record([slope * twin["rate"] for twin in tracker.twins()])
    (found,) = tracker.report().dimensions
    latest = 2 * slopes[-20:]
    assert (found.sensitivity, found.spread) == pytest.approx((latest.mean(), latest.std()))
    assert found.advice == "unstable"

    tracker.reset()
    tracker.record([math.nan, math.inf])  # No twin is to blame.
    assert tracker.report().to_json() == {"dimensions": []}
    tracker.record([1.0, math.inf])
    (found,) = json.loads(json.dumps(tracker.report().to_json(), allow_nan=False))["dimensions"]
    assert (found["sensitivity"], found["advice"]) == (None, "unstable")


def test_mistakes_are_named():
    with pytest.raises(LiquidJaxError, match="each of the 10 twins"):
        optim.SensitivityTracker(VALUES).record([1.0])
    with pytest.raises(LiquidJaxError, match="must be a number"):
        optim.SensitivityTracker(VALUES).record([None] * 10)
    with pytest.raises(LiquidJaxError, match="momentum"):
        optim.SensitivityTracker({"momentum": 1.0})
