"""The swarm plans and trains a family that has nothing of the CfC."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from liquidjax import cells, swarm
from liquidjax.cells.grud import gru_d
from liquidjax.errors import COUNT, SHARE
from liquidjax.hyperparameters import Hyperparameter
from liquidjax.networks.cfc import CfC
from liquidjax.networks.family import Family
from liquidjax.networks.recurrent import Recurrent
from liquidjax.swarm.engine import Swarm
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training.history import Budget
from liquidjax.swarm.training.plan import Plan
from tests.swarm.common import NETWORK, arrays, quick_jit, task


@dataclasses.dataclass(frozen=True)
class EchoSpec:
    input_size: int
    output_size: int
    hidden_size: int
    decay: float

    @property
    def state_size(self):
        return self.hidden_size


@dataclasses.dataclass(frozen=True)
class Echo(Family):
    """h' = decay h + tanh(x W). It has only what a family must have."""

    name = "echo"
    hyperparameters = {  # noqa: RUF012
        "hidden_size": Hyperparameter(4, "integer", COUNT),
        "decay": Hyperparameter(0.5, "linear", SHARE),
    }

    def spec(self, values, inputs, outputs):
        return EchoSpec(inputs, outputs, **values)

    def init(self, key, spec, traced):
        return {
            "in": jax.random.normal(key, (spec.input_size, spec.hidden_size)),
            "out": jnp.zeros((spec.hidden_size, spec.output_size)),
        }

    def unroll(self, spec, params, traced, x, dt, mask, keys):
        def step(h, drive):
            return (spec.decay * h + drive,) * 2

        drives = jnp.tanh(x @ params["in"])
        return jax.lax.scan(step, jnp.zeros_like(drives[0]), drives)[1]

    def readout(self, spec, params, states):
        return states @ params["out"]

    def scan(self, spec, params, traced, state, steps):
        def step(h, x):
            return (spec.decay * h + jnp.tanh(x @ params["in"]),) * 2

        last, states = jax.lax.scan(step, state, steps.x)
        return states @ params["out"], last

    def from_json(self, record):
        return EchoSpec(**record)


def outputs(params, decay, x):
    """The same network, as one sum over the past."""
    lags = np.subtract.outer(*[np.arange(x.shape[1])] * 2)
    return np.tril(decay ** np.abs(lags))[None] @ jnp.tanh(x @ params["in"]) @ params["out"]


def test_it_trains_beside_a_cfc_as_it_would_alone(float64):
    whole = {"batch_size": 64, "gradient_clip": 1e9, "weight_decay": 0}
    echoes = [whole | {"learning_rate": rate} for rate in (0.01, 0.05)] + [whole | {"decay": 0.1}]
    particles = [*(Particle.parse(p, Echo()) for p in echoes), Particle.parse(NETWORK, CfC())]
    networks = Swarm(*task(), Plan.for_this_machine("single"))
    groups = networks.planner(particles).groups()
    assert [group.indices for group in groups] == [(0, 1), (2,), (3,)]

    *trials, liquid = networks.evaluate(particles, Budget(3, 3)).values()
    alone = swarm.evaluate([NETWORK], *task(), epochs=3, backend="jax", scale=False)[0]
    assert liquid.val_losses == alone.val_losses
    for trial in trials:
        optimizer = optax.adam(trial.hyperparameters["learning_rate"])
        state = optimizer.init(params := Echo().init(jax.random.key(0), trial.spec, None))

        def loss(params, x, y, decay=trial.spec.decay):
            return jnp.mean((outputs(params, decay, x) - y) ** 2)

        @quick_jit
        def epoch(params, state, optimizer=optimizer, loss=loss):
            updates, state = optimizer.update(jax.grad(loss)(params, *arrays(0)), state)
            params = optax.apply_updates(params, updates)
            return params, state, loss(params, *arrays(1))

        for found in trial.val_losses:
            params, state, expected = epoch(params, state)
            assert found == pytest.approx(float(expected), rel=1e-10)
        x = arrays(1)[0]
        np.testing.assert_allclose(trial.predict(x), outputs(trial.params, trial.spec.decay, x))


def test_its_memory_is_counted_from_its_shapes():
    family = Echo()
    small, large = (family.spec({"hidden_size": n, "decay": 0.5}, 2, 1) for n in (10, 10**6))
    assert family.size(small) == 2 * 10 + 10 * 1
    assert 2 * 10**6 <= family.step_floats(large) <= 10 * 10**6
    networks = Swarm(*task(), Plan.for_this_machine(memory_mb=100))
    [trial] = networks.evaluate(
        [Particle.parse({"hidden_size": 10**6}, family)], Budget(1, 1)
    ).values()
    assert trial.status == "too_large"


@pytest.mark.parametrize("cell", [cells.GRU, cells.LSTM, cells.GRUD, gru_d(9, 9), cells.SSM])
def test_a_cell_that_is_never_traced_states_what_tracing_would_find(cell):
    family = Recurrent(cell)
    spec = family.spec({"hidden_size": 30}, 18, 2)
    [traced] = family.traced(spec, [spec])
    assert family.shapes(spec) == jax.eval_shape(
        lambda: family.init(jax.random.key(0), spec, traced)
    )
    found = Family.step_floats(family, spec)
    assert found <= family.step_floats(spec) <= 1.25 * found
