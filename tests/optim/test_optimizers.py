import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from liquidjax import LiquidJaxError, optim
from liquidjax.optim.optimizers import normal_for_each

STEPS = 300
BOTH = pytest.mark.parametrize("build", [optim.hn_adam, optim.bge_adam])


def gradients(seed=0):
    """A steady drift under noise that comes and goes, to take every branch of the rules."""
    rng = np.random.default_rng(seed)
    loudness = np.exp(2 * np.sin(np.arange(STEPS) / 20) - 2)

    def draw(*shape):
        return rng.normal(size=shape) + (loudness * rng.normal(size=(STEPS, *shape)).T).T

    return {"bias": draw(3), "kernel": draw(4, 3)}


def updates_of(tx, grads):
    def step(state, g):
        updates, state = tx.update(g, state)
        return state, updates

    return jax.lax.scan(step, tx.init(jax.tree.map(lambda g: g[0], grads)), grads)[1]


def hn_adam_by_hand(grads, rates, norm):
    m = v = largest = np.zeros_like(grads[0])
    for g, rate in zip(grads, rates, strict=True):
        power = norm - abs(m) / np.maximum(abs(m), abs(g))
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * abs(g) ** power
        largest = np.maximum(largest, v)
        yield -rate * m / (np.where(power < 2, largest, v) ** (1 / power) + 1e-8)


def bge_adam_by_hand(grads, rates, mean_normals):
    m = v = p = np.zeros_like(grads[0])
    for t, (g, rate, mean) in enumerate(zip(grads, rates, mean_normals, strict=True), 1):
        r = np.linalg.norm(g - m) / (np.linalg.norm(m) + 1e-8)
        b1 = np.clip(0.5 + 0.4 * (1 - r), 0.5, 0.9)
        b2 = np.clip(0.9 + 0.099 * (1 - r), 0.9, 0.999)
        m, v, p = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g, 0.5 * p + 0.5 * g
        correction = np.sqrt(1 - b2**t) / (1 - b1**t)
        yield -rate * (1 + 0.01 * mean) * correction * p / (np.sqrt(v) + 1e-8)


def schedule(step):
    return 0.01 / (1 + step.astype(float) / 50)


RATES = schedule(np.arange(STEPS))


def test_hn_adam_follows_its_rule_under_vmap_with_a_traced_norm_and_a_schedule(float64):
    grads, norms = gradients(), np.array([2.0, 2.6, 3.0, 4.0])
    grads["bias"][100:] *= 1e-2  # Now v shrinks, and its running maximum matters.
    ours = jax.jit(jax.vmap(lambda n: updates_of(optim.hn_adam(schedule, norm=n), grads)))(norms)
    for name in grads:
        theirs = [list(hn_adam_by_hand(grads[name], RATES, norm)) for norm in norms]
        np.testing.assert_allclose(ours[name], theirs, rtol=1e-9)


def test_bge_adam_follows_its_rule_under_vmap_with_a_traced_seed_and_a_schedule(float64):
    grads, seeds = gradients(), np.array([0, 7])

    @jax.jit
    @jax.vmap
    def run(seed):
        draws = jax.vmap(lambda t: normal_for_each(grads, seed, t))(jnp.arange(1, STEPS + 1))
        return updates_of(optim.bge_adam(schedule, seed=seed), grads), draws

    ours, draws = jax.device_get(run(seeds))
    for name, g in grads.items():
        theirs = [list(bge_adam_by_hand(g, RATES, z / np.sqrt(g[0].size))) for z in draws[name]]
        np.testing.assert_allclose(ours[name], theirs, rtol=1e-9)

    series = np.concatenate([draws["bias"], draws["kernel"]])
    assert (series.mean(), series.std()) == pytest.approx((0, 1), abs=0.1)
    np.testing.assert_allclose(np.corrcoef(series), np.eye(4), atol=0.2)


def test_bge_adam_is_unchanged_by_padding_that_it_is_told_of(float64):
    grads = gradients()
    padded = {
        "absent": np.zeros((STEPS, 5)),
        "bias": np.pad(grads["bias"], ((0, 0), (0, 4))),
        "kernel": np.pad(grads["kernel"], ((0, 0), (0, 2), (0, 4))),
    }
    sizes = {"absent": 0, "bias": 3, "kernel": 12}
    alone = updates_of(optim.bge_adam(0.01), grads)
    inside = jax.device_get(updates_of(optim.bge_adam(0.01, sizes=sizes), padded))
    np.testing.assert_allclose(inside["kernel"][:, :4, :3], alone["kernel"], rtol=1e-11)
    np.testing.assert_allclose(inside["bias"][:, :3], alone["bias"], rtol=1e-11)
    assert not inside["absent"].any()
    assert not inside["bias"][:, 3:].any()


@BOTH
def test_zero_and_tiny_gradients_give_finite_steps_in_the_weights_own_type(build):
    column = np.array([0, 0, 1e-30, 0, 1, 0, 0], np.float32)
    grads = {"w": np.stack([column, 0 * column], axis=1), "half": column.astype(jnp.bfloat16)}
    tx = optax.chain(optax.clip_by_global_norm(1.0), build(1e-3, eps=jnp.float32(1e-8)))
    updates = jax.device_get(updates_of(tx, grads))
    assert np.isfinite(updates["w"]).all()
    assert updates["half"].dtype == jnp.bfloat16
    assert not updates["w"][:2].any()
    assert not updates["w"][:, 1].any()
    assert updates["w"][4, 0] < 0


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (optim.hn_adam, {"norm": 1.5}, "from 2 to 4"),
        (optim.hn_adam, {"b1": 1.0}, "b1"),
        (optim.hn_adam, {"learning_rate": "fast"}, "learning_rate"),
        (optim.bge_adam, {"b1_range": 0.9}, "pair"),
        (optim.bge_adam, {"b2_range": (0.99, 0.9)}, "ends below"),
        (optim.bge_adam, {"eps": 0}, "eps"),
    ],
)
def test_mistakes_are_named(build, options, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        build(**{"learning_rate": 1e-3} | options)
