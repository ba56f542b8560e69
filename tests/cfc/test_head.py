import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from liquidjax import LiquidJaxError, cfc

POOLINGS = {
    "mean": lambda steps: steps.mean(axis=0),
    "max": lambda steps: steps.max(axis=0),
    "first": lambda steps: steps[0],
    "last": lambda steps: steps[-1],
}
# Whole, padded on the right, on the left, with gaps, and empty.
MASK = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
# Negative, so that a maximum over zeroed padding would show.
STATES = np.where(MASK[..., None], -np.random.default_rng(0).uniform(1, 2, (5, 4, 3)), np.nan)


def check(rows, pooling, documents):
    expected = [POOLINGS[pooling](steps) if len(steps) else np.zeros(3) for steps in documents]
    np.testing.assert_allclose(rows.values, expected, rtol=1e-6, equal_nan=False)
    assert rows.counts.tolist() == [len(steps) for steps in documents]
    assert rows.valid_rows.tolist() == [len(steps) > 0 for steps in documents]


@pytest.mark.parametrize("pooling", POOLINGS)
def test_pooling_sees_only_visible_steps(pooling):
    rows = jax.jit(cfc.pool, static_argnames="pooling")(STATES, MASK, pooling=pooling)
    check(rows, pooling, [states[mask] for states, mask in zip(STATES, MASK, strict=True)])


@pytest.mark.parametrize("pooling", POOLINGS)
def test_packed_documents_are_pooled_alone(pooling):
    states, mask = STATES.reshape(20, 3), MASK.ravel()
    boundaries = np.array([0, 0, 3, 9, 9, 16, 20, 20])
    rows = jax.jit(cfc.pool_packed, static_argnames="pooling")(
        states, boundaries, mask, pooling=pooling
    )
    check(rows, pooling, [states[i:j][mask[i:j]] for i, j in itertools.pairwise(boundaries)])


def test_no_steps_at_all_pool_to_invalid_rows():
    check(cfc.pool(np.zeros((2, 0, 3)), pooling="max"), "max", [[], []])
    check(cfc.pool_packed(np.zeros((0, 3)), [0, 0, 0]), "last", [[], []])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_summed_in_float32(dtype):
    states = np.full((4096, 1), 100, dtype)  # The sum is beyond float16, and bfloat16's digits.
    for rows in (
        cfc.pool(states, pooling="mean"),
        cfc.pool_packed(states, [0, 4096], pooling="mean"),
    ):
        assert rows.values.dtype == dtype
        assert rows.values.item() == 100


def test_the_head_pools_then_normalizes_then_projects(float64):
    head, rng = cfc.Head(3, 2, pooling="mean", norm=True, dropout=0.5), np.random.default_rng(1)
    params = jax.tree.map(lambda w: rng.normal(size=w.shape), jax.eval_shape(head.init, key()))
    z = np.nanmean(STATES[:4], axis=1)
    z = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)
    z = z * params["norm"]["scale"] + params["norm"]["bias"]
    expected = np.vstack([z @ params["readout"]["kernel"] + params["readout"]["bias"], [0, 0]])
    rows = jax.jit(head.apply)(params, STATES, MASK)
    np.testing.assert_allclose(rows.values, expected, atol=1e-12)
    assert rows.valid_rows.tolist() == [True] * 4 + [False]


@pytest.mark.parametrize("pooling", [None, "mean", "max"])
def test_hidden_nan_and_empty_rows_reach_no_gradient(pooling):
    head = cfc.Head(3, 2, pooling=pooling, norm=True)

    def loss(params, states):
        return (head.apply(params, states, MASK).values ** 2).sum()

    of_params, of_states = jax.jit(jax.grad(loss, (0, 1)))(head.init(key()), STATES)
    assert np.isfinite(cfc.flatten(of_params)).all()
    assert not np.asarray(of_states)[~MASK].any()
    assert np.asarray(of_states)[MASK].any()


def test_a_plain_head_on_a_cfcs_weights_is_its_readout():
    spec, hidden = cfc.Spec(2, 3, 2), STATES[0]
    params = cfc.unflatten(spec, jnp.linspace(-1, 1, 50))
    rows = cfc.Head(3, 2).apply(params, hidden)
    np.testing.assert_allclose(rows.values, cfc.readout(spec, params, hidden), rtol=1e-6)


def test_head_dropout_needs_a_key_and_comes_after_the_norm():
    head = cfc.Head(2000, 1, norm=True, dropout=0.25)
    params, states = head.init(key()), np.random.default_rng(2).normal(size=2000)
    plain, dropped = (
        np.asarray(head.apply(params, states, key=k, affine=lambda name, layer, z: z).values)
        for k in (None, key())
    )
    assert np.all(plain != 0)
    assert np.mean(dropped == 0) == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(dropped[dropped != 0], plain[dropped != 0] / 0.75, rtol=1e-6)
    assert np.var(params["readout"]["kernel"]) * 2000 == pytest.approx(1, rel=0.1)


def key():
    return jax.random.key(0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: cfc.pool(STATES, pooling="sum"), "mean, max, first, last"),
        (lambda: cfc.pool(STATES, MASK[0]), "mask must have shape"),
        (lambda: cfc.pool(np.ones(3)), "time, width"),
        (lambda: cfc.pool(np.ones((2, 3), int)), "floating point"),
        (lambda: cfc.pool_packed(STATES, [0, 5]), "steps, width"),
        (lambda: cfc.pool_packed(STATES[0], [1, 4]), "from 0 to the 4 steps"),
        (lambda: cfc.pool_packed(STATES[0], [0, 3]), "from 0 to the 4 steps"),
        (lambda: cfc.pool_packed(STATES[0], np.uint8([0, 3, 2, 4])), "never fall"),
        (lambda: cfc.pool_packed(STATES[0], [0.0, 4.0]), "whole numbers"),
        (lambda: cfc.Head(3, 1, dropout=1), "dropout"),
        (lambda: cfc.Head(3, 1).apply({}, STATES[0], boundaries=[0, 4]), "pooling"),
        (lambda: cfc.Head(4, 1).apply({}, STATES), "hidden must have shape"),
        (lambda: cfc.Head(3, 1, norm=True).apply({"readout": {}}, STATES), "no layer 'norm'"),
        (lambda: cfc.Head(3, 1).apply({"readout": {"kernel": STATES}}, STATES), "kernel"),
    ],
)
def test_mistakes_are_named(call, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        call()
