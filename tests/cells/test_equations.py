"""GRU-D and the state-space cell against their papers' equations, in float64."""

import copy
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from scipy import linalg, special

from liquidjax import LiquidJaxError, cells, swarm
from liquidjax.cells import ssm
from liquidjax.cells.cell import is_built_in, state_size
from liquidjax.cells.grud import gru_d
from liquidjax.networks.recurrent import Recurrent, check_padding
from tests.swarm.common import quick_jit, task

RNG = np.random.default_rng(0)
STEPS, WIDTH = 12, 5
X, DT = RNG.normal(size=(STEPS, 3)), np.append(0, RNG.uniform(0.2, 3, STEPS - 1))
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def weights(cell, features=3):
    """In float64, and moved well off their first values."""
    params = quick_jit(cell.init, static_argnums=(1, 2))(jax.random.key(0), features, WIDTH)
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda w: np.float64(w) + 0.3 * rng.normal(size=w.shape), params)


@functools.partial(quick_jit, static_argnums=0)
def states(cell, params, x, dt, **hyperparameters):
    def advance(state, inputs):
        return (cell.step(params, state, *inputs, **hyperparameters),) * 2

    return jax.lax.scan(advance, jnp.zeros(state_size(cell, x.shape[1], WIDTH)), (x, dt))[1]


@functools.partial(quick_jit, static_argnums=0)
def gradient(cell, params, x, dt):
    def total(params):
        return jnp.sin(states.__wrapped__(cell, params, x, dt)[:, :WIDTH]).sum()

    return jax.grad(total)(params)


def assert_has_gradient(found, equations, params):
    """Along a random direction for each weight, against a central difference."""
    leaves, tree = jax.tree.flatten(params)
    for place, slope in enumerate(jax.tree.leaves(found)):
        direction = np.random.default_rng(place).normal(size=slope.shape)

        def total(distance, place=place, direction=direction):
            moved = [w + distance * direction if i == place else w for i, w in enumerate(leaves)]
            return np.sin(equations(tree.unflatten(moved))[:, :WIDTH]).sum()

        expected = (total(1e-6) - total(-1e-6)) / 2e-6
        close((slope * direction).sum(), expected, rtol=1e-4)


def s5(params, x, dt):
    """The outputs and modes of dz/dt = step (A z + B x), held by a dense matrix exponential."""
    learnt, kernel = params["modes"], {name: p.get("kernel") for name, p in params.items()}
    first = jax.tree.map(np.float64, ssm.modes({"modes": dict.fromkeys(learnt, np.zeros(WIDTH))}))
    a = -first.decay * np.exp(learnt["log_decay"]) + 1j * (first.frequency + learnt["frequency"])
    b, c = ((kernel[f"{name}_real"] + 1j * kernel[f"{name}_imag"]).T for name in "bc")
    step = first.step * np.exp(learnt["log_step"])
    system = np.vstack([step[:, None] * np.hstack([np.diag(a), b]), np.zeros((3, WIDTH + 3))])
    z, found = np.zeros(WIDTH), []
    for u, elapsed in zip(x, dt, strict=True):
        z = (linalg.expm(system * elapsed) @ np.append(z, u))[:WIDTH]
        y = (c @ z).real + u @ kernel["d"] + params["d"]["bias"]
        y = y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
        output = y * special.expit(y @ kernel["gate"] + params["gate"]["bias"])
        found.append(np.concatenate([output, z.real, z.imag]))
    return np.array(found)


def test_the_ssm_is_a_zero_order_hold():
    params = weights(cells.SSM)
    close(states(cells.SSM, params, X, DT), s5(params, X, DT))
    assert_has_gradient(gradient(cells.SSM, params, X, DT), lambda p: s5(p, X, DT), params)


@pytest.mark.parametrize("dt", [1e-12, 1e-6, 1e3, 1e6, 1e38])
def test_the_ssm_keeps_its_digits_however_much_time_passes(dt):
    params, dt = weights(cells.SSM), np.full(STEPS, dt)
    expected = s5(params, X, np.minimum(dt, 1e6))[:, WIDTH:]  # By then every mode has settled.
    found = states(cells.SSM, params, X, dt)[:, WIDTH:]
    close(found, expected, atol=1e-5 * abs(expected).max())
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradient(cells.SSM, params, X, dt)))


def test_the_ssms_first_modes_are_stable_and_remember_from_a_few_steps_to_hundreds():
    modes = ssm.modes(cells.SSM.init(jax.random.key(0), 3, 16))
    memories = np.sort(1 / (modes.decay * modes.step))
    assert 0 < memories[0] <= 2
    assert memories[-1] > 300
    assert (memories[1:] / memories[:-1]).max() < 2


def che(params, readings, dt, gappy):
    """GRU-D as its paper has it, from readings with NaN, whose means are zero."""
    channels = readings.shape[1]
    mask, times = ~np.isnan(readings), np.cumsum(dt)
    rates = params["state_decay"]["kernel"] / len(params["state_decay"]["kernel"])
    rates = np.vstack([rates, np.zeros((channels - len(rates), WIDTH))])
    fading = params.get("input_decay", {"rate": [], "bias": []})
    w, b = (np.append(fading[name], np.zeros(channels - gappy)) for name in ("rate", "bias"))

    def gate(name, x, h, m):
        own = params["i" + name]
        from_x, from_m = own["kernel"][:channels], own["kernel"][channels:]
        return x @ from_x + h @ params["h" + name]["kernel"] + m[:gappy] @ from_m + own["bias"]

    h, last, delta, found = np.zeros(WIDTH), np.zeros(channels), np.zeros(channels), []
    for t, m in enumerate(mask):
        if t:
            delta = times[t] - times[t - 1] + np.where(mask[t - 1], 0, delta)
        x = np.where(m, readings[t], np.exp(-np.maximum(0, w * delta + b)) * last)
        h = np.exp(-np.maximum(0, delta @ rates + params["state_decay"]["bias"])) * h
        r, z = special.expit(gate("r", x, h, m)), special.expit(gate("z", x, h, m))
        h = (1 - z) * h + z * np.tanh(gate("n", x, r * h, m))
        last = np.where(m, readings[t], last)
        found.append(h)
    return np.array(found)


def encoded(readings, gappy):
    """Carried forward, then the flags, then a feature that GRU-D must ignore."""
    carried = np.nan_to_num(readings)
    for t in range(1, STEPS):
        carried[t] = np.where(np.isnan(readings[t]), carried[t - 1], readings[t])
    return np.column_stack([carried, ~np.isnan(readings[:, :gappy]), 100 * DT])


@pytest.mark.parametrize(("channels", "gappy"), [(None, 0), (3, 0), (3, 2), (3, 3)])
def test_gru_d_follows_its_paper(channels, gappy):
    is_gap = (np.random.default_rng(2).random(X.shape) < 0.6) & (np.arange(3) < gappy)
    readings = np.where(is_gap, np.nan, X)
    cell, x = gru_d(channels, gappy), encoded(readings, gappy) if channels else X
    params = weights(cell, x.shape[1])
    equations = functools.partial(che, readings=readings, dt=DT, gappy=gappy)
    close(states(cell, params, x, DT)[:, :WIDTH], equations(params))
    assert_has_gradient(gradient(cell, params, x, DT), equations, params)


def test_a_layout_that_cannot_be_is_refused():
    with pytest.raises(LiquidJaxError, match="gappy must be"):
        gru_d(2, 3)
    with pytest.raises(LiquidJaxError, match="gappy must be"):
        gru_d(None, 1)
    with pytest.raises(LiquidJaxError, match=r"3 channels and 2 flags, but .* only 4"):
        gru_d(3, 2).init(jax.random.key(0), 4, WIDTH)


@pytest.mark.parametrize("cell", [cells.SSM, cells.GRUD, gru_d(3, 2)])
def test_padding_changes_nothing(cell):
    assert cell.pads
    check_padding(Recurrent(cell), 6)


@pytest.mark.parametrize("cell", [cells.LTC, cells.SSM, gru_d(2, 1)])
def test_time_scale_is_the_unit_of_dt(cell):
    params = weights(cell)
    close(states(cell, params, X, 3600 * DT, time_scale=3600.0), states(cell, params, X, DT))


@pytest.mark.parametrize("cell", [cells.LTC, cells.SSM])
def test_dt_zero_is_in_the_units_of_dt_and_keeps_a_first_reading(cell):
    params = weights(cell)
    found = states(cell, params, X, 60 * DT, time_scale=60.0, dt_zero=60.0)
    close(found, states(cell, params, X, np.where(DT < 1e-3, 1, DT)))
    assert found[0, -WIDTH:].all()
    assert not states(cell, params, X, DT)[0, -WIDTH:].any()


@pytest.mark.parametrize("cell", [cells.SSM, gru_d(2, 1)])
def test_an_exported_step_is_the_same(cell):
    runtime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
    from liquidjax.store.onnx_graph import trace

    params = jax.tree.map(np.float32, weights(cell))
    dt = np.float32([1e-6, 1e6, *DT[2:]])
    given = {"state": np.zeros(state_size(cell, 3, WIDTH), "f"), "x": np.float32(X[0]), "dt": dt[0]}
    inputs = {name: jax.ShapeDtypeStruct(array.shape, "f") for name, array in given.items()}
    graph = trace(lambda *step: [cell.step(params, *step)], inputs, ["after"])
    session = runtime.InferenceSession(graph.SerializeToString())
    for t, expected in enumerate(states(cell, params, X, dt)):
        given |= {"x": np.float32(X[t]), "dt": np.asarray(dt[t])}
        [given["state"]] = session.run(None, given)
        close(given["state"], expected)


@pytest.mark.parametrize("cell", [*cells.BUILT_IN.values(), gru_d(3, 2)])
def test_a_built_in_cell_stays_one_when_pickled_and_its_lookalike_is_not(cell):
    assert is_built_in(cell)
    assert pickle.loads(pickle.dumps(cell)) is cell
    assert copy.deepcopy(cell) is cell
    assert not is_built_in(dataclasses.replace(cell))


def test_equal_layouts_are_one_cell():
    assert gru_d(3, 2) is gru_d(gappy=2, channels=np.int64(3)) is not gru_d(3, 1)
    assert gru_d(None, 0) is cells.GRUD is cells.BUILT_IN["grud"]


class Rotor(linen.SimpleCell):
    def initialize_carry(self, key, shape):
        return jnp.zeros(self.features, complex)

    @linen.compact
    def __call__(self, carry, x):
        carry = 0.9j * carry + linen.Dense(self.features)(x)
        return carry, carry.real


@pytest.mark.parametrize(
    "cell",
    [
        cells.Cell("rotor", lambda key, i, h: jnp.ones(h), lambda w, z, x, dt: 1j * w * z + x[0]),
        cells.Cell("rotor", lambda key, i, h: jnp.full(h, 1j), lambda w, z, x, dt: (w * z).real),
        cells.from_flax("rotor", lambda hidden_size: Rotor(hidden_size)),
    ],
    ids=["state", "weight", "flax"],
)
def test_complex_numbers_are_refused_with_the_way_to_keep_them(cell):
    with pytest.raises(LiquidJaxError, match=r"'rotor' .*complex.* two real arrays"):
        swarm.evaluate([{"cell": cell, "hidden_size": 4}], *task())
