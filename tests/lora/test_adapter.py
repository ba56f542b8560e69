import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from liquidjax import LiquidJaxError, cfc, lora
from liquidjax.lora.adapter import pad, scaling, trim
from tests.lora.common import SPEC, bits, network, trained, update

KEY = jax.random.key(0)
X = np.random.default_rng(1).normal(size=(30, 3)).astype(np.float32)


def forecast(params, x=X, **seam):
    return cfc.readout(SPEC, params, cfc.unroll(SPEC, params, x, **seam)[0], **seam)


@jax.jit
def adapted(params, adapter, x=X):
    return forecast(params, x, affine=lora.affine(adapter))


def fit(adapter, params, **options):
    """Twenty steps of AdamW towards another network's forecasts."""
    goal, optimizer = forecast(network(seed=5)), optax.adamw(0.02, weight_decay=0.1)

    def loss(adapter):
        return ((forecast(params, affine=lora.affine(adapter, KEY, **options)) - goal) ** 2).mean()

    def step(carry, _):
        adapter, state = carry
        value, gradient = jax.value_and_grad(loss)(adapter)
        updates, state = optimizer.update(gradient, state, adapter)
        return (optax.apply_updates(adapter, updates), state), value

    (adapter, _), losses = jax.lax.scan(step, (adapter, optimizer.init(adapter)), length=20)
    return adapter, losses


def test_a_new_adapter_changes_nothing():
    params = network()
    adapter = lora.init(KEY, params, 4)
    assert list(adapter) == [f"{name}.kernel" for name in sorted(params)]
    assert adapter["readout.kernel"].b.shape == (4, 1)
    assert bits(adapted(params, adapter)) == bits(jax.jit(forecast)(params))
    assert bits(lora.apply(params, adapter)) == bits(params)
    merged, report = lora.merge(params, adapter)
    assert bits(merged) == bits(params)
    assert report.parameters_changed == 0


@pytest.mark.parametrize(("rslora", "scale"), [(False, 1.5), (True, 3.0)])
def test_the_update_follows_its_equation(float64, rslora, scale):
    params = network(dtype=float)
    adapter = trained(params, alpha=6, rslora=rslora, targets="input")
    layer, factors = params["input"], adapter["input.kernel"]
    kernel = layer["kernel"] + 0.5 * scale * factors.a @ factors.b
    y = lora.affine(adapter, scale=0.5)("input", layer, X.astype(float))
    np.testing.assert_allclose(y, X @ kernel + layer["bias"], atol=1e-13)
    np.testing.assert_allclose(lora.apply(params, adapter, 0.5)["input"]["kernel"], kernel)


def test_merged_and_unmerged_forecasts_agree_over_a_long_sequence():
    params, x = network(), np.random.default_rng(2).normal(size=(20_000, 3)).astype(np.float32)
    adapter = trained(params, alpha=8)
    unmerged = adapted(params, adapter, x)
    np.testing.assert_allclose(adapted(lora.merge(params, adapter)[0], {}, x), unmerged, atol=1e-5)
    assert abs(unmerged - adapted(params, {}, x)).mean() > 0.01


def test_ranks_train_as_one_batch_as_they_would_alone_and_leave_the_base(float64):
    params = jax.tree.map(jnp.asarray, network(dtype=float))
    before, targets = bits(params), ["recurrent", "readout"]

    def member(start, rank, alpha, dropout):
        return fit(start, params, scale=scaling(alpha, rank, rslora=True), dropout=dropout)

    settings = np.array([2, 4]), np.array([3.0, 4.0]), np.array([0.25, 0.0])
    starts = [pad(lora.init(KEY, params, rank, targets=targets), 4) for rank in (2, 4)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts)
    batch, losses = jax.jit(jax.vmap(member))(stacked, *settings)
    own = {"rslora": True, "dropout": 0.25}
    alone, _ = jax.jit(
        lambda: fit(lora.init(KEY, params, 2, alpha=3, targets=targets, **own), params)
    )()
    first = jax.tree.map(lambda x: x[0], batch)
    trimmed = trim(first, 2, 3.0, **own)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-9), trimmed, alone)
    jax.tree.map(np.testing.assert_array_equal, pad(trimmed, 4), first)
    assert (losses[:, -1] < losses[:, 0] / 2).all()
    assert len(jax.tree.leaves(alone)) == 4
    assert bits(params) == before


def test_adapter_dropout_drops_only_the_updates_inputs():
    layer, x = {"kernel": 10 * np.eye(400, dtype=np.float32)}, jnp.ones((5, 400))
    same = np.eye(400, dtype=np.float32)
    adapter = {f"{name}.kernel": lora.Factors(same, same, 400, dropout=0.2) for name in "pq"}
    np.testing.assert_array_equal(lora.affine(adapter)("p", layer, x), 11)
    p, q = (np.asarray(lora.affine(adapter, KEY)(name, layer, x)) for name in "pq")
    assert set(p.ravel()) == {10, 11.25}
    assert np.mean(p == 10) == pytest.approx(0.2, abs=0.03)
    assert (p != q).any()


@pytest.mark.parametrize(("base", "own"), [(np.float32, jnp.bfloat16), (jnp.bfloat16, np.float32)])
def test_an_adapter_has_its_own_dtype_and_the_model_keeps_its(base, own):
    params = network(dtype=base)
    adapter = trained(params, dtype=own, alpha=8)
    assert {leaf.dtype for leaf in jax.tree.leaves(adapter)} == {np.dtype(own)}
    y = adapted(params, adapter, X.astype(base))
    assert y.dtype == base
    wide = jax.tree.map(lambda x: x.astype(np.float32), (params, adapter))
    np.testing.assert_allclose(y.astype(np.float32), adapted(*wide), atol=0.03)


def test_targets_are_chosen_by_path_in_any_pytree():
    matrix = jax.ShapeDtypeStruct((300, 2), jnp.bfloat16)
    block = {"q": {"kernel": matrix, "bias": np.ones(2)}, "qk": matrix, "ids": np.eye(2, dtype=int)}
    weights = {"blocks": [block, block], "out": (matrix, None, 3)}

    def chosen(targets):
        return list(jax.eval_shape(lambda: lora.init(KEY, weights, targets=targets)))

    assert len(chosen(None)) == 5
    assert chosen("q") == ["blocks.0.q.kernel", "blocks.1.q.kernel"]
    assert chosen(["1.q*", "out"]) == ["blocks.1.q.kernel", "blocks.1.qk", "out.0"]
    assert chosen(lambda path: path.endswith("0.qk")) == ["blocks.0.qk"]
    both, one = lora.init(KEY, weights, targets="qk"), lora.init(KEY, weights, targets="1.qk")
    assert bits(one["blocks.1.qk"]) == bits(both["blocks.1.qk"]) != bits(both["blocks.0.qk"])
    assert one["blocks.1.qk"].a.dtype == np.float32
    assert np.var(one["blocks.1.qk"].a) * 300 == pytest.approx(1, rel=0.1)


def test_the_adapted_head_takes_per_step_pooled_and_packed_states():
    head, rng = cfc.Head(6, 2, pooling="mean", norm=True), np.random.default_rng(3)
    per_step, params = dataclasses.replace(head, pooling=None), head.init(KEY)
    adapter = trained(params)
    assert list(adapter) == ["readout.kernel"]
    states, mask = rng.normal(size=(3, 4, 6)), np.arange(4) < np.array([[4], [0], [2]])

    def expected(z, valid):
        z = (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5)
        kernel = np.asarray(params["readout"]["kernel"]) + update(adapter["readout.kernel"])
        return z @ kernel * valid[..., None]

    @jax.jit
    def outputs():
        seam, pooled = {"affine": lora.affine(adapter)}, cfc.pool(states, mask, pooling="mean")
        return (
            per_step.apply(params, states, mask, **seam),
            head.apply(params, states, mask, **seam),
            head.apply(params, states[mask], boundaries=[0, 4, 4, 6], **seam),
            per_step.apply(params, pooled.values, pooled.valid_rows, **seam),
        )

    steps, *sequences = outputs()
    np.testing.assert_allclose(steps.values, expected(states, mask), atol=1e-5)
    means = np.stack([states[0].mean(0), states[1, 0], states[2, :2].mean(0)])
    for rows in sequences:
        np.testing.assert_allclose(rows.values, expected(means, mask.any(1)), atol=1e-5)


def test_head_and_backbone_adapters_compose():
    params = network()
    head, cell = trained(params, 2, targets="readout"), trained(params, 3, 1, targets="heads")
    whole = trained(params, seed=2)
    merged = lora.merge(params, [head, cell])[0]
    np.testing.assert_allclose(adapted(params, head | cell), adapted(merged, {}), atol=1e-6)
    nested = trained({"cell": params}, seed=2)
    stacked = lora.affine(head | cell, over=lora.affine(nested, under="cell"))
    np.testing.assert_allclose(forecast(params, affine=stacked), adapted(merged, whole), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p: lora.init(KEY, p, 0), "rank must be a whole number, at least 1; got 0"),
        (lambda p: lora.init(KEY, p, alpha=0), "alpha"),
        (lambda p: lora.init(KEY, p, dropout=1), "dropout"),
        (lambda p: lora.init(KEY, p, dtype="int8"), "floating point"),
        (lambda p: lora.init(KEY, p, dtype="flaot32"), "floating point"),
        (lambda p: lora.init(KEY, p, targets=["input", "redout"]), "Did you mean 'readout'"),
        (lambda p: lora.init(KEY, p, targets=[]), "nothing to adapt"),
        (lambda p: lora.init(KEY, p, targets=3), "targets must be patterns"),
        (lambda p: lora.init(KEY, {"a.b": X, "a": {"b": X}}), "the path 'a.b'"),
        (lambda p: lora.affine(trained({"cell": p})), "under="),
        (lambda p: lora.affine(trained(p), dropout=2), "dropout"),
        (lambda p: lora.affine(trained(p) | {"norm": X}), "full checkpoint"),
        (lambda p: lora.affine(trained(p))("input", p["heads"], X[:, [0] * 6]), r"\(6, 12\)"),
        (lambda p: lora.apply({}, trained(p)), "no such matrix"),
        (lambda p: lora.apply(p, {"w": lora.Factors(X[:, :0], X[:0], 1)}), "rank of at least 1"),
        (lambda p: pad(trained(p), 2), "rank 4"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        call(network())
