import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

from liquidjax import LiquidJaxError, LiquidJaxWarning, cfc, swarm
from liquidjax.search import Dimension
from liquidjax.swarm.diagnostics.sweeps import Design, experiment
from liquidjax.swarm.training.group import draw_epoch
from tests.swarm.common import NETWORK, arrays, particle_of, quick_jit, task

OPTIMIZER = {"learning_rate": 3e-3, "momentum": 0.9, "weight_decay": 0.05, "epsilon": 1e-3}
SHAPE = ("hidden_size", "backbone_depth", "batch_size")
CENTRE = particle_of(learning_rate=1e-3, hidden_size=40, dropout=0.0, backbone_depth=1)
SPACE = {
    "epsilon": Dimension(1e-10, 1e-4, "log"),
    "dropout": Dimension(0.0, 0.5),
    "momentum": Dimension(0.5, 0.99),
    "hidden_size": Dimension(20, 60, "integer"),
    "learning_rate": Dimension(1e-4, 1e-2, "log"),
}


def formula(p):
    luck = (0.0, 0.01, -0.01)[p["seed"]]
    width = (1 + luck) * (p["hidden_size"] / 40) ** 2
    return 1e5 * p["learning_rate"] ** 2 + width - 0.5 * p["momentum"] + 0.2 * p["dropout"]


def analyse(loss, centre=CENTRE, space=SPACE, points=3):
    result = experiment(
        lambda particles: list(map(loss, particles)), centre, space, Design(3, points, 0.01)
    )
    return result, {d.name: d for d in result.dimensions}


def test_a_known_function_gives_its_derivatives_effects_and_intervals():
    result, found = analyse(formula)
    assert list(found) == list(reversed(SPACE))
    dimensions = result.dimensions
    assert [d.derivative for d in dimensions] == pytest.approx([200, 0.05, -0.5, 0.2, 0])
    assert [d.sensitivity for d in dimensions] == pytest.approx([0.2, 2, -0.05, 0, 0])
    effects = np.array([9.999, 2, 0.245, 0.1, 0])
    total = effects.sum() + 0.02
    assert [d.importance for d in dimensions] == pytest.approx(effects / total)
    assert (result.seed_noise, result.noise_floor) == pytest.approx((0.02, 0.02 / total))
    interval = stats.ttest_1samp([2, 2.02, 1.98], 0).confidence_interval()
    assert found["hidden_size"].interval == pytest.approx(np.array(interval) / total)
    assert [d.advice for d in dimensions] == ["tune with care"] * 4 + ["safe to leave"]
    assert (found["hidden_size"].values, found["hidden_size"].best_value) == ((20, 40, 60), 20)
    assert found["dropout"].values == (0, 0.25, 0.5)
    assert analyse(formula, points=5)[1]["momentum"].values == (0.5, 0.6225, 0.745, 0.9, 0.99)


def test_divergence_and_seeds_that_disagree_are_unstable():
    def loss(p):
        if p["hidden_size"] == 60:
            return None
        return (
            math.nan if p["momentum"] == 0.99 else formula(p) + p["dropout"] * (0, 9, -3)[p["seed"]]
        )

    with pytest.warns(LiquidJaxWarning, match="hidden_size=60 does not fit"):
        result, found = analyse(loss)
    first = json.loads(json.dumps(result.to_json(), allow_nan=False))["dimensions"][0]
    assert (first["name"], first["advice"], first["losses"][-1]) == ("momentum", "unstable", None)
    assert "seeds disagree" in found["dropout"].recommendation
    assert found["hidden_size"].values == (20, 40)
    with pytest.raises(LiquidJaxError, match="diverged on 1 of 3 seeds"):
        analyse(lambda p: math.nan if p["seed"] == 2 else 1.0)


def test_twins_and_sweeps_stay_valid_at_the_limits():
    centre = particle_of(tau_min=1.0, tau_max=1.0, momentum=0.0, backbone_depth=1, dropout=0.995)
    space = SPACE | {name: Dimension(0.1, 10.0) for name in ("tau_min", "tau_max")}
    space["backbone_depth"] = Dimension(1, 2, "integer")
    sloped = ("tau_min", "tau_max", "momentum", "backbone_depth", "dropout")
    _, found = analyse(lambda p: sum(p[name] for name in sloped), centre, space)
    assert [found[name].derivative for name in sloped] == pytest.approx([1] * 5)


def test_sensitivity_agrees_with_the_gradient_through_training(float64):
    (x, y), (held_x, held_y), spec = arrays(0), arrays(1), cfc.Spec(2, 16, 1)
    batches = draw_epoch(0, 0, 64)[1].reshape(4, 16)
    first = quick_jit(cfc.init, static_argnums=1)(jax.random.key(0), spec)

    def loss(params, x, y):
        hidden, _ = jax.vmap(lambda x: cfc.unroll(spec, params, x))(x)
        return jnp.mean((cfc.readout(spec, params, hidden) - y) ** 2)

    def trained_loss(h):
        rule = optax.adamw(
            h["learning_rate"], h["momentum"], eps=h["epsilon"], weight_decay=h["weight_decay"]
        )
        tx = optax.chain(optax.clip_by_global_norm(1.0), rule)

        def step(carry, batch):
            updates, state = tx.update(jax.grad(loss)(carry[0], *batch), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        (params, _), _ = jax.lax.scan(step, (first, tx.init(first)), (x[batches], y[batches]))
        return loss(params, held_x, held_y)

    exact = quick_jit(jax.grad(trained_loss))(OPTIMIZER)
    result = swarm.sensitivity(
        NETWORK | OPTIMIZER, *task(), leave_out=SHAPE, epochs=1, seeds=2, scale=False
    )
    found = {d.name: d.derivative for d in result.dimensions if d.name in OPTIMIZER}
    assert found == pytest.approx({name: float(exact[name]) for name in exact}, rel=1e-3)


def test_a_dimension_with_no_effect_is_under_the_noise_floor_and_results_repeat():
    seen = []
    options = {
        "ranges": {"gradient_clip": Dimension(1e2, 1e4, "log"), "dropout": Dimension(0.1, 0.1)},
        "leave_out": ["backbone_depth", "batch_size", "tau_max"],
        "optimizer": "sgd",
        "observe": seen.append,
    }
    particle = NETWORK | {"gradient_clip": 1e3, "learning_rate": 3e-3, "hidden_size": 12}
    result, again = (swarm.sensitivity(particle, *task(), **options) for _ in range(2))
    assert result == again
    found = {d.name: d for d in result.dimensions}
    assert set(found) == {"learning_rate", "momentum", "hidden_size", "tau_min", "gradient_clip"}
    idle, rate = found["gradient_clip"], found["learning_rate"]
    assert (idle.sensitivity, idle.importance, idle.advice) == (0, 0, "safe to leave")
    assert 0 < result.noise_floor < rate.importance <= 1
    assert rate.advice == "tune with care"
    assert (seen[-1].fraction, sum(seen[-1][2:])) == (1, result.trials)


def test_a_rate_that_explodes_counts_as_diverged_and_does_not_dwarf_the_rest():
    options = {
        "ranges": {"learning_rate": Dimension(1e-3, 10.0, "log")},
        "leave_out": [*SHAPE, "tau_min", "tau_max", "epsilon", "weight_decay", "gradient_clip"],
        "epochs": 3,
    }
    rate, *rest = swarm.sensitivity(
        NETWORK | {"learning_rate": 1e-2}, *task(), **options
    ).dimensions
    assert (rate.name, rate.recommendation) == (
        "learning_rate",
        "Unstable: training diverged at 10, and 0.01 did best.",
    )
    assert sum(d.importance for d in rest) > 0.05

    # A network that itself explodes is still told which value would have done better.
    rate = swarm.sensitivity(NETWORK | {"learning_rate": 3.0}, *task(), **options).dimensions
    assert next(d for d in rate if d.name == "learning_rate").best_value == 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"leave_out": ["momentun"]}, "Did you mean 'momentum'"),
        ({"leave_out": "momentum"}, "list of names"),
        ({"ranges": {"dropout": (0, 0.5)}}, "search.Dimension"),
        ({"ranges": {"dropout": Dimension(0, 2)}}, "dropout must be"),
        ({"ranges": {"hidden_size": Dimension(8, 16)}}, "integer"),
        ({"leave_out": None}, "list of names"),
        ({"seeds": 1}, "seeds"),
        ({"change": 0}, "change"),
    ],
)
def test_mistakes_are_named(options, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        swarm.sensitivity(NETWORK, *task(), **options)


def test_without_a_backbone_its_dimensions_are_left_out():
    others = ["learning_rate", "momentum", "weight_decay", "epsilon", "hidden_size", "batch_size"]
    result = swarm.sensitivity(
        NETWORK | {"backbone_depth": 0, "backbone_width": 8},
        *task(),
        leave_out=[*others, "gradient_clip", "tau_min", "tau_max"],
        seeds=2,
        epochs=2,
    )
    assert [dimension.name for dimension in result.dimensions] == ["backbone_depth"]


def test_a_value_at_the_top_of_its_range_is_measured_from_below():
    others = ["learning_rate", "momentum", "weight_decay", "epsilon", "hidden_size", "batch_size"]
    others += ["gradient_clip", "tau_min", "tau_max", "dropout", "backbone_depth"]
    result = swarm.sensitivity(NETWORK | {"anneal": 1.0}, *task(), leave_out=others, epochs=2)
    [annealing] = result.dimensions
    assert annealing.derivative > 0  # So short a training gains from every step that it can take.
