import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.special import expit

from liquidjax import LiquidJaxError, cfc
from liquidjax.cfc import cell, parameters

MODES = ["tau", "gated"]
init = jax.jit(cfc.init, static_argnums=1)


def network(mode, **changes):
    spec = cfc.Spec(3, 5, 2, mode, backbone_depth=2, tau_min=0.2, tau_max=4.0)
    spec = dataclasses.replace(spec, **changes)
    rng = np.random.default_rng(0)
    return spec, cfc.unflatten(spec, jnp.asarray(rng.normal(size=parameters.size(spec)) / 2))


def sequence(steps=12):
    rng = np.random.default_rng(1)
    return rng.normal(size=(steps, 3)), rng.exponential(size=steps)


def numpy_heads(params, x, h):
    p = jax.tree.map(np.asarray, params)
    first = np.vstack([p["input"]["kernel"], p["recurrent"]["kernel"]])
    z = 1.7159 * np.tanh(0.666 * (np.r_[x, h] @ first + p["input"]["bias"]))
    z = 1.7159 * np.tanh(0.666 * (z @ p["backbone_1"]["kernel"] + p["backbone_1"]["bias"]))
    return (z @ p["heads"]["kernel"] + p["heads"]["bias"]).reshape(-1, len(h))


def test_gated_follows_the_published_equation(float64):
    spec, params = network("gated")
    x, dt = sequence()
    hidden, _ = cfc.unroll(spec, params, x, dt=dt)
    h = np.zeros(5)
    for t in range(len(x)):
        u, v, a, b = numpy_heads(params, x[t], h)
        s = expit(a * dt[t] + b)
        h = (1 - s) * np.tanh(u) + s * np.tanh(v)
        np.testing.assert_allclose(hidden[t], h, atol=1e-13)


def test_tau_solves_its_differential_equation(float64):
    spec, params = network("tau")
    x, dt = sequence()
    hidden, _ = cfc.unroll(spec, params, x, dt=dt)

    def slope(t, h, goal, tau):
        return (goal - h) / tau

    h = np.zeros(5)
    for t in range(len(x)):
        u, a = numpy_heads(params, x[t], h)
        constants = (np.tanh(u), 0.2 + 3.8 * expit(a))
        h = solve_ivp(slope, (0, dt[t]), h, args=constants, rtol=1e-11, atol=1e-12).y[:, -1]
        np.testing.assert_allclose(hidden[t], h, atol=1e-8)


@pytest.mark.parametrize("mode", MODES)
def test_whole_chunked_and_stepwise_agree(float64, mode):
    spec, params = network(mode)
    x, dt = sequence()
    whole, last = cfc.unroll(spec, params, x, dt=dt)
    unroll = jax.jit(cfc.unroll, static_argnums=0)
    for size in (1, 6):
        state, parts = None, []
        for t in range(0, len(x), size):
            part, state = unroll(spec, params, x[t : t + size], dt=dt[t : t + size], state=state)
            parts.append(part)
        np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-13)
        np.testing.assert_allclose(state, last, atol=1e-13)


@pytest.mark.parametrize("mode", MODES)
def test_masked_steps_are_as_if_absent_even_when_nan(float64, mode):
    spec, params = network(mode)
    x, dt = sequence()
    mask = np.arange(12) % 3 != 0

    def total(params, *inputs):
        return cfc.readout(spec, params, cfc.unroll(spec, params, *inputs)[1]).sum()

    both = jax.jit(jax.value_and_grad(total))
    masked = both(params, np.where(mask[:, None], x, np.nan), np.where(mask, dt, np.nan), mask)
    absent = both(params, x[mask], dt[mask])
    np.testing.assert_allclose(masked[0], absent[0], atol=1e-13, equal_nan=False)
    np.testing.assert_allclose(cfc.flatten(masked[1]), cfc.flatten(absent[1]), atol=1e-13)


def test_the_cell_vmaps_over_flat_vectors(float64):
    spec, _ = network("gated")
    x, dt = sequence()
    vectors = jax.jit(jax.vmap(lambda key: cfc.flatten(cfc.init(key, spec))))(
        jax.random.split(jax.random.key(0), 4)
    )
    assert vectors.shape == (4, (3 + 5 + 1) * 5 + 6 * 5 + 6 * 20 + 6 * 2)

    @jax.jit
    def forecast(vector):
        params = cfc.unflatten(spec, vector)
        return cfc.readout(spec, params, cfc.unroll(spec, params, x, dt=dt)[0])

    together = jax.vmap(forecast)(vectors)
    np.testing.assert_allclose(together, [forecast(vector) for vector in vectors], atol=1e-13)
    assert not np.allclose(together[0], together[1])
    np.testing.assert_array_equal(cfc.flatten(cfc.unflatten(spec, vectors[2])), vectors[2])


def test_first_weights_have_variance_one_over_fan_in():
    params = init(jax.random.key(0), cfc.Spec(100, 200, 50, backbone_depth=2))
    fan_in = {"input": 300, "recurrent": 300, "backbone_1": 200, "heads": 200, "readout": 200}
    for name, layer in params.items():
        assert np.var(layer["kernel"]) * fan_in[name] == pytest.approx(1, rel=0.05)


def test_dropout_needs_a_key_drops_its_share_and_keeps_the_mean():
    spec = cfc.Spec(3, 2000, dropout=0.25)
    params, x = init(jax.random.key(0), spec), np.ones((1, 3))

    def backbone(key):
        """Reads the backbone's output through the cell: with these heads, the state is tanh(z)."""

        def affine(name, layer, z):
            return jnp.r_[z, 0 * z] if name == "heads" else cell.dense(name, layer, z)

        return np.arctanh(cfc.unroll(spec, params, x, dt=1e3, key=key, affine=affine)[1])

    plain, dropped = backbone(None), backbone(jax.random.key(1))
    assert np.all(plain != 0)
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(dropped[dropped != 0], plain[dropped != 0] / 0.75, rtol=1e-4)


def test_every_affine_map_goes_through_the_replaceable_function(float64):
    spec, params = network("tau")
    x, dt = sequence()

    def doubled(name, layer, inputs):
        return 2 * cell.dense(name, layer, inputs)

    hidden, _ = cfc.unroll(spec, params, x, dt=dt, affine=doubled)
    twice = jax.tree.map(lambda w: 2 * w, params)
    expected = cfc.readout(spec, twice, cfc.unroll(spec, twice, x, dt=dt)[0])
    np.testing.assert_allclose(cfc.readout(spec, params, hidden, affine=doubled), expected)


def test_without_an_output_size_the_readout_is_the_identity():
    spec, params = network("tau", output_size=None)
    hidden = jnp.arange(10.0).reshape(2, 5)
    np.testing.assert_array_equal(cfc.readout(spec, params, hidden), hidden)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s, p: cfc.Spec(3, 0), "hidden_size"),
        (lambda s, p: cfc.Spec(3, 4, mode="lstm"), "tau, gated"),
        (lambda s, p: cfc.Spec(3, 4, tau_min=2.0), "tau_max"),
        (lambda s, p: cfc.Spec(3, 4, dropout=1.0), "dropout"),
        (lambda s, p: cfc.unroll(s, p, np.ones((2, 4, 3))), "vmap"),
        (lambda s, p: cfc.unroll(s, p, np.ones((4, 3)), dt=np.ones(3)), "dt must have shape"),
        (lambda s, p: cfc.unflatten(s, jnp.ones(3)), "weights"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        call(*network("tau"))
