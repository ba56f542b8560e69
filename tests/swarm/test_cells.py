"""The swarm trains a user's cell, the baselines, stacks and wirings as each would train alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

from liquidjax import LiquidJaxError, cells, cfc, swarm
from liquidjax.swarm.training.group import draw_epoch
from tests.swarm.common import DECAY, quick_jit, task
from tests.swarm.test_invariant import arrays, squared

WIRING = cfc.Wiring.ncp(3, 9, 2)
NARROW = {"hidden_size": 5, "batch_size": 9, "learning_rate": 3e-2, "dropout": 0.3, "seed": 4}
WIDE = {"hidden_size": 11, "batch_size": 16, "learning_rate": 1e-2}


def one_cell(spec, params, x, dt, mask, key):
    """One sequence through one layer at its true size, from the public functions alone."""
    if isinstance(spec, cfc.Spec):
        return cfc.unroll(spec, params, x, dt, mask, key=key)[0]

    def advance(state, inputs):
        x, dt, visible = inputs
        after = spec.cell.step(params["cell"], state, jnp.nan_to_num(x), dt, **dict(spec.constants))
        return (jnp.where(visible, after, state),) * 2

    start = jnp.zeros(spec.state_size)
    hidden = jax.lax.scan(advance, start, (x, dt, mask))[1][:, : spec.hidden_size]
    if key is None:
        return hidden
    kept = jax.random.uniform(key, (spec.hidden_size,)) >= spec.dropout
    return hidden * kept[None] / (1 - spec.dropout)


def outputs(spec, params, x, dt, mask, key):
    if hasattr(spec, "layers"):
        for i, (name, layer) in enumerate(spec.layers.items()):
            own = key if key is None else jax.random.fold_in(key, i)
            x = one_cell(layer, params[name], x, dt, mask, own)
        params = params[name]
    else:
        x = one_cell(spec, params, x, dt, mask, key)
    return x @ params["readout"]["kernel"] + params["readout"]["bias"][None]


def loss(spec, params, data, keys):
    x, y, dt, mask, weight = data
    found = jax.vmap(functools.partial(outputs, spec, params))(x, dt, mask, keys)
    return jnp.sum(weight * mask * squared(found, jnp.nan_to_num(y))) / jnp.sum(weight * mask)


def train_alone(trial, train, epochs, optimizer):
    """A plain optax loop from the network's unpadded first weights. Returns each epoch's."""
    spec, own, family = trial.spec, trial.hyperparameters, trial.family
    rule = optax.chain(optax.clip_by_global_norm(1.0), optimizer(own["learning_rate"]))

    @quick_jit
    def step(params, state, batch, keys):
        updates, state = rule.update(jax.grad(loss, 1)(spec, params, batch, keys), state, params)
        return optax.apply_updates(params, updates), state

    @quick_jit
    def start(key):
        params = family.init(key, spec, family.traced(spec, [spec])[0])
        return params, rule.init(params)

    (params, state), history = start(jax.random.key(own["seed"])), []
    for epoch in range(epochs):
        salt, order = draw_epoch(own["seed"], epoch, len(train[0]))
        for batch in order.reshape(-1, own["batch_size"]):
            keys = jax.random.wrap_key_data(np.array([[salt, i] for i in batch], np.uint32))
            params, state = step(params, state, [a[batch] for a in train], keys)
        history.append(params)
    return history


def drifting(rate):
    """It moves even a weight whose gradient is zero, so padding would not stay zero under it."""
    drift = optax.stateless_with_tree_map(lambda gradient, _: gradient + 0.01)
    return optax.chain(drift, optax.lamb(rate))


@pytest.mark.parametrize(
    "particles",
    [
        pytest.param([NARROW | {"cell": "gru", "layers": 2}, WIDE], id="gru"),
        pytest.param([NARROW | {"cell": "lstm"}, WIDE], id="lstm"),
        pytest.param([NARROW | {"cell": "ltc", "layers": 2}, WIDE], id="ltc"),
        pytest.param([NARROW | {"cell": DECAY, "speed": 0.3}, {"speed": 2.0}], id="own"),
        pytest.param(
            [NARROW | {"layers": 2, "backbone_depth": 1, "mixed_memory": True}, WIDE], id="stack"
        ),
        pytest.param(
            [{"wiring": WIRING, "batch_size": 9, "tau_max": 3.0}, {"tau_max": 1.0}], id="wired"
        ),
        pytest.param(
            [NARROW | {"cell": "gru", "optimizer": drifting}, {"seed": 1}], id="own optimizer"
        ),
    ],
)
def test_a_member_equals_its_network_trained_alone(float64, particles):
    train, validation = arrays(0, 27, True), arrays(1, 13, True)
    first, changes = particles
    data = swarm.Sequences(*train), swarm.Sequences(*validation)
    trial, neighbour = swarm.evaluate(
        [first, first | changes], *data, epochs=2, layout="single", scale=False
    )
    assert trial.seconds == neighbour.seconds  # They were one batch.

    history = train_alone(trial, train, 2, first.get("optimizer", optax.adamw))
    validate = quick_jit(functools.partial(loss, trial.spec))
    seen = [validate(params, validation, None) for params in history]
    np.testing.assert_allclose(trial.val_losses, seen, rtol=1e-10)
    same = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-9, strict=True)
    jax.tree.map(same, trial.params, jax.device_get(history[trial.best_epoch - 1]))
    assert trial.score(data[1]) == pytest.approx(trial.val_loss, rel=1e-10)
    if "wiring" in first:
        absent = ~WIRING.synapses[0]
        assert not trial.params["input"]["kernel"][:, : absent.shape[1]][absent].any()


def test_new_widths_of_a_built_in_cell_compile_nothing():
    def train(units):
        particle = {"cell": "gru", "batch_size": 16, "hidden_size": units}
        return swarm.evaluate([particle], *task(), epochs=1, backend="jax")

    train(8)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    trials = [train(units) for units in (3, 21)]
    assert [trial.params["cell"]["hn"]["kernel"].shape for [trial] in trials] == [(3, 3), (21, 21)]
    assert not [name for name in events if "backend_compile" in name]


class FastWeights(linen.RNNCellBase):
    """Its carry is a matrix and a clock."""

    width: int
    keep: float

    @linen.compact
    def __call__(self, carry, x, dt):
        key = linen.Dense(self.width, use_bias=False)(x)
        memory, time = self.keep * carry[0] + jnp.outer(key, key), carry[1] + dt
        return (memory, time), jnp.tanh(memory @ key / time)

    def initialize_carry(self, key, shape):
        return jnp.zeros((self.width, self.width)), jnp.zeros(())


def test_a_flax_cell_has_its_own_hyperparameters_and_a_carry_of_any_shape():
    cell = cells.from_flax("fast", lambda width, keep: FastWeights(width, keep), {"keep": 0.9})
    particle = {"cell": cell, "hidden_size": 3, "batch_size": 16}
    trials = swarm.evaluate([particle, particle | {"keep": 0.2}], *task(), epochs=1, scale=False)
    x = np.random.default_rng(0).normal(size=(1, 8, 2))
    for trial, keep in zip(trials, (0.9, 0.2), strict=True):
        keys, readout = x[0] @ trial.params["cell"]["Dense_0"]["kernel"], trial.params["readout"]
        lags = np.subtract.outer(*[np.arange(8)] * 2)
        hidden = np.tanh(np.tril(keep**lags * (keys @ keys.T)) @ keys / np.arange(1, 9)[:, None])
        expected = hidden @ readout["kernel"] + readout["bias"]
        np.testing.assert_allclose(trial.predict(x)[0], expected, atol=1e-5)


def test_a_cell_that_cannot_fit_in_memory_is_not_tried():
    particles = [{"cell": cell, "hidden_size": 10**5} for cell in (DECAY, "ltc")]
    assert {t.status for t in swarm.evaluate(particles, *task(), memory_mb=100)} == {"too_large"}


def test_the_sensitivity_of_a_cells_own_hyperparameter_is_measured():
    particle = {"cell": DECAY, "hidden_size": 8, "batch_size": 16, "learning_rate": 0.03}
    others = set(swarm.evaluate([particle], *task(), epochs=2)[0].hyperparameters)
    settings = {"leave_out": others - {"speed", "cell", "seed"}, "seeds": 2, "change": 0.05}
    settings |= {"layout": "single"}  # One program, where powers of two would be several.
    [found] = swarm.sensitivity(particle, *task(), epochs=2, **settings).to_json()["dimensions"]
    low, high = swarm.evaluate([particle | {"speed": s} for s in (0.95, 1.05)], *task(), epochs=2)
    assert found["name"] == "speed"
    assert found["derivative"] == pytest.approx((high.val_loss - low.val_loss) / 0.1, rel=1e-2)


def test_a_change_to_a_value_that_a_cell_reads_is_not_taken_from_compiled_programs():
    gain = [1.0]
    cell = cells.Cell("gain", DECAY.init, lambda p, h, x, dt: gain[0] * DECAY.step(p, h, x, dt, 1))
    particle = {"cell": cell, "hidden_size": 4, "batch_size": 16}
    [before] = swarm.evaluate([particle], *task(), epochs=1)
    gain[0] = 0.0
    [after] = swarm.evaluate([particle], *task(), epochs=1)
    assert after.val_loss != before.val_loss
    assert np.ptp(after.predict(np.random.default_rng(0).normal(size=(3, 8, 2)))) == 0


def counting(params, h, x, dt, calls=[]):  # noqa: B006
    calls.append(1)
    return h + len(calls)


def writing(params, h, x, dt):
    params["bias"] = params["bias"] + 1
    return h


def broken(step=lambda p, h, x, dt: h, init=DECAY.init, **more):
    return {"cell": cells.Cell("mine", init, step, **more), "hidden_size": 4}


@pytest.mark.parametrize(
    ("particle", "cause"),
    [
        (broken(lambda p, h, x, dt: x), r"'mine' must return .* shape \(4,\); got shape \(2,\)"),
        (broken(lambda p, h, x, dt: (h, h)), "'mine' must return .* tuple"),
        (broken(lambda p, h, x, dt: h @ p["input"]), "'mine', step.* TypeError"),
        (broken(lambda p, h, x: h), r"'mine', step\(params, state, x, dt\)"),
        (broken(lambda p, h, x, dt: h if dt > 1 else -h), "'mine', step.* pure"),
        (broken(lambda p, h, x, dt: np.tanh(h)), "'mine', step.* pure"),
        (broken(counting), "'mine' differs from one call to the next"),
        (broken(writing), "'mine' changes its params"),
        (
            broken(lambda p, *_: p, lambda key, i, h: np.random.default_rng().normal(size=h)),
            "'mine' differs",
        ),
        (broken(init=lambda key, i, h: {"n": 3}), r"'mine' .* params\['n'\] is int"),
        (broken(hyperparameters={"dropout": 0.1}), "Rename dropout"),
        (
            broken(
                lambda p, h, x, dt: cells.GRU.step(p, h, x, dt) - h.mean(),
                cells.GRU.init,
                pads=True,
            ),
            "'mine' has pads=True",
        ),
        (broken(state_size=lambda i, h: h - 1), "state_size of the cell 'mine'"),
        (broken(state_size=lambda h: h), "'mine', state_size.* TypeError"),
        ({"cell": cells.from_flax("five", lambda _: linen.SimpleCell(5))}, "'five' must be hidden"),
        ({"cell": "gur"}, "Did you mean 'gru'"),
        ({"cell": len}, "cells.Cell"),
        ({"cell": DECAY, "sped": 1}, "Did you mean 'speed'"),
        ({"cell": "gru", "mode": "gated"}, "'gru' has no mode"),
        ({"cell": "ltc", "backbone_depth": 2}, "'ltc' has no backbone_depth"),
        ({"layers": 0}, "layers"),
        ({"layers": 10**6}, "layers"),
        ({"wiring": WIRING}, "2 features"),
        ({"wiring": WIRING, "hidden_size": 9}, "wired CfC has no hidden_size"),
        ({"wiring": WIRING, "layers": 2}, "wired CfC has no layers"),
        ({"wiring": "ncp"}, "cfc.Wiring"),
        ({"optimizer": optax.adam(0.1)}, "function of the learning rate"),
        ({"optimizer": optax.lbfgs}, "only the gradients"),
    ],
)
def test_mistakes_are_named(particle, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        swarm.evaluate([particle], *task())


def test_a_users_cell_may_pad_as_the_built_in_ones_do():
    copy = cells.Cell("copy", cells.GRU.init, cells.GRU.step, pads=True)
    particles = [{"cell": cell, "hidden_size": 8, "batch_size": 16} for cell in (copy, "gru")]
    own, built_in = swarm.evaluate(particles, *task(), epochs=1, backend="jax")
    assert own.val_loss == built_in.val_loss
