"""Units change nothing: of the inputs, of the targets or of time."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from liquidjax import LiquidJaxError, cells, swarm
from tests.swarm.common import DECAY, NETWORK, on_both_backends

FAST = NETWORK | {"learning_rate": 0.02}
SMALL = {"hidden_size": 8, "batch_size": 16, "learning_rate": 0.02}


def arrays(seed, count=64):
    rng = np.random.default_rng(seed)
    x, dt = rng.normal(size=(count, 8, 2)), rng.exponential(size=(count, 8))
    y = np.stack([np.tanh(x[..., 0] + 0.5 * x[..., 1]), x[..., 1] * np.exp(-dt)], axis=-1)
    return x, y, dt


def task(change=lambda *given: given):
    return [swarm.Sequences(*change(*arrays(seed))) for seed in (0, 1)]


def r_squared(outputs, y):
    return 1 - np.mean((outputs - y) ** 2, axis=(0, 1)) / y.var(axis=(0, 1))


@pytest.mark.parametrize(
    "particle",
    [FAST, FAST | {"mode": "gated"}, *(SMALL | {"cell": cell} for cell in ("ltc", "grud", "ssm"))],
    ids=["tau", "gated", "ltc", "grud", "ssm"],
)
def test_other_units_give_the_same_network(particle):
    def changed(x, y, dt):
        return x * [1e-6, 300] + [0, 1e9], 1e-3 * y + 50, 3.6e12 * dt

    plain, other = (
        swarm.evaluate([particle], *data, epochs=3)[0] for data in (task(), task(changed))
    )
    np.testing.assert_allclose(other.val_losses, 1e-6 * np.array(plain.val_losses), rtol=1e-3)
    np.testing.assert_allclose(other.train_losses, 1e-6 * np.array(plain.train_losses), rtol=1e-3)
    (x, _, dt), (far_x, far_y, far_dt) = arrays(2), changed(*arrays(2))
    found = other.predict(far_x, far_dt)
    np.testing.assert_allclose(1e3 * (found - 50), plain.predict(x, dt), atol=2e-3)
    assert other.score(swarm.Sequences(far_x, far_y, far_dt)) == pytest.approx(
        np.mean((found - far_y) ** 2), rel=1e-4
    )


@on_both_backends
def test_scaling_is_training_on_standard_targets_with_the_loss_in_the_users_units(float64, backend):
    def unlike(x, y, dt):
        return np.sign(x), y * [1e4, 1e-4], dt

    (x, y, _), validation = unlike(*arrays(0)), unlike(*arrays(1))

    def by_hand(own_x, own_y, dt):
        own_x, own_y, dt = unlike(own_x, own_y, dt)
        pairs = (own_x, x), (own_y, y)
        return *((own - a.mean((0, 1))) / a.std((0, 1)) for own, a in pairs), dt

    settings = {"epochs": 1, "backend": backend}
    [ours] = swarm.evaluate([FAST], *task(unlike), **settings)
    [theirs] = swarm.evaluate([ours.particle], *task(by_hand), scale=False, **settings)
    standard_x, _, dt = by_hand(*arrays(1))
    expected = y.mean((0, 1)) + y.std((0, 1)) * theirs.predict(standard_x, dt)
    np.testing.assert_allclose(ours.predict(validation[0], dt), expected, rtol=1e-8)
    assert ours.val_loss == pytest.approx(np.mean((expected - validation[1]) ** 2), rel=1e-8)


def test_a_small_target_is_learnt_beside_a_large_one():
    train, validation = task(lambda x, y, dt: (x, y * [1e4, 1e-4], dt))
    [trial] = swarm.evaluate([FAST | {"mode": "gated"}], train, validation)
    assert r_squared(trial.predict(validation), arrays(1)[1] * [1e4, 1e-4]).min() > 0.9


def test_a_few_wild_values_do_not_flatten_a_channel():
    def spoilt(x, y, dt):
        x[0, 0, 0] = 1e7
        return x, y, dt

    [trial] = swarm.evaluate([FAST], *task(spoilt))
    assert r_squared(trial.predict(task()[1]), arrays(1)[1])[0] > 0.8


def test_the_scaling_knows_nothing_of_validation():
    train, validation = task()
    far = task(lambda x, y, dt: (100 + x, 50 * y, 9 * dt))[1]
    usual, other = (swarm.evaluate([FAST], train, own, epochs=2)[0] for own in (validation, far))
    assert (usual.train_losses, usual.spec) == (other.train_losses, other.spec)


def test_an_own_cell_and_a_given_time_constant_are_in_the_users_units():
    slow = task(lambda x, y, dt: (x, y, 1000 * dt))
    for particle, changes in [
        (SMALL | {"cell": DECAY, "speed": 2.0}, {"speed": 2e-3}),
        (FAST | {"tau_max": 3.0}, {"tau_max": 3000.0}),
    ]:
        [plain] = swarm.evaluate([particle], *task(), epochs=2)
        [other] = swarm.evaluate([particle | changes], *slow, epochs=2)
        assert other.val_losses == pytest.approx(plain.val_losses, rel=1e-4)


@pytest.mark.parametrize("is_even", [True, False])
def test_a_reading_whose_dt_is_zero_is_not_lost(is_even):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 6, 1))
    dt = np.ones((600, 6)) if is_even else rng.exponential(size=(600, 6))
    dt[:, 0] = 0
    train, validation = swarm.Sequences.classes(x, x[:, 0, 0] > 0, dt).split(0.3)
    [trial] = swarm.evaluate([FAST], train, validation, metric="accuracy")
    assert trial.val_metric > 0.97


def gaussian(outputs, y):
    mean, log_deviation = outputs[..., 0], outputs[..., 1]
    return log_deviation + 0.5 * ((y[..., 0] - mean) * jnp.exp(-log_deviation)) ** 2


@on_both_backends
@pytest.mark.parametrize("unit", [1e-12, 1e4])
def test_an_own_loss_with_more_outputs_than_targets_is_learnt_in_any_unit(backend, unit, tmp_path):
    def noisy(seed):
        x, _, _ = arrays(seed, 256)
        mean, deviation = unit * (20 + x[..., 0]), unit * 0.3 * np.exp(0.5 * np.tanh(x[..., 1]))
        y = mean + deviation * np.random.default_rng(seed + 9).normal(size=mean.shape)
        return swarm.Sequences(x, y[..., None]), mean, deviation

    (train, *_), (validation, mean, deviation) = noisy(0), noisy(1)
    settings = {"loss": gaussian, "outputs": 2, "epochs": 15, "backend": backend}
    [trial] = swarm.evaluate([FAST | {"anneal": 1}], train, validation, **settings)
    found = trial.predict(validation)
    assert np.sqrt(np.mean((found[..., 0] - mean) ** 2)) < 0.15 * unit
    assert np.abs(found[..., 1] - np.log(deviation)).mean() < 0.15
    assert trial.val_loss == pytest.approx(trial.score(validation), abs=1e-3)
    trial.save(tmp_path)
    assert swarm.load(tmp_path).score(validation, gaussian) == pytest.approx(
        trial.score(validation)
    )


def test_an_output_that_is_a_logarithm_is_not_scaled_as_its_targets_are():
    def poisson(outputs, y):
        return (jnp.exp(outputs) - y * outputs)[..., 0]

    x = arrays(0, 256)[0]
    rate = 5000 * np.exp(0.3 * np.tanh(x[..., :1]))
    data = swarm.Sequences(x, np.random.default_rng(0).poisson(rate)).split()
    [trial] = swarm.evaluate([FAST], *data, loss=poisson, epochs=10)
    assert np.abs(trial.predict(x) - np.log(rate)).mean() < 0.03


def test_a_value_far_from_zero_is_exported_whole_and_refused_where_it_cannot_be(tmp_path):
    runtime = pytest.importorskip("onnxruntime")

    def far(x, y, dt):
        x[::2, 1::2, 0] = np.nan
        return 1e8 + x, 1e8 + y, dt

    model = swarm.evaluate([FAST | {"pooling": "mean"}], *task(far), epochs=1)[0].model
    model.export(tmp_path / "far.onnx")
    session, state, (x, _, dt) = (
        runtime.InferenceSession(tmp_path / "far.onnx"),
        model.start(),
        far(*arrays(2)),
    )
    for row, gap in zip(x[0], dt[0], strict=True):
        outputs, state = session.run(None, {"state": state, "x": row, "dt": np.float32([gap])})
    np.testing.assert_allclose(outputs, model.predict(x, dt)[0, -1], rtol=0, atol=1e-4)
    with pytest.raises(LiquidJaxError, match="Subtract a constant"):
        swarm.evaluate([FAST], *task(far), loss=lambda o, y: abs(o - y).mean(axis=-1))


def test_training_further_and_adapting_keep_the_first_scaling():
    [first] = swarm.evaluate([FAST], *task(lambda x, y, dt: (50 * x, 9 + y, dt)), epochs=2)
    moved = task(lambda x, y, dt: (70 * x, 8 + y, dt))
    [further] = swarm.evaluate([{"learning_rate": 1e-30}], *moved, init=first, epochs=1)
    adapted = swarm.adapt(first, *moved, rank=1, learning_rate=1e-30, epochs=1)
    for trial in (further, adapted):
        assert trial.val_loss == pytest.approx(first.score(moved[1]), rel=1e-4)
        np.testing.assert_allclose(trial.predict(moved[1]), first.predict(moved[1]), rtol=1e-5)


def test_networks_keep_their_scaling_in_a_model_of_ones_own():
    data = task(lambda x, y, dt: (50 * x, 9 + y, dt))
    one, other = swarm.evaluate([FAST, FAST | {"seed": 1}], *data, epochs=1)
    both = swarm.Model(networks=one.model.networks + other.model.networks)
    expected = (one.predict(data[1]) + other.predict(data[1])) / 2
    np.testing.assert_allclose(both.predict(data[1]), expected, rtol=1e-6)
    [stranger] = swarm.evaluate([FAST], *task(), epochs=1)
    with pytest.raises(LiquidJaxError, match="different data"):
        swarm.Model(networks=one.model.networks + stranger.model.networks)


def test_durations_mean_the_same_in_any_unit_and_are_not_mixed_with_numbers():
    x, y, _ = arrays(0)
    gaps = np.random.default_rng(0).integers(1, 4, (64, 8)).astype("m8[m]")
    data = swarm.Sequences(x, y, gaps)
    model = swarm.evaluate([FAST], data, data, epochs=1)[0].model
    np.testing.assert_array_equal(
        found := model.predict(x, gaps.astype("m8[ns]")), model.predict(data)
    )
    first, _ = model.step(model.start(), x[0, 0], pd.Timedelta(gaps[0, 0]))
    np.testing.assert_allclose(first, found[0, 0], atol=1e-5)
    at_once = [model.step(model.start(), x[0, 0], zero)[0] for zero in (0, pd.Timedelta(0))]
    np.testing.assert_array_equal(*at_once)
    with pytest.raises(LiquidJaxError, match="unit is not known"):
        model.predict(x, gaps.astype(float))
    with pytest.raises(LiquidJaxError, match=r"pd\.Timedelta"):
        model.step(model.start(), x[0, 0], 5.0)


def test_the_default_space_follows_the_datas_time_and_suits_any_cell():
    def spaces(cell):
        data = task()[0], task(lambda x, y, dt: (x, y, 60 * dt))[0]
        return [swarm.default_space(own, cell) for own in data]

    seconds, minutes = (space["tau_max"] for space in spaces("cfc"))
    assert (minutes.low, minutes.high) == pytest.approx((60 * seconds.low, 60 * seconds.high))
    for cell in (*cells.BUILT_IN, DECAY):
        swarm.Search(spaces(cell)[0], *task())
    with pytest.raises(LiquidJaxError, match="Did you mean 'gru'"):
        spaces("grru")
