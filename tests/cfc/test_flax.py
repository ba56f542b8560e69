"""The Flax modules give what the functions do, alone and in Flax's RNNs."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from liquidjax import LiquidJaxError, LiquidJaxWarning, cfc, optim

SPEC = cfc.Spec(3, 5, 2, "gated", backbone_width=6, mixed_memory=True)
DROPPING = dataclasses.replace(SPEC, dropout=0.5)
RNG = np.random.default_rng(0)
X, DT = RNG.normal(size=(5, 7, 3)).astype("f"), RNG.exponential(size=(5, 7)).astype("f")
TIMED = np.dstack([X, DT])  # The batch is as large as the network, which trips ncps up.
KEY = jax.random.key(0)


@jax.jit
def functional(params, dt=DT, mask=None):
    hidden, state = jax.vmap(lambda *row: cfc.unroll(SPEC, params, *row))(X, dt, mask)
    return cfc.readout(SPEC, params, hidden), state


def assert_close(seen, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), seen, wanted)


def test_linen_alone_and_in_its_rnn():
    model, mask = cfc.linen.CfC(SPEC), DT < 1.5
    variables = model.init(KEY, X)
    params = variables["params"]
    assert_close(model.apply(variables, X, DT, mask), functional(params, DT, mask))
    assert_close(model.apply(variables, X[0], DT[0])[0], functional(params)[0][0])

    rnn = nn.RNN(cfc.linen.CfCCell(SPEC), return_carry=True)
    inside = jax.jit(rnn.init)(KEY, TIMED)
    params = inside["params"]["cell"]
    assert_close(rnn.apply(inside, TIMED)[::-1], functional(params))
    assert_close(rnn.apply(inside, X)[::-1], functional(params, np.ones_like(DT)))
    assert_close(
        jax.jit(jax.grad(lambda v: rnn.apply(v, TIMED)[1].sum()))(inside)["params"]["cell"],
        jax.grad(lambda p: functional(p)[0].sum())(params),
    )


def test_linen_drops_out_only_when_asked():
    model = cfc.linen.CfC(DROPPING)
    variables = {"params": cfc.init(KEY, SPEC)}
    assert_close(model.apply(variables, X, DT), functional(variables["params"]))
    twins = np.stack([X[0], X[0]])
    first, second = model.apply(variables, twins, deterministic=False, rngs={"dropout": KEY})[0]
    assert not np.allclose(first, second)


def test_nnx_alone_and_in_its_rnn():
    model = cfc.nnx.CfC(SPEC, rngs=nnx.Rngs(0))
    assert_close(model(X, DT), functional(model.params))
    _, state = model(X[:, :4], DT[:, :4])
    assert_close(model(X[:, 4:], DT[:, 4:], state=state)[1], functional(model.params)[1])

    rnn = nnx.RNN(cfc.nnx.CfCCell(SPEC, model.params), return_carry=True)
    assert_close(rnn(TIMED)[::-1], functional(model.params))
    gradient = nnx.grad(lambda rnn: rnn(TIMED)[1].sum())(rnn)
    wanted = jax.grad(lambda p: functional(p)[0].sum())(model.params)
    assert_close(nnx.to_pure_dict(gradient)["cell"], wanted)


def test_nnx_trains_and_drops_out_until_eval():
    model = cfc.nnx.CfC(DROPPING, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-2), wrt=nnx.Param)

    def loss(model):
        return ((model(X, DT)[0] - 1) ** 2).mean()

    @nnx.jit
    def step(model, optimizer):
        value, gradient = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradient)
        return value

    losses = [step(model, optimizer) for _ in range(40)]
    assert losses[-1] < losses[0] / 5
    assert loss(model) != loss(model)
    model.eval()
    assert_close(model(X, DT), functional(model.params))

    rnn = nnx.RNN(cfc.nnx.CfCCell(DROPPING, model.params, rngs=nnx.Rngs(1)))
    assert not np.allclose(rnn(TIMED), functional(model.params)[0], atol=1e-3)
    rnn.eval()
    assert_close(rnn(TIMED), functional(model.params)[0])


def test_the_rnns_run_in_half_precision():
    params = cfc.init(KEY, SPEC)
    half, timed = jax.tree.map(lambda a: jnp.asarray(a, jnp.bfloat16), (params, TIMED))
    for outputs in (
        nn.RNN(cfc.linen.CfCCell(SPEC)).apply({"params": {"cell": half}}, timed),
        nnx.RNN(cfc.nnx.CfCCell(SPEC, half))(timed),
    ):
        assert outputs.dtype == jnp.bfloat16
        np.testing.assert_allclose(outputs.astype("f"), functional(params)[0], atol=0.03)


def test_dt_may_be_a_list():
    model = cfc.nnx.CfC(SPEC, rngs=nnx.Rngs(0))
    assert_close(model(X, DT.tolist()), functional(model.params))


def test_another_networks_weights_do_not_pass_unnoticed():
    params, forgetful = cfc.init(KEY, SPEC), dataclasses.replace(SPEC, mixed_memory=False)
    with pytest.raises(LiquidJaxError, match=r"'memory.* where the spec has none"):
        cfc.linen.CfC(forgetful).apply({"params": params}, X)
    with pytest.warns(LiquidJaxWarning, match="no use for the layers memory"):
        cfc.unroll(forgetful, params, X[0])
    with pytest.raises(LiquidJaxError, match="kernel of heads"):
        cfc.unroll(dataclasses.replace(SPEC, mode="tau"), params, X[0])
    with pytest.raises(LiquidJaxError, match=r"params has \['params'\]"):
        cfc.unroll(SPEC, {"params": params}, X[0])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cfc.nnx.CfC(3, 5), "cfc.Spec"),
        (lambda: cfc.nnx.CfC(SPEC, nnx.Rngs(0)), "got Rngs"),
        (lambda: cfc.nnx.CfC(SPEC, rngs=nnx.Rngs(0))(X, state=(DT, DT)), "concatenate"),
        (lambda: cfc.linen.CfC(SPEC).apply(cfc.init(KEY, SPEC), X), "has no weights"),
        (lambda: cfc.nnx.CfC(SPEC), "rngs"),
        (lambda: cfc.nnx.CfC(SPEC, cfc.init(KEY, cfc.Spec(3, 4))), "shapes"),
        (lambda: cfc.linen.CfC(SPEC).init(KEY, TIMED), "x must have shape"),
        (lambda: cfc.linen.CfC(SPEC).init(KEY, X, DT.T), "dt must have shape"),
        (lambda: nn.RNN(cfc.linen.CfCCell(SPEC)).init(KEY, X[..., :2]), "dt as the last"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        call()


@pytest.mark.parametrize("kind", ["CfC", "CfCCell"])
def test_a_view_refuses_a_setting_that_no_module_takes(kind):
    module = getattr(cfc.nnx, kind)(DROPPING, rngs=nnx.Rngs(0))
    assert module.set_view(deterministic=False, decode=True) == {"decode": True}
    if hasattr(nnx, "view"):  # Flax has it from 0.12.4.
        both = nnx.Sequential(module, nnx.BatchNorm(2, rngs=nnx.Rngs(0)))
        ours, norm = nnx.view(both, deterministic=True, use_running_average=True).layers
        assert (ours.deterministic, norm.use_running_average) == (True, True)
        assert not module.deterministic
        with pytest.raises(ValueError, match="determinstic"):
            nnx.view(both, determinstic=True)


def test_a_monitor_records_inside_an_nnx_optimizer():
    monitor, model = optim.Monitor(), nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, monitor.wrap(optax.sgd(0.1)), wrt=nnx.Param)

    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(X) ** 2).mean())(model)
        optimizer.update(model, grads, value=loss)
        return loss, jnp.linalg.norm(grads["kernel"][...])

    log = optim.Logbook(monitor)
    losses, norms = np.transpose([run(model, optimizer) for run in (step, nnx.jit(step))])
    log.follow(optimizer.opt_state)
    assert log.steps == 2
    assert losses[1] < losses[0]
    for found in (log.statistics(), monitor.statistics(optimizer)):
        (kernel,) = (name for name in found if "kernel" in name)
        assert_close((found["loss"].mean, found[kernel].current), (losses.mean(), norms[1]))
