"""The swarm as a pure function."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from liquidjax import LiquidJaxError, cfc, swarm
from tests.swarm.common import DECAY, NETWORK, arrays, quick_jit, task

SPEC = cfc.Spec(3, 4, 1, activation="relu")
RNG = np.random.default_rng(0)
# The last feature is always zero, and so is the gradient of its weights.
X, DT = RNG.normal(size=(6, 5, 3)) * [1, 1, 0], RNG.exponential(size=(6, 5))
Y, RATES = np.tanh(X[..., :1].cumsum(axis=1)), np.array([0.01, 0.05])


def first_vectors(spec=SPEC):
    keys = jax.random.split(jax.random.key(0), 2)
    return quick_jit(jax.vmap(lambda key: cfc.flatten(cfc.init(key, spec))))(keys)


def test_each_particle_equals_a_plain_optax_loop(float64):
    @quick_jit
    def plain(vector, rate):
        def loss(vector):
            params = cfc.unflatten(SPEC, vector)
            hidden, _ = jax.vmap(functools.partial(cfc.unroll, SPEC, params))(X, DT)
            return jnp.mean((cfc.readout(SPEC, params, hidden) - Y) ** 2)

        def step(carry, _):
            value, gradient = jax.value_and_grad(loss)(carry[0])
            updates, state = rule.update(gradient, carry[1], carry[0])
            return (carry[0] + updates, state), value

        rule = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
        (vector, _), losses = jax.lax.scan(step, (vector, rule.init(vector)), length=12)
        return vector, losses

    vectors = first_vectors()
    found = swarm.fit(SPEC, vectors, X, Y, DT, key=jax.random.key(0), steps=12, learning_rate=RATES)
    for vector, rate, *own in zip(vectors, RATES, *found, strict=True):
        for ours, expected in zip(own, plain(vector, rate), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-12, strict=True)


def test_under_jit_and_vmap_the_rates_gradient_agrees_with_finite_differences(float64):
    spec = cfc.Spec(3, 4, 1, dropout=0.2)
    vectors, key = first_vectors(spec), jax.random.key(1)

    def last_loss(rates):
        settings = {"key": key, "steps": 8, "batch_size": 4, "learning_rate": rates}
        return swarm.fit(spec, vectors, X, Y, DT, **settings)[1][:, -1].sum()

    nudged = RATES + 1e-7 * np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])
    losses, gradients = quick_jit(jax.vmap(jax.value_and_grad(last_loss)))(nudged)
    assert np.all(np.abs(gradients[0]) > 1e-3)
    np.testing.assert_allclose(gradients[0], (losses[1:3] - losses[3:]) / 2e-7, rtol=1e-5)


def test_it_trains_a_trial_of_any_cell_further():
    particle = {"cell": DECAY, "hidden_size": 8, "batch_size": NETWORK["batch_size"]}
    [trial] = swarm.evaluate([particle], *task(), epochs=1, scale=False)
    vector, unravel = ravel_pytree(trial.params)
    settings = {"key": jax.random.key(0), "optimizer": optax.lion, "steps": 30}
    [vector], losses = swarm.fit(trial.spec, vector[None], *arrays(1), **settings)
    assert losses[0, 0] == pytest.approx(trial.val_loss, rel=1e-5)
    assert losses[0, -1] < 0.9 * losses[0, 0]
    assert trial.model.with_params(unravel(vector)).score(task()[1]) < losses[0, -1]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vectors": np.zeros(77)}, r"\[particles, 77\]"),
        ({"x": X[0]}, r"\[sequences, time, 3\]"),
        ({"y": Y[..., 0]}, "y must have shape"),
        ({"dt": DT[0]}, "dt must have shape"),
        ({"learning_rate": np.ones(3)}, r"one number, or \[2\]"),
        ({"batch_size": 7}, "batch_size"),
        ({"optimizer": "lion"}, "adamw, adam, sgd"),
        ({"spec": cfc.Spec(3, 4)}, "output_size"),
        ({"loss": lambda outputs, y: jnp.mean(outputs - y)}, "last axis"),
    ],
)
def test_mistakes_are_named(changes, cause):
    arguments = {"spec": SPEC, "vectors": np.zeros((2, 77)), "x": X, "y": Y} | changes
    with pytest.raises(LiquidJaxError, match=cause):
        swarm.fit(**arguments, key=jax.random.key(0))
