import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from liquidjax import LiquidJaxError, LiquidJaxWarning, cfc, swarm
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.trainer import Job, Trainer
from tests.swarm.common import particle_of

BASE = {"hidden_size": 12, "backbone_depth": 2, "learning_rate": 1e-2, "batch_size": 10}
CHANGES = {
    "learning_rate": 3e-3,
    "hidden_size": 13,
    "backbone_depth": 1,
    "tau_min": 0.4,
    "tau_max": 5.0,
    "dropout": 0.3,
    "gradient_clip": 10.0,
    "batch_size": 11,
    "seed": 1,
    "weight_decay": 0.5,
    "momentum": 0.5,
    "epsilon": 1e-2,
}
SWARM = [BASE, BASE, *(BASE | {name: value} for name, value in CHANGES.items())]


def arrays(seed, count=40):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 8, 2))
    y = np.tanh(x[..., :1].cumsum(axis=1)) + rng.normal(size=(count, 8, 1))
    return x, y, rng.exponential(size=(count, 8))


TRAIN, VALIDATION = swarm.Sequences(*arrays(0)), swarm.Sequences(*arrays(1))


def test_every_hyperparameter_changes_the_result():
    base, twin, *changed = swarm.evaluate(SWARM, TRAIN, VALIDATION, epochs=3, layout="single")
    assert twin.val_loss == pytest.approx(base.val_loss, rel=1e-6)
    for name, trial in zip(CHANGES, changed, strict=True):
        assert trial.val_loss != pytest.approx(base.val_loss, rel=1e-5), name


def test_stopping_keeps_the_best_epochs_weights():
    trials = swarm.evaluate(
        SWARM, TRAIN, VALIDATION, epochs=200, patience=3, layout="single", scale=False
    )
    assert len({trial.epochs for trial in trials}) > 1
    for trial in trials:
        assert trial.best_epoch == np.argmin(trial.val_losses) + 1 == trial.epochs - 3

    trial, (x, y, dt) = trials[3], arrays(1)
    hidden, _ = jax.vmap(lambda x, dt: cfc.unroll(trial.spec, trial.params, x, dt=dt))(x, dt)
    loss = np.mean((cfc.readout(trial.spec, trial.params, hidden) - y) ** 2)
    assert loss == pytest.approx(trial.val_loss, rel=1e-5)


def test_shapes_already_seen_compile_nothing():
    swarm.evaluate(SWARM, TRAIN, VALIDATION, epochs=1, layout="single")
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    # Batches of 9 to 16 share a tile on any device.
    others = [p | {"hidden_size": 3 + i, "batch_size": 9 + i % 8} for i, p in enumerate(SWARM)]
    swarm.evaluate(others, TRAIN, VALIDATION, epochs=2, seed=5, layout="single")
    assert events == []
    jax.jit(lambda x: x + 1)(1)
    assert any("backend_compile" in name for name in events)


@dataclasses.dataclass(frozen=True)
class Offset:
    """Not a CfC: learns what to add to a frozen linear map."""

    def init(self, key, settings):
        return {"nested": (jnp.zeros((2, 1)), jnp.zeros(()) + settings)}

    def loss(self, params, frozen, settings, batch, keys):
        offset, bias = params["nested"]
        errors = (batch.x @ (frozen["kernel"] + offset) + bias - batch.y)[..., 0]
        return (batch.weight * errors**2).sum(), None


def test_the_loop_trains_any_pytree_beside_frozen_weights():
    x = np.random.default_rng(0).normal(size=(64, 4, 2))
    data = swarm.Sequences(x, x @ [[2.0], [-1.0]] + 0.5)
    members = [
        particle_of(learning_rate=0.05, batch_size=size, weight_decay=0).member(bias)
        for size, bias in ((8, 0.0), (13, 1.0))
    ]
    trainer = Trainer(data, data, frozen={"kernel": np.ones((2, 1))})
    (histories,) = trainer.run([Job(Offset(), 8, members)], Budget(epochs=80, patience=80))
    for history in histories:
        offset, bias = history.params["nested"]
        np.testing.assert_allclose(offset, [[1], [-2]], atol=1e-3)
        assert bias == pytest.approx(0.5, abs=1e-3)


def test_time_constants_far_below_dt_get_a_warning():
    x, y, dt = arrays(0)
    slow = swarm.Sequences(x, y, 1000 * dt)
    with pytest.warns(LiquidJaxWarning, match="tau_max"):
        swarm.evaluate(SWARM, slow, VALIDATION, epochs=1, layout="single")


@pytest.mark.parametrize(
    ("particle", "options", "cause"),
    [
        ({"hiden_size": 4}, {}, "Did you mean 'hidden_size'"),
        ({"batch_size": 0}, {}, "batch_size"),
        ({"hidden_size": 4.5}, {}, "whole number"),
        ({"learning_rate": float("nan")}, {}, "learning_rate"),
        ({}, {"layout": "stacked"}, "auto, single, grouped"),
        ({}, {"epochs": 0}, "epochs"),
        ({}, {"optimizer": "lion"}, "adamw, adam, sgd, hn_adam, bge_adam"),
        ({}, {"monitor": True}, "optim.Monitor"),
    ],
)
def test_mistakes_are_named(particle, options, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        swarm.evaluate([particle], TRAIN, VALIDATION, **options)
