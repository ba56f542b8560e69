import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

from liquidjax import LiquidJaxWarning, optim, swarm
from liquidjax.optim.optimizers import OPTIMIZERS
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.training.group import draw_epoch
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.monitoring import LOOK_AHEAD, MonitorOptions
from liquidjax.swarm.training.plan import Plan
from liquidjax.swarm.training.trainer import Job, Progress, Trainer
from tests.swarm.common import NETWORK, arrays, particle_of, task

PLAN = Plan.for_this_machine


def train(changes, data=None, epochs=60, **options):
    particles = [NETWORK | change for change in changes]
    return swarm.evaluate(particles, *(data or task()), epochs=epochs, patience=epochs, **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_each_optimizer_trains_a_cfc_in_good_health(optimizer):
    rate = {"sgd": 0.05, "hn_adam": 1e-3}.get(optimizer, 3e-3)
    (trial,) = train([{"learning_rate": rate}], optimizer=optimizer)
    assert trial.val_loss < 0.05 * arrays(1)[1].var()
    assert set(trial.health) <= {"plateaued"}
    assert trial.convergence.loss < 0.1 * trial.convergence.first_loss


def test_noise_that_cannot_be_learned_raises_no_flag_but_a_plateau():
    rng = np.random.default_rng(0)
    returns = task(lambda y: 0.05 * y + rng.standard_t(4, y.shape) / np.sqrt(2))
    changes = [
        {"learning_rate": rate, "batch_size": size, "seed": size, "dropout": 0.2}
        for rate in (3e-4, 3e-3, 1e-2)
        for size in (9, 16, 32, 50, 64)
    ]
    trials = train(changes, returns, epochs=50)
    assert all(0.7 < trial.val_loss < 1.4 for trial in trials)
    assert {flag for trial in trials for flag in trial.health} == {"plateaued"}


def test_each_flag_is_raised_by_a_run_made_to_fail_in_that_way():
    broken, stuck = train([{"learning_rate": 1e30}, {"learning_rate": 1e-12}])
    assert (broken.status, broken.health[0]) == ("diverged", "non_finite")
    json.dumps(broken.convergence.to_json(), allow_nan=False)
    assert stuck.health == ["plateaued"]

    (unscaled,) = train([{}], task(lambda y: 1e3 * y), epochs=2, scale=False)
    assert unscaled.health == ["exploding"]

    blank = swarm.Sequences(np.zeros((64, 8, 2)), np.full((64, 8, 1), 1e-12))
    (starved,) = train([{}], [blank, blank], epochs=1, scale=False)
    assert starved.health == ["vanishing"]

    # Plain gradient descent, with steps too long for the valley that it is in.
    descent = {"learning_rate": 1.5, "momentum": 0.0, "batch_size": 64}
    bouncing, calm = train(
        [descent, descent | {"learning_rate": 0.02}], optimizer="sgd", epochs=200
    )
    assert "oscillating" in bouncing.health
    assert calm.health == []


def test_a_plateau_is_not_reported_while_noisy_batches_hide_steady_progress():
    rng = np.random.default_rng(0)
    noisy = task(lambda y: y + rng.normal(size=y.shape))
    changes = [{"learning_rate": rate, "batch_size": 9} for rate in (1e-4, 1e-7)]
    slow, crawling = train(changes, noisy, epochs=20)
    for trial in (slow, crawling):
        assert (trial.best_epoch, trial.convergence.trend) == (20, "flat")
    assert (slow.health, crawling.health) == ([], ["plateaued"])


def test_a_users_thresholds_decide_and_a_setting_without_effect_gets_a_warning():
    touchy = optim.Monitor(20, ("loss", "gradient_norm"), optim.Thresholds(exploding=1e-3))
    with pytest.warns(LiquidJaxWarning, match="sgd has no weight_decay"):
        (trial,) = train([{"weight_decay": 0.1}], epochs=10, monitor=touchy, optimizer="sgd")
    assert "exploding" in trial.health
    assert trial.convergence.metrics["loss"]["samples"] == 20


def test_progress_counts_how_the_members_stand(monkeypatch):
    monkeypatch.setattr("liquidjax.machine.lanes_per_device", lambda: 1)
    particles = [particle_of(**NETWORK, learning_rate=rate) for rate in (1e-3, 1e30, 1e-30)]
    seen = []
    Swarm(*task(), PLAN()).evaluate(particles, Budget(3, 1), seen.append)
    assert seen[0].healthy + seen[0].stopped + seen[0].diverged >= 1
    assert seen[-1] == Progress(1, compiling=False, healthy=1, stopped=1, diverged=1, flagged=0)


def test_watching_everything_changes_nothing_and_writes_each_line():
    budget = Budget(8, 8)
    particle, lines = particle_of(**NETWORK | {"dropout": 0.1, "batch_size": 12}), []
    watch = MonitorOptions(
        monitor=optim.Monitor(), log_frequency=10, write=lines.append, sensitivity_every=20
    )
    plain, watched = (
        Swarm(*task(), PLAN(), monitor=w).evaluate([particle], budget)[0] for w in (None, watch)
    )
    assert watched.val_losses == plain.val_losses
    assert [line.split(" | ")[0] for line in lines] == [f"step {n}" for n in (10, 20, 30, 40)]

    metrics = watched.convergence.metrics
    parts = [metrics[name]["current"] for name in metrics if name.startswith("gradient_norm/")]
    assert np.linalg.norm(parts) == pytest.approx(metrics["gradient_norm"]["current"], rel=1e-5)
    assert metrics["learning_rate"]["mean"] == 1e-3
    first, *_ = watched.sensitivity.dimensions
    assert (first.name, first.samples, plain.sensitivity) == ("learning_rate", 2, None)
    assert first.sensitivity < 0


@dataclasses.dataclass(frozen=True)
class Level:
    """Not a CfC: one number, fitted to every target."""

    def init(self, key, settings):
        return {"level": jnp.ones(1)}

    def loss(self, params, frozen, settings, batch, keys):
        return (batch.weight * (params["level"][0] - batch.y[..., 0]) ** 2).sum(), None


def test_the_loop_counts_its_work_and_twins_look_ahead_from_the_step_that_is_due(float64):
    x, y = arrays(0)
    weight = np.random.default_rng(0).integers(0, 3, y.shape[:2]).astype(float)
    data = swarm.Sequences(x, y, weight=weight)
    values = {"learning_rate": 0.01, "momentum": 0.8}
    members = [
        particle_of(**values, batch_size=n, gradient_clip=1e3).member(None) for n in (10, 64)
    ]
    (histories,) = Trainer(data, data, monitor=MonitorOptions(sensitivity_every=17)).run(
        [Job(Level(), 8, members, optimizer="sgd")],
        Budget(3, 3),
    )
    counted = [(h.steps, h.sequences, h.positions) for h in histories]
    assert counted == [(steps, 3 * 64, 3 * np.count_nonzero(weight)) for steps in (21, 3)]

    def descend(level, velocity, batches, learning_rate, momentum):
        losses = []
        for batch in batches:
            errors = level - y[batch, :, 0]
            losses.append(np.average(errors**2, weights=weight[batch]))
            velocity = momentum * velocity + np.average(2 * errors, weights=weight[batch])
            level -= learning_rate * velocity
        return level, velocity, losses

    epochs = [np.split(draw_epoch(0, epoch, 64)[1], range(10, 64, 10)) for epoch in range(3)]
    *state, _ = descend(1.0, 0.0, [batch for epoch in epochs for batch in epoch][:17], **values)
    ahead = (2 * epochs[2])[3 : 4 + LOOK_AHEAD]
    for found in histories[0].sensitivity.dimensions:
        low, high = (
            np.mean(descend(*state, ahead, **values | {found.name: found.value + step})[2][1:])
            for step in (-1e-6, 1e-6)
        )
        assert found.derivative == pytest.approx((high - low) / 2e-6, rel=1e-4)
    assert {found.name for found in histories[0].sensitivity.dimensions} == set(values)
