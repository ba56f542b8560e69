"""The forms beyond one dense backbone: their equations, wirings and gates."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import erf, expit

from liquidjax import LiquidJaxError, cfc, lora
from liquidjax.cfc import parameters

ACTIVATIONS = {
    "silu": lambda x: x * expit(x),
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + erf(x / 2**0.5)) / 2,
    "lecun_tanh": lambda x: 1.7159 * np.tanh(0.666 * x),
}
FORMS = [
    cfc.Spec(3, 5, 2, "no_gate", backbone_width=7, activation="silu"),
    cfc.Spec(3, 5, 2, "pure", backbone_width=2, activation="gelu", mixed_memory=True),
    cfc.Spec(3, 5, 2, "gated", backbone_depth=0, mixed_memory=True),
    cfc.Spec(3, 5, 2, "tau", activation="relu", tau_min=0.2, tau_max=4.0),
    cfc.Spec(3, 5, 2, "pure", activation="tanh"),
]
WIRED = cfc.Spec.wired(cfc.Wiring.ncp(3, 11, 2), mode="gated", mixed_memory=True)
RNG = np.random.default_rng(0)
X, DT = RNG.normal(size=(8, 3)), RNG.exponential(size=8)
init = jax.jit(cfc.init, static_argnums=1)


def weights(spec):
    vector = np.random.default_rng(1).normal(size=parameters.size(spec)) / 2
    return cfc.unflatten(spec, jnp.asarray(vector))


def numpy_step(spec, p, x, dt, h, c):
    """Returns the next h and c, the time constant and the gate."""

    def both(of_x, of_h):
        return x @ p[of_x]["kernel"] + p[of_x]["bias"] + h @ p[of_h]["kernel"]

    if spec.mixed_memory:
        candidate, write, forget, read = both("memory_input", "memory").reshape(4, -1)
        c = c * expit(forget + 1) + np.tanh(candidate) * expit(write)
        h = np.tanh(c) * expit(read)
    maps = both("input", "recurrent")
    if spec.backbone_depth:
        maps = ACTIVATIONS[spec.activation](maps) @ p["heads"]["kernel"] + p["heads"]["bias"]
    u, *others = maps.reshape(-1, len(h))
    if spec.mode == "pure":
        level, rate = p["level"]["bias"], abs(p["leak"]["bias"]) + abs(u)
        return level - level * u * np.exp(-dt * rate), c, 1 / rate, np.exp(-dt * rate)
    if spec.mode == "tau":
        tau = 0.2 + 3.8 * expit(others[0])
        return np.tanh(u) + (h - np.tanh(u)) * np.exp(-dt / tau), c, tau, np.exp(-dt / tau)
    v, a, b = others
    s = expit(a * dt + b)
    return np.tanh(u) * (1 - s if spec.mode == "gated" else 1) + s * np.tanh(v), c, 1 / abs(a), s


@pytest.mark.parametrize("spec", FORMS)
def test_states_and_gates_follow_the_equations(float64, spec):
    params, mask = weights(spec), np.arange(8) != 3
    hidden, state = cfc.unroll(spec, params, X, DT, mask)
    gates = cfc.gates(spec, params, X, DT, mask)
    h = c = np.zeros(5)
    for t in np.flatnonzero(mask):
        h, c, tau, gate = numpy_step(spec, jax.device_get(params), X[t], DT[t], h, c)
        seen = hidden[t], gates.time_constant[t], gates.gate[t]
        np.testing.assert_allclose(seen, (h, tau, gate), rtol=1e-10, atol=1e-13)
    np.testing.assert_allclose(state, np.r_[h, c][: spec.state_size], atol=1e-13)
    assert np.isnan(np.array(gates)[:, 3]).all()


def test_a_wired_state_carries_over_and_holds_while_hidden(float64):
    params = weights(WIRED)
    whole, last = cfc.unroll(WIRED, params, X, DT)
    assert (whole.shape, last.shape) == ((8, 2), (22,))
    assert cfc.gates(WIRED, params, X, DT).gate.shape == (8, 11)
    _, state = cfc.unroll(
        WIRED, params, np.where(np.arange(8)[:, None] < 5, X, np.nan), DT, np.arange(8) < 5
    )
    rest, state = cfc.unroll(WIRED, params, X[5:], DT[5:], state=state)
    np.testing.assert_allclose(rest, whole[5:], atol=1e-13)
    np.testing.assert_allclose(state, last, atol=1e-13)


@pytest.mark.parametrize(("units", "motor", "density"), [(28, 4, 0.5), (64, 1, 0.05), (5, 3, 1)])
def test_an_ncp_has_its_fan_outs_and_leaves_no_unit_unconnected(units, motor, density):
    wiring = cfc.Wiring.ncp(6, units, motor, density, seed=3)
    command = max(1, int(0.4 * (units - motor)))
    assert wiring.sizes == (6, units - motor - command, command, motor)
    sensory, inter, to_motor = wiring.synapses
    for matrix in (sensory, inter, to_motor.T):
        assert matrix.sum(axis=1).min() >= max(1, int(matrix.shape[1] * density))
        assert matrix.any(axis=0).all()
        assert matrix.mean() <= max(2 * density, 0.35) or matrix.shape[0] == 1
    assert hash(wiring) == hash(cfc.Wiring.ncp(6, units, motor, density, seed=3))
    assert density == 1 or wiring != cfc.Wiring.ncp(6, units, motor, density, seed=4)


def test_a_missing_synapse_starts_at_zero_and_gets_no_gradient():
    params = init(jax.random.key(0), WIRED)
    gradient = jax.jit(jax.grad(lambda p: cfc.unroll(WIRED, p, X, DT)[0].sum()))(params)
    for name, synapses in zip(("input", "input_1", "input_2"), WIRED.wiring.synapses, strict=True):
        for tree in (params, gradient):
            u, v, a, b = np.split(np.asarray(tree[name]["kernel"]) != 0, 4, axis=1)
            np.testing.assert_array_equal([u, v], [synapses, synapses])
            assert a.all() and b.all()  # noqa: PT018


def test_pure_starts_at_level_one_and_takes_an_adapter():
    spec = FORMS[-1]
    params = init(jax.random.key(0), spec)
    assert (set(params["level"]["bias"].tolist()), params["leak"]["bias"].any()) == ({1}, False)
    adapter = jax.tree.map(lambda a: a + 0.1, lora.init(jax.random.key(1), params, rank=2))
    np.testing.assert_allclose(
        cfc.unroll(spec, params, X, DT, affine=lora.affine(adapter))[0],
        cfc.unroll(spec, lora.apply(params, adapter), X, DT)[0],
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cfc.Spec(3, 4, activation="swish"), "lecun_tanh, silu"),
        (lambda: cfc.Spec(3, 4, backbone_width=0), "backbone_width"),
        (lambda: cfc.Spec(3, 4, mixed_memory="yes"), "True or False"),
        (lambda: dataclasses.replace(WIRED, backbone_depth=1), "Spec.wired"),
        (lambda: cfc.Wiring.ncp(3, 5, 4), "units"),
        (lambda: cfc.Wiring.ncp(3, 9, 4, density=2), "density"),
        (lambda: cfc.Wiring([np.ones((3, 4)), np.ones((5, 2))]), "sources"),
        (lambda: cfc.unroll(WIRED, {}, X, state=(np.ones(11), np.ones(11))), "concatenate"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        call()
