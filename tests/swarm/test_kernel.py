"""The CPU kernel against the equations in NumPy's float64. CI runs it under sanitizers too."""

import ctypes

import jax
import numpy as np
import pytest
from scipy.special import erf

from liquidjax import cfc, machine, swarm
from liquidjax.kernel.network import FusedNetwork
from liquidjax.networks import CfC
from liquidjax.optim import Monitor
from liquidjax.swarm import losses
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.native import NativeLoop
from liquidjax.swarm.training.network import PaddedNetwork
from tests.swarm.common import needs_kernel

WIDEST, SALT = 110, 3_000_000_019


# These take complex numbers, whose imaginary part then carries an exact derivative.
def sigmoid(x):
    is_low = x.real < 0
    small = np.exp(np.where(is_low, x, -x))
    return np.where(is_low, small, 1) / (1 + small)


def magnitude(x):
    return np.where(x.real < 0, -x, x)


ACTIVATIONS = {
    "lecun_tanh": lambda x: 1.7159 * np.tanh(0.666 * x),
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.where(x.real > 0, x, 0),
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
}


def update(spec, p, h, dt, maps):
    dt = (
        np.where(dt < spec.dt_zero / 1000, spec.dt_zero, dt)
        if spec.mode == "tau"
        else dt / spec.time_scale
    )
    if spec.mode == "pure":
        level, leak = p["level"]["bias"], p["leak"]["bias"]
        return level - level * maps * np.exp(-dt * (magnitude(leak) + magnitude(maps)))
    if spec.mode == "tau":
        u, a = np.split(maps, 2, axis=-1)
        tau = spec.tau_min + (spec.tau_max - spec.tau_min) * sigmoid(a)
        return np.tanh(u) + (h - np.tanh(u)) * np.exp(-dt / tau)
    u, v, a, b = np.split(maps, 4, axis=-1)
    s = sigmoid(a * dt + b)
    return (1 - s if spec.mode == "gated" else 1) * np.tanh(u) + s * np.tanh(v)


def outputs_of(spec, p, x, dt, mask, gains):
    def affine(name, z):
        return z @ p[name]["kernel"] + p[name].get("bias", 0)

    h = c = np.zeros((len(x), spec.hidden_size))
    states, x, dt = [], np.nan_to_num(x), np.nan_to_num(dt)
    for t in range(x.shape[1]):
        read, cell = h, c
        if spec.mixed_memory:
            maps = affine("memory_input", x[:, t]) + affine("memory", h)
            candidate, write, forget, show = np.split(maps, 4, axis=-1)
            cell = c * sigmoid(forget + 1) + np.tanh(candidate) * sigmoid(write)
            read = np.tanh(cell) * sigmoid(show)
        maps = affine("input", x[:, t]) + affine("recurrent", read)
        for i in range(spec.backbone_depth):
            name = "heads" if i + 1 == spec.backbone_depth else f"backbone_{i + 1}"
            maps = affine(name, gains[:, i] * ACTIVATIONS[spec.activation](maps))
        seen = mask[:, t, None]
        h = np.where(seen, update(spec, p, read, dt[:, t, None], maps), h)
        c = np.where(seen, cell, c)
        states.append(h)
    return affine("readout", np.stack(states, axis=1))


def cross_entropy(logits, y):
    if y.shape[-1] == 1:
        return (np.log(1 + np.exp(logits)) - y * logits)[..., 0]
    return np.log(np.exp(logits).sum(axis=-1)) - (y * logits).sum(axis=-1)


def quartic(outputs, y):
    return ((outputs - y) ** 4).sum(axis=-1)


COSTS = [
    (losses.mse, lambda outputs, y: ((outputs - y) ** 2).mean(axis=-1)),
    (losses.cross_entropy, cross_entropy),
    (
        losses.binary_cross_entropy,
        lambda logits, y: (np.log(1 + np.exp(logits)) - y * logits).mean(axis=-1),
    ),
]


@jax.jit
def dropout_draws():
    def draw(sequence, layer):
        key = jax.random.wrap_key_data(jax.numpy.stack([np.uint32(SALT), sequence]))
        return jax.random.uniform(jax.random.fold_in(key, layer), (WIDEST,))

    sequences, layers = np.arange(40, dtype=np.uint32), np.arange(3)
    return jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(sequences, layers)


class Case:
    """A random network, with random weights, on random sequences."""

    def __init__(self, seed, scale_of_dt=1.0, cost=None, length=None):
        rng = self.rng = np.random.default_rng(seed)

        def size(*usual):
            return int(rng.choice([*usual, rng.integers(1, WIDEST)]))

        mode = ["tau", "gated", "no_gate", "pure"][seed % 4]
        pooling = str(rng.choice(["last", "mean"]))
        family = CfC(mode, list(ACTIVATIONS)[seed % 5], seed % 3 == 0, pooling=pooling)
        values = {
            "hidden_size": size(1, 3, 16, 17, 49),
            "backbone_width": size(1, 7, 32, 48),
            "backbone_depth": int(rng.integers(4)),
            "dropout": float(rng.choice([0, 0.3])),
            "tau_max": 3.0,
            "dt_zero": float(rng.choice([0, 0.5])),
            "time_scale": float(rng.choice([1, 2.5])),
        }
        # Under this rule the optimizer's momentum is the gradient.
        plain = {"momentum": 0.0, "gradient_clip": 1e30, "batch_size": 64}
        self.particle = Particle.parse(values | plain, family)
        length = length or int(rng.choice([1, 2, 5, 19]))
        count = int(rng.integers(1, max(6, min(40, 200 // length))))
        features, outputs = size(1, 5), int(rng.choice([1, 2, 19]))
        self.spec = self.particle.spec(features, outputs)
        self.cost, self.plain_cost = (cost, cost) if cost else COSTS[seed % 7 % 3]

        x = rng.normal(size=(count, length, features))
        dt = scale_of_dt * rng.exponential(size=(count, length)) * rng.integers(0, 4, x.shape[:2])
        mask = rng.random((count, length)) < rng.choice([0.6, 1])
        steps = (count, length) if rng.random() < 0.6 else (count,)
        y, weight = rng.dirichlet(np.ones(outputs + 1), steps)[..., 1:], rng.integers(0, 3, steps)
        y = y / y.sum(axis=-1, keepdims=True) if outputs > 1 else y
        mask[0, 0] = weight.flat[0] = 1
        self.lengths = (
            rng.integers(1, length + 1, count) if rng.random() < 0.6 else [length] * count
        )
        self.is_step = np.arange(length) < np.array(self.lengths)[:, None]
        mask &= self.is_step
        x[~mask], dt[~mask], y[weight == 0] = np.nan, np.nan, np.nan
        self.data = x, y, dt, mask, weight

    def sequences(self):
        def cut(array):
            return [own[:length] for own, length in zip(array, self.lengths, strict=True)]

        x, y, dt, mask, weight = self.data
        y, weight = (cut(y), cut(weight)) if y.ndim == 3 else (y, weight)
        return swarm.Sequences(cut(x), y, cut(dt), cut(mask), weight)

    def run(self, dtype, threads=1):
        """The kernel's first weights, and its state and info after one batch."""
        model = PaddedNetwork(self.particle.family, self.spec, True, self.cost)
        tile = int(self.rng.choice([8, 16, 40]))
        native = NativeLoop(model, loop.UpdateRule("sgd"), tile, ctypes.c_int64(threads))
        members = jax.tree.map(lambda value: np.array([value]), self.particle.member())
        state, arrays = native.start(members), self.sequences().arrays
        # Larger weights can make a network chaotic, and then no precision is enough.
        params = (0.7 * state.params + self.rng.normal(0, 0.03, state.params.shape)).astype(dtype)
        count, self.shapes = len(arrays.starts), native.shapes
        order = [SALT], [self.rng.permutation(count)], [count], np.zeros((1, count), dtype)
        order = loop.EpochOrder(*map(np.array, order))
        state = state._replace(params=params)
        result = native.run_epoch(state, members, order, 1, loop.Shared(arrays, arrays))
        return params[0].astype(float), *jax.tree.map(lambda leaf: leaf[0], result)

    def loss(self, flat, trains):
        x, y, dt, mask, weight = self.data
        leaves, tree = jax.tree.flatten(self.shapes)
        parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
        params = tree.unflatten(p.reshape(a.shape) for p, a in zip(parts, leaves, strict=True))
        rate = self.spec.dropout * trains
        draws = np.asarray(dropout_draws())[: len(x), :, : self.spec.backbone_size]
        outputs = outputs_of(self.spec, params, x, dt, mask, (draws >= rate) / (1 - rate))
        if self.particle.family.is_pooled:  # The readout is linear, and at first reads zeros.
            bias, seen = params["readout"]["bias"], mask[..., None]
            outputs = bias + (seen * (outputs - bias)).cumsum(1) / seen.cumsum(1).clip(min=1)
        if y.ndim == 2:
            outputs, y, weight = outputs[:, -1:], y[:, None], (weight * mask.any(axis=1))[:, None]
        else:
            weight = weight * mask
        return (weight * self.plain_cost(outputs, np.nan_to_num(y))).sum() / weight.sum(), outputs

    def check(self, dtype, tolerance):
        params, state, info = self.run(dtype, threads=int(self.rng.integers(1, 4)))
        val_loss, outputs = self.loss(params, trains=False)
        assert info.train_loss == pytest.approx(self.loss(params, trains=True)[0], rel=tolerance)
        assert info.val_loss == pytest.approx(val_loss, rel=tolerance)
        outputs = outputs[self.is_step] if self.data[1].ndim == 3 else outputs[:, 0]
        np.testing.assert_allclose(info.outputs, outputs, rtol=tolerance, atol=tolerance)

        gradient, first = state.optimizer.mean.astype(float), 0
        for path, leaf in jax.tree.leaves_with_path(self.shapes):
            direction = np.zeros_like(params)
            direction[first : first + leaf.size] = self.rng.normal(size=leaf.size)
            exact = self.loss(params + 1e-100j * direction, trains=True)[0].imag * 1e100
            size = np.linalg.norm(gradient[direction != 0]) + 1e-2 * np.linalg.norm(gradient)
            assert abs(gradient @ direction - exact) <= 3 * tolerance * size, (self.spec, path)
            first += leaf.size


@pytest.fixture(params=[(np.float32, 2e-5), (np.float64, 1e-12)], ids=["float32", "float64"])
def precision(request):
    """A type, and the error allowed in it."""
    if request.param[0] is np.float64:
        request.getfixturevalue("float64")
    return request.param


def test_losses_outputs_and_gradients_are_those_of_the_equations(precision):
    for seed in range(60):  # Every mode, with every activation, with and without mixed memory.
        Case(seed).check(*precision)


@pytest.mark.parametrize("scale", [1e-30, 1e12, 1e36])
def test_so_they_are_for_extreme_gaps_in_time(precision, scale):
    for seed in range(8):
        Case(seed, scale).check(*precision)


def test_so_they_are_for_sequences_that_validation_takes_a_stretch_at_a_time(float64):
    for seed in (0, 4, 9, 12, 16, 24):
        Case(seed, length=600).check(np.float64, 1e-9)


def test_so_they_are_for_a_loss_of_the_users_own(precision):
    for seed in (1, 2):
        Case(seed, cost=quartic).check(*precision)


def test_the_first_weights_are_those_of_cfc_init(precision):
    spec = cfc.Spec(3, 19, 2, "pure", backbone_depth=2, backbone_width=5, mixed_memory=True)
    expected = jax.jit(lambda key: cfc.flatten(cfc.init(key, spec)))(jax.random.key(2**31 - 1))
    drawn = FusedNetwork(spec, np.dtype(precision[0])).init(2**31 - 1)
    np.testing.assert_allclose(drawn, expected, rtol=3 * np.finfo(precision[0]).eps)


def long_task():
    rng = np.random.default_rng(0)
    return [swarm.Sequences(x, np.tanh(x[..., :2])) for x in rng.normal(size=(2, 75, 24, 9))]


@needs_kernel
@pytest.mark.parametrize("settings", [{}, {"optimizer": "hn_adam", "loss": quartic}])
def test_the_result_is_the_same_to_the_bit_on_any_number_of_threads(monkeypatch, settings):
    particle = {"hidden_size": 70, "backbone_depth": 2, "batch_size": 37}
    results = []
    for cores in (1, 2, 5):
        monkeypatch.setattr(machine, "cores", lambda cores=cores: cores)
        [trial] = swarm.evaluate([particle], *long_task(), epochs=3, backend="native", **settings)
        weights = [leaf.tobytes() for leaf in jax.tree.leaves(trial.params)]
        results.append((trial.train_losses, trial.val_losses, weights))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("mode", ["tau", "gated", "no_gate", "pure"])
def test_one_weight_that_is_nan_shows_in_the_loss(mode, activation):
    family, arrays = CfC(mode, activation, mixed_memory=True), long_task()[0].arrays
    particle = Particle.parse({"hidden_size": 3, "dropout": 0.0}, family)
    model = PaddedNetwork(family, particle.spec(9, 2))
    native = NativeLoop(model, loop.UpdateRule(), 8, ctypes.c_int64(1))
    members = jax.tree.map(lambda value: np.array([value]), particle.member())
    order = loop.EpochOrder(np.array([0]), np.array([[0]]), np.array([1]))
    for end in np.cumsum([leaf.size for leaf in jax.tree.leaves(native.shapes)]):
        state = native.start(members)
        state.params[0, end - 1] = np.nan
        _, info = native.run_epoch(state, members, order, 1, loop.Shared(arrays, None))
        assert np.isnan(info.train_loss[0])
        assert not info.improved[0]


@needs_kernel
def test_a_member_that_diverges_is_seen_and_harms_no_other():
    calm = {"hidden_size": 9}
    [alone] = swarm.evaluate([calm], *long_task(), epochs=2, backend="native")
    particles = [calm | {"learning_rate": 1e30}, calm]
    wild, beside = swarm.evaluate(particles, *long_task(), epochs=2, backend="native")
    assert (wild.status, wild.params, "non_finite" in wild.health) == ("diverged", None, True)
    assert beside.val_losses == alone.val_losses


@needs_kernel
def test_the_monitor_sees_what_it_does_under_jax():
    particle, monitor = {"hidden_size": 9, "batch_size": 8, "gradient_clip": 0.1}, Monitor()
    ours, theirs = (
        swarm.evaluate([particle], *long_task(), epochs=2, monitor=monitor, backend=backend)[0]
        for backend in ("native", "jax")
    )
    assert ours.convergence.steps == theirs.convergence.steps == 20
    assert ours.convergence.metrics.keys() == theirs.convergence.metrics.keys()
    assert len(ours.convergence.metrics) > 10
    for name, figures in theirs.convergence.metrics.items():
        for figure in ("current", "mean", "maximum"):
            assert ours.convergence.metrics[name][figure] == pytest.approx(figures[figure], 1e-4)


def test_zero_threads_end_an_epoch_as_an_interrupt_needs():
    params, state, info = Case(0).run(np.float32, threads=0)
    assert info.counts.steps == info.counts.positions == 0
    np.testing.assert_array_equal(state.params, params)


def test_an_error_in_a_callback_reaches_the_caller():
    def broken(outputs, y):
        raise ZeroDivisionError("from the loss")

    with pytest.raises(ZeroDivisionError, match="from the loss"):
        Case(0, cost=broken).run(np.float32)
