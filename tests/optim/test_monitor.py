import json
import mmap
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from liquidjax import LiquidJaxError, optim
from liquidjax.optim.monitoring import logbook
from liquidjax.optim.monitoring.tensorboard import write_curves

MONITOR = optim.Monitor(window=40)
PARAMS = {"layer": {"kernel": np.array([1.0, -2.0], np.float32)}, "bias": np.float32(0.5)}


@jax.jit
def record(losses, norms, count):
    """The monitor's statistics and flags after the first `count` of these steps."""

    def step(i, state):
        return MONITOR.update(state, losses[i], {"w": norms[i]})

    state = jax.lax.fori_loop(0, count, step, MONITOR.init({"w": 0.0}))
    return MONITOR.statistics(state), MONITOR.flags(state)


def on_device(losses, norms=1.0):
    def padded(values):
        return np.resize(np.broadcast_to(values, len(losses)), 200).astype(float)

    return jax.device_get(record(padded(losses), padded(norms), len(losses)))


def on_host(losses, norms=1.0, monitor=MONITOR):
    log = optim.Logbook(monitor, log_frequency=None)
    curves = {"loss": np.asarray(losses), "gradient_norm": np.broadcast_to(norms, len(losses))}
    log.extend(curves, len(losses), 1.0)
    return log


@pytest.mark.parametrize("count", [2, 17, 40, 41, 133])
def test_window_statistics_equal_numpys(float64, count):
    losses = 5 + np.random.default_rng(count).normal(size=count).cumsum()
    last = losses[-40:]
    slope = np.polyfit(np.arange(len(last)), last, 1)[0]
    expected = (len(last), last[-1], last.mean(), last.std(), last.min(), last.max(), slope)
    np.testing.assert_allclose(on_device(losses)[0]["loss"][:7], expected, rtol=1e-10)
    np.testing.assert_allclose(on_host(losses).statistics()["loss"][:7], expected, rtol=1e-10)


STEP = np.arange(60)
NOISE = np.random.default_rng(0).normal(size=60)
FALL = 3 - 0.02 * STEP


@pytest.mark.parametrize(
    ("losses", "norms", "raised", "trend"),
    [
        ([], 0.0, set(), "flat"),
        (FALL, 1.0, set(), "falling"),
        (-FALL, 1.0, set(), "rising"),
        (FALL - 10, 1.0, set(), "falling"),
        (np.exp(-STEP / 8), 1.0, set(), "falling"),
        (FALL + 0.2 * NOISE, 1.0, set(), "falling"),
        (np.full(60, np.float32(2.3)), 1.0, {"plateaued"}, "flat"),
        (np.full(9, 2.3), 1.0, set(), "flat"),
        (np.zeros(20), 1.0, {"plateaued"}, "flat"),
        (-4 + 0.2 * NOISE, 1.0, {"plateaued"}, "flat"),
        (1e-9 * FALL, 1.0, set(), "falling"),
        (10 + 0.5 * (-1) ** STEP, 1.0, {"oscillating", "plateaued"}, "flat"),
        (10 + 0.5 * (-1) ** STEP[:10], 1.0, {"oscillating", "plateaued"}, "flat"),
        (10 + 1e-4 * (-1) ** STEP, 1.0, {"plateaued"}, "flat"),
        (FALL + 0.2 * np.sin(STEP), 1.0, {"oscillating"}, "falling"),
        (9.0 ** STEP[:30], 1.0, set(), "rising"),
        (np.where(STEP == 59, 1e6, 1 + 0.1 * NOISE), 1.0, set(), "rising"),
        (FALL, np.where(STEP == 50, 101, 1), {"exploding"}, "falling"),
        (FALL, 99.0, set(), "falling"),
        (FALL, 1e-9, {"vanishing"}, "falling"),
        (FALL, np.where(STEP == 50, np.nan, 1), {"non_finite"}, "falling"),
        (np.where(STEP == 59, np.inf, FALL), 1.0, {"non_finite"}, "flat"),
    ],
)
def test_flags_and_trend_on_device_and_host(losses, norms, raised, trend):
    statistics, flags = on_device(losses, norms)
    assert {name for name in flags if flags[name]} == raised
    assert statistics["loss"].trend == trend
    assert set(on_host(losses, norms).flags()) == raised


def test_minibatch_noise_never_oscillates():
    rng = np.random.default_rng(0)
    for count in (10, 20, 50, 100) * 50:
        halves = rng.normal(size=(count // 2, 1)) * [1, -1]  # An epoch of two batches.
        for noise in (rng.normal(size=count), rng.standard_t(2, count) ** 2, halves.ravel()):
            assert "oscillating" not in on_host(1 + 0.1 * noise, monitor=None).flags()


def test_thresholds_are_settings():
    strict = optim.Thresholds(exploding=5, vanishing=2, plateau=0.9, min_samples=4)
    log = on_host(FALL[:4], [1, 6, 3, 3], optim.Monitor(thresholds=strict))
    assert log.flags() == ("exploding", "vanishing", "plateaued")


def bowl(params):
    return 1 + (params["layer"]["kernel"] ** 2).sum() + jnp.exp(params["bias"]) - params["bias"]


def train(tx, steps):
    def step(carry, _):
        params, state = carry
        loss, grads = jax.value_and_grad(bowl)(params)
        updates, state = tx.update(grads, state, params, value=loss)
        return (optax.apply_updates(params, updates), state), (loss, grads, updates, state)

    return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), length=steps)


def test_a_wrapped_optimizer_trains_the_same_and_records_gradients_before_clipping():
    rate = optax.linear_schedule(0.01, 0.0, 100)
    tx = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(rate))
    (plain, _), _ = train(tx, 30)
    (watched, state), (losses, grads, updates, _) = jax.device_get(
        train(MONITOR.wrap(tx, rate), 30)
    )
    jax.tree.map(np.testing.assert_array_equal, watched, jax.device_get(plain))

    def norms(tree):
        return np.linalg.norm(np.column_stack(jax.tree.leaves(tree)), axis=1)

    expected = {
        "loss": losses,
        "learning_rate": 0.01 * (1 - np.arange(30) / 100),
        "gradient_norm": norms(grads),
        "gradient_norm/bias": norms(grads["bias"]),
        "gradient_norm/layer/kernel": norms(grads["layer"]),
        "update_norm": norms(updates),
    }
    means = {name: figures.mean for name, figures in MONITOR.statistics(state).items()}
    assert means == pytest.approx({name: expected[name].mean() for name in expected}, rel=1e-5)


def test_runs_under_vmap_raise_their_own_flags():
    @jax.jit
    @jax.vmap
    def flags_after(rate):
        (_, state), _ = train(MONITOR.wrap(optax.sgd(rate)), 30)
        return MONITOR.flags(state)

    flags = jax.device_get(flags_after(np.array([0.01, 1e-9, 1.1, 1e4], np.float32)))
    calm, stuck, growing, broken = ({n for n in flags if flags[n][i]} for i in range(4))
    assert (calm, stuck, growing) == (set(), {"plateaued"}, {"exploding"})
    assert "non_finite" in broken


def test_a_metric_that_is_switched_off_is_not_kept_and_raises_nothing():
    monitor = optim.Monitor(metrics=["loss"])
    state = monitor.update(monitor.init(PARAMS), 1.0, {"w": np.inf}, {"w": 1.0}, 0.1)
    state = jax.device_get(monitor.record_loss(state, 3.0))
    assert (list(state.rings), state.steps) == (["loss"], 1)
    assert monitor.statistics(state)["loss"].mean == 2
    assert not any(monitor.flags(state).values())
    assert on_host(FALL, np.inf, monitor).flags() == ()


@pytest.fixture(scope="module")
def states():
    """A wrapped optimizer's state after each of 100 steps, and those steps' losses."""
    _, (losses, _, _, states) = jax.device_get(train(MONITOR.wrap(optax.sgd(0.01), 0.01), 100))
    return [jax.tree.map(lambda leaf, i=i: leaf[i], states) for i in range(100)], losses


@pytest.mark.parametrize("stride", [1, 25])
def test_the_logbook_writes_a_line_every_so_many_steps_and_reports(states, stride, monkeypatch):
    (states, losses), lines, clock = states, [], types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(logbook, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    log = optim.Logbook(MONITOR, write=lines.append)
    for state in states[stride - 1 :: stride]:
        clock.now += 0.002 * stride
        log.follow(state)
    assert [line.split(" (")[0] for line in lines] == [
        f"step {step} | loss {losses[step - 1]:.5g}" for step in range(10, 101, 10)
    ]
    assert all("falling" in line and "rate 0.01 | 2 ms/step" in line for line in lines)

    report, usage = log.report(), log.usage()
    slope = np.polyfit(np.arange(40), losses[-40:], 1)[0]
    assert (report.steps, report.trend, report.flags) == (100, "falling", ())
    assert (report.first_loss, report.best_loss) == (losses[0], losses[-1])
    assert report.rate == pytest.approx(-slope, rel=1e-5)
    assert report.relative_rate == pytest.approx(-slope / losses[-40:].mean(), rel=1e-5)
    assert (usage.seconds, usage.step_seconds) == pytest.approx((0.2, 0.002))
    assert usage.peak_host_mb >= usage.host_mb > 50


def test_a_loss_without_a_step_and_a_reset(states):
    log = optim.Logbook(MONITOR, log_frequency=None)
    log.follow(states[0][4])
    log.record_loss(np.nan)
    report = json.loads(json.dumps(log.report().to_json(), allow_nan=False))
    assert (report["steps"], report["loss"], report["flags"]) == (5, None, ["non_finite"])
    assert report["metrics"]["loss"]["samples"] == 6
    log.reset()
    assert log.report() == optim.Logbook().report()
    log.follow(states[0][6])
    assert (log.steps, log.report().first_loss, log.flags()) == (2, states[1][5], ())


def test_a_first_loss_that_was_missed_is_unknown(states):
    log = optim.Logbook(MONITOR, log_frequency=None)
    log.follow(states[0][-1])
    assert (log.steps, log.report().first_loss) == (100, None)


def test_the_peak_of_memory_counts_what_was_freed_between_readings():
    log = optim.Logbook()
    before = log.usage().host_mb
    with mmap.mmap(-1, 8 * 10**7) as fresh:  # An array could reuse memory that is resident already.
        fresh[:: mmap.PAGESIZE] = bytes(len(range(0, len(fresh), mmap.PAGESIZE)))
    assert log.usage().peak_host_mb > before + 70


def test_the_monitor_is_found_inside_another_transformation():
    (_, state), _ = train(optax.apply_if_finite(MONITOR.wrap(optax.sgd(0.01)), 3), 5)
    log = optim.Logbook(MONITOR)
    log.follow(state)
    assert log.steps == MONITOR.statistics(jax.device_get(state))["loss"].samples == 5
    with pytest.raises(LiquidJaxError, match="several networks"):
        log.follow((state, state))


def test_an_integer_among_the_parameters_has_no_gradient():
    params = {"w": 1.0, "count": 3}
    grads = jax.grad(lambda p: p["w"] * p["count"], allow_int=True)(params)
    state = jax.device_get(MONITOR.update(MONITOR.init(params), grads=grads))
    assert MONITOR.statistics(state)["gradient_norm"].current == 3


def test_a_fault_stays_raised_after_the_window_has_passed_but_a_plateau_does_not():
    log = on_host(10 + 0.5 * (-1) ** STEP, 500.0)
    assert log.flags() == ("exploding", "plateaued", "oscillating")
    log.extend({"loss": FALL, "gradient_norm": np.ones(60)}, 60, 1.0)
    assert log.flags() == ("exploding", "oscillating")


def test_tensorboard_reads_the_curves_back(states, tmp_path):
    pytest.importorskip("tensorboardX")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def read(folder, name):
        points = events.EventAccumulator(str(tmp_path / folder)).Reload().Scalars(name)
        return [(point.step, point.value) for point in points]

    with optim.Logbook(MONITOR, log_frequency=None, tensorboard=tmp_path / "live") as log:
        for state in states[0][19::20]:
            log.follow(state)
    assert read("live", "loss") == list(enumerate(states[1], 1))
    assert len(read("live", "gradient_norm/layer/kernel")) == 100
    write_curves(tmp_path / "whole", {"val_loss": [2.0, None, 0.5, np.nan]})
    assert read("whole", "val_loss") == [(1, 2.0), (3, 0.5)]


def test_tensorboard_without_its_extra_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(LiquidJaxError, match=r"liquidjax\[tensorboard\]"):
        optim.Logbook(tensorboard=tmp_path)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: optim.Monitor(window=0), "window"),
        (lambda: optim.Monitor(metrics=["los"]), "Did you mean 'loss'"),
        (lambda: optim.Monitor(metrics=iter(["loss"])), "list of names"),
        (lambda: MONITOR.wrap(optax.adam), "such as optax.adam"),
        (lambda: optim.Logbook(write=None), "write must be a function"),
        (lambda: optim.Logbook(tensorboard=True), "folder's path"),
        (lambda: optim.Thresholds(exploding=0), "exploding"),
        (lambda: optim.Logbook(log_frequency=0), "log_frequency"),
        (lambda: optim.Logbook().record_loss("low"), "one number"),
        (lambda: optim.Logbook().follow(optax.EmptyState()), "state of a monitor"),
        (lambda: MONITOR.update(MONITOR.init(), loss=np.ones(3)), r"shape \(3,\)"),
        (lambda: MONITOR.update(MONITOR.init(), grads=PARAMS), "Give `init` the parameters"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(LiquidJaxError, match=cause):
        mistake()
