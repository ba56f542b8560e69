"""A member's result does not depend on its neighbours or its padding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from liquidjax import cfc, machine, optim, swarm
from liquidjax.swarm.training.group import draw_epoch
from tests.swarm.common import quick_jit

# The plain loop here takes the data as it is. test_units.py holds scaling to these.
NATIVE = {"backend": "native", "scale": False}
SINGLE, GROUPED = (NATIVE | {"layout": way, "backend": "jax"} for way in ("single", "grouped"))
KERNEL = [] if machine.has_accelerator() else [NATIVE]  # The kernel trains on a CPU alone.
NAMES = ("hidden_size", "backbone_depth", "batch_size", "learning_rate", "dropout", "gradient_clip")
MIXED = [
    dict(zip(NAMES, (5, 1, 3, 3e-2, 0.0, 0.1), strict=True), tau_min=0.3, tau_max=0.6),
    dict(zip(NAMES, (19, 3, 11, 1e-2, 0.3, 10.0), strict=True), tau_max=5.0, seed=7, dt_zero=0.4),
    dict(zip(NAMES, (12, 2, 64, 5e-2, 0.1, 0.5), strict=True), momentum=0.7, weight_decay=0.1),
]
MIXED[2] |= {"time_scale": 3.0}
SHRUNK = MIXED[0] | {"anneal": 0.8, "input_l1": 0.5}


def arrays(seed, count, per_step):
    rng = np.random.default_rng(seed)
    x, dt = rng.normal(size=(count, 6, 3)), rng.exponential(size=(count, 6))
    mask = rng.random((count, 6)) < 0.8
    mask[0], dt[::2, 0] = False, 0
    y = np.tanh(x[..., :2].cumsum(axis=1)) if per_step else x[..., :2].mean(axis=1)
    weight = rng.integers(0, 3, y.shape[:-1]).astype(float)
    x[~mask], y[weight == 0] = np.nan, np.nan
    return x, y, dt, mask, weight


def flat(params):
    """`cfc.flatten` in NumPy, which compiles nothing."""
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def squared(outputs, y):
    return jnp.mean((outputs - y) ** 2, axis=-1)


def surprise(logits, y):
    return -jnp.sum(y * jax.nn.log_softmax(logits), axis=-1)


def distance(outputs, y):
    return jnp.sqrt(squared(outputs, y))  # Its gradient is NaN where both are zero.


def loss(spec, params, data, keys, cost):
    x, y, dt, mask, weight = data
    hidden, _ = jax.vmap(lambda x, dt, m, k: cfc.unroll(spec, params, x, dt, m, key=k))(
        x, dt, mask, keys
    )
    weight = weight * (mask if y.ndim == 3 else mask.any(axis=1))
    outputs = cfc.readout(spec, params, hidden if y.ndim == 3 else hidden[:, -1])
    return jnp.sum(weight * cost(outputs, jnp.nan_to_num(y))) / weight.sum(), weight


init, validate = quick_jit(cfc.init, static_argnums=1), quick_jit(loss, static_argnums=(0, 4))
gradient_of = quick_jit(jax.value_and_grad(loss, argnums=1, has_aux=True), static_argnums=(0, 4))

PLAIN = {
    "adamw": lambda h: optax.adamw(
        h["learning_rate"], h["momentum"], weight_decay=h["weight_decay"]
    ),
    "adam": lambda h: optax.adam(h["learning_rate"], h["momentum"]),
    "sgd": lambda h: optax.sgd(h["learning_rate"], h["momentum"]),
    "hn_adam": lambda h: optim.hn_adam(h["learning_rate"], h["momentum"]),
    "bge_adam": lambda h: optim.bge_adam(h["learning_rate"], seed=h["seed"]),
}


def train_alone(trial, train, validation, epochs, optimizer="adamw", cost=squared, decay=1):
    """The network at its true size, under a plain optax loop. Only the draws are shared.

    Returns each epoch's validation loss and weights, and each step's loss and gradient norm.
    """
    spec, settings = trial.spec, trial.hyperparameters
    clip = optax.clip_by_global_norm(settings["gradient_clip"])

    def factor(done):
        cosine = optax.cosine_decay_schedule(1.0, epochs, alpha=1 - settings.get("anneal", 0))
        return decay**done * cosine(done)

    def chain(done):
        rate = settings["learning_rate"] * factor(done)
        return optax.chain(clip, PLAIN[optimizer](settings | {"learning_rate": rate}))

    @quick_jit
    def step(params, state, gradient, done):
        updates, state = chain(done).update(gradient, state, params)
        params = optax.apply_updates(params, updates)
        most = settings["learning_rate"] * factor(done) * settings.get("input_l1", 0)
        kernel = params["input"]["kernel"]
        params["input"]["kernel"] = jnp.sign(kernel) * jnp.maximum(abs(kernel) - most, 0)
        return params, state

    params = init(jax.random.key(settings["seed"]), spec)
    state, history, steps = quick_jit(chain(0).init)(params), [], []
    for epoch in range(epochs):
        salt, order = draw_epoch(settings["seed"], epoch, len(train[0]))
        starts, before = range(0, len(order), settings["batch_size"]), len(steps)
        for start in starts:
            batch = order[start : start + settings["batch_size"]]
            keys = jax.random.wrap_key_data(np.array([[salt, i] for i in batch], np.uint32))
            (value, weight), gradient = gradient_of(
                spec, params, [a[batch] for a in train], keys, cost
            )
            if np.sum(weight) > 0:
                done = epoch + (len(steps) - before) / len(starts)
                params, state = step(params, state, gradient, done)
                steps.append((float(value), np.linalg.norm(flat(gradient))))
        history.append((float(validate(spec, params, validation, None, cost)[0]), params))
    return history, np.array(steps)


def assert_trained_as(trials, history):
    for trial in trials:
        np.testing.assert_allclose(trial.val_losses, [loss for loss, _ in history], rtol=1e-11)
        best = history[trial.best_epoch - 1][1]
        np.testing.assert_allclose(flat(trial.params), flat(best), rtol=0, atol=1e-10)


@pytest.mark.parametrize(("mode", "per_step"), [("tau", True), ("gated", False)])
def test_each_member_equals_its_network_trained_alone(float64, mode, per_step):
    train, validation = arrays(0, 27, per_step), arrays(1, 13, per_step)
    data = swarm.Sequences(*train), swarm.Sequences(*validation)
    particles = [SHRUNK, *MIXED[1:]]
    swarms = [
        swarm.evaluate(particles, *data, mode=mode, epochs=4, **way)
        for way in (SINGLE, GROUPED, *KERNEL)
    ]
    for particle, *trials in zip(particles, *swarms, strict=True):
        history, steps = train_alone(trials[0], train, validation, epochs=4)
        best_loss, best_params = min(history, key=lambda epoch: epoch[0])
        for trial in trials:
            assert trial.spec.hidden_size == particle["hidden_size"]
            assert trial.spec.backbone_depth == particle["backbone_depth"]
            np.testing.assert_allclose(trial.val_losses, [loss for loss, _ in history], rtol=1e-11)
            assert trial.val_loss == pytest.approx(best_loss, rel=1e-11)
            np.testing.assert_allclose(flat(trial.params), flat(best_params), rtol=0, atol=1e-10)
            assert trial.convergence.steps == len(steps)
            for name, values in zip(("loss", "gradient_norm"), steps.T, strict=True):
                seen = trial.convergence.metrics[name]
                expected = values[-1], values.mean(), values.max()
                assert (seen["current"], seen["mean"], seen["maximum"]) == pytest.approx(
                    expected, rel=1e-9
                )


@pytest.mark.filterwarnings("ignore:The optimizer .* has no")
@pytest.mark.parametrize("optimizer", ["adam", "sgd", "hn_adam", "bge_adam"])
def test_every_optimizer_keeps_the_invariant(float64, optimizer):
    train, validation = arrays(0, 27, True), arrays(1, 13, True)
    data = swarm.Sequences(*train), swarm.Sequences(*validation)
    # It is padded in width, and by a layer that only its neighbour has.
    padded = MIXED[0] | {"learning_rate": 3e-3, "momentum": 0.7, "seed": 7}
    particles = [padded, MIXED[2]]
    trials = [
        swarm.evaluate(particles, *data, epochs=3, optimizer=optimizer, **way)[0]
        for way in (SINGLE, *KERNEL)
    ]
    assert_trained_as(trials, train_alone(trials[0], train, validation, 3, optimizer)[0])


@pytest.mark.parametrize(
    ("form", "depths", "per_step", "cost"),
    [
        ({"mode": "pure", "activation": "gelu", "mixed_memory": True}, (1, 2), True, surprise),
        ({"mode": "no_gate", "activation": "relu"}, (2, 2), False, surprise),
        ({"mode": "tau", "mixed_memory": True, "loss": distance}, (0, 0, 1), False, distance),
    ],
)
def test_every_form_loss_and_schedule_keeps_the_invariant(float64, form, depths, per_step, cost):
    def given(seed, count):
        x, y, *rest = arrays(seed, count, per_step)
        if cost is not surprise:
            return x, np.nan_to_num(y, nan=9), *rest
        return x, np.eye(3)[(y > 0).sum(axis=-1)], *rest

    def sequences(x, y, *rest):
        if cost is not surprise:
            return swarm.Sequences(x, y, *rest)
        return swarm.Sequences.classes(x, np.where(rest[-1] > 0, y.argmax(axis=-1), -1), *rest)

    train, validation = given(0, 27), given(1, 13)
    particles = [
        particle | {"backbone_depth": depth, "backbone_width": width}
        for particle, depth, width in zip(
            MIXED[1:] + MIXED[:1], depths, (7, 40, None), strict=False
        )
    ]
    data, schedule = (sequences(*train), sequences(*validation)), lambda done: 0.5**done
    trials, *native = (
        swarm.evaluate(particles, *data, epochs=3, schedule=schedule, **form, **way)
        for way in (SINGLE, *KERNEL)
    )
    assert [trial.spec.backbone_depth for trial in trials] == list(depths)
    history, _ = train_alone(trials[0], train, validation, 3, cost=cost, decay=0.5)
    assert_trained_as([each[0] for each in (trials, *native)], history)


@pytest.mark.parametrize("way", [SINGLE, *KERNEL], ids=lambda way: way["backend"])
def test_a_member_that_diverges_or_stops_changes_no_other(float64, way):
    data = swarm.Sequences(*arrays(0, 27, True)), swarm.Sequences(*arrays(1, 13, True))

    def beside(learning_rate):
        particles = [MIXED[0] | {"learning_rate": learning_rate}, *MIXED[1:]]
        return swarm.evaluate(particles, *data, epochs=4, patience=1, **way)

    calm, wild, frozen = beside(3e-2), beside(1e200), beside(1e-300)
    assert (wild[0].status, wild[0].val_loss, wild[0].params) == ("diverged", None, None)
    assert (frozen[0].status, frozen[0].epochs, frozen[0].best_epoch) == ("ok", 2, 1)
    assert max(trial.epochs for trial in calm[1:]) > 2
    for others in (wild, frozen):
        for ours, theirs in zip(calm[1:], others[1:], strict=True):
            assert ours.val_losses == theirs.val_losses
            np.testing.assert_array_equal(flat(ours.params), flat(theirs.params))
