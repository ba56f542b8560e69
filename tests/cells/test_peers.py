"""The built-in cells against Flax and ncps, and Flax's cells through `from_flax`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from liquidjax import LiquidJaxError, LiquidJaxWarning, cells
from liquidjax.cells.cell import state_size
from tests.swarm.common import quick_jit

RNG = np.random.default_rng(0)
X, DT = RNG.normal(size=(7, 3)).astype(np.float32), RNG.uniform(0.2, 3, 7).astype(np.float32)
WIDTH = 5
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)


def weights(cell):
    """Moved off their first values, so that no bias is zero."""
    params = quick_jit(cell.init, static_argnums=(1, 2))(jax.random.key(0), 3, WIDTH)
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda w: np.float32(w + 0.1 * rng.normal(size=w.shape)), params)


def unrolled(cell, params, dt=DT):
    def advance(state, inputs):
        return (cell.step(params, state, *inputs),) * 2

    return jax.lax.scan(advance, jnp.zeros(state_size(cell, 3, WIDTH)), (X, dt))[1][:, :WIDTH]


def with_gradient(run, params):
    def total(params):
        return jnp.sin(outputs := run(params)).sum(), outputs

    gradient, outputs = quick_jit(jax.grad(total, has_aux=True))(params)
    return outputs, gradient


@pytest.mark.parametrize(
    ("cell", "peer"), [(cells.GRU, linen.GRUCell), (cells.LSTM, linen.LSTMCell)]
)
def test_outputs_and_gradients_match_flax(cell, peer):
    def theirs(params):
        return linen.RNN(peer(WIDTH)).apply({"params": {"cell": params}}, X[None])[0]

    params = weights(cell)
    wrapped = cells.from_flax("flax", lambda hidden_size: peer(hidden_size))
    expected = with_gradient(theirs, params)
    for ours in (cell, wrapped):
        jax.tree.map(close, with_gradient(functools.partial(unrolled, ours), params), expected)


def test_the_ltcs_outputs_and_gradients_match_ncps():
    ncps = pytest.importorskip("ncps.torch", reason="needs ncps")
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    params, peer = weights(cells.LTC), ncps.LTC(3, WIDTH)
    own = {name: getattr(peer.rnn_cell, name) for name in params}
    for name, tensor in own.items():
        tensor.data = torch.tensor(params[name])
    expected = peer(torch.tensor(X)[None], timespans=torch.tensor(DT)[None])[0][0]
    expected.sin().sum().backward()

    outputs, gradient = with_gradient(functools.partial(unrolled, cells.LTC), params)
    close(outputs, expected.detach().numpy())
    jax.tree.map(close, gradient, {name: tensor.grad.numpy() for name, tensor in own.items()})


def test_the_ltc_holds_its_state_when_no_time_passes():
    outputs = unrolled(cells.LTC, weights(cells.LTC), np.where(np.arange(7) == 3, 0, DT))
    close(outputs[3], outputs[2])
    assert not np.allclose(outputs[4], outputs[3])


def test_an_nnx_cell_runs_as_its_module_does():
    cell = cells.from_flax("nnx", lambda i, h, rngs: nnx.LSTMCell(i, h, rngs=rngs))
    params = weights(cell)
    module = nnx.LSTMCell(3, WIDTH, rngs=nnx.Rngs(9))
    for layer, parts in params.items():
        for part, value in parts.items():
            setattr(getattr(module, layer), part, nnx.Param(jnp.asarray(value)))
    carry, expected = (jnp.zeros(WIDTH),) * 2, []
    for x in X:
        carry, y = module(carry, x)
        expected.append(y)
    outputs, gradient = with_gradient(functools.partial(unrolled, cell), params)
    close(outputs, expected)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradient))


def test_a_flax_cell_that_asks_for_dt_gets_it():
    class Clock(linen.SimpleCell):
        @linen.compact
        def __call__(self, carry, x, dt):
            return (carry + dt * self.param("rate", linen.initializers.ones, ()),) * 2

    cell = cells.from_flax("clock", lambda hidden_size: Clock(hidden_size))
    close(unrolled(cell, cell.init(jax.random.key(0), 3, WIDTH))[:, 0], DT.cumsum())


def test_what_is_no_flax_cell_is_named():
    with pytest.raises(LiquidJaxError, match="'gru' needs a function that builds it"):
        cells.from_flax("gru", linen.GRUCell(4))
    with pytest.raises(LiquidJaxError, match="'dense' has no initialize_carry"):
        cells.from_flax("dense", lambda hidden_size: linen.Dense(hidden_size))
    with pytest.raises(LiquidJaxError, match="'typo', building the module raised TypeError"):
        cells.from_flax("typo", lambda hidden_size: linen.GRUCell(hidden_size, gates=2))
    with pytest.raises(LiquidJaxError, match="needs a default in hyperparameters="):
        cells.from_flax("leaky", lambda hidden_size, leak: linen.GRUCell(hidden_size))
    with pytest.warns(LiquidJaxWarning, match="every seed"):
        cells.from_flax("fixed", lambda hidden_size: nnx.GRUCell(3, hidden_size, rngs=nnx.Rngs(0)))
