"""The CPU kernel against the equations in NumPy's float64. CI runs it under sanitizers too."""

import ctypes
import dataclasses
import functools
import operator

import jax
import numpy as np
import pytest

from liquidjax import lora, machine, swarm
from liquidjax.cells.grud import gru_d
from liquidjax.kernel import library, scanning, structs
from liquidjax.kernel.first_weights import Key
from liquidjax.kernel.network import FusedNetwork, flattened
from liquidjax.networks import BUILT_IN, CfC, Network, Recurrent, Stack, Steps
from liquidjax.networks.adapted import Adapted, by_network, together
from liquidjax.optim import Monitor
from liquidjax.swarm import losses
from liquidjax.swarm.particle import Particle
from liquidjax.swarm.training import loop
from liquidjax.swarm.training.native import NativeLoop
from liquidjax.swarm.training.network import PaddedNetwork
from tests.compiling import compilations
from tests.swarm.common import needs_kernel
from tests.swarm.equations import ACTIVATIONS, CELLS, outputs_of

WIDEST, SALT = 110, 3_000_000_019
# Under this rule the optimizer's momentum is the gradient.
PLAIN = {"momentum": 0.0, "gradient_clip": 1e30, "batch_size": 64}
KINDS = ["cfc", *CELLS]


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


@functools.cache
def dropout_draws(dtype):
    """By a layer's place in a stack, the sequence and the backbone's layer; 0 is for none."""

    def with_folds(key):
        return jax.numpy.stack([key, *(jax.random.fold_in(key, i) for i in range(3))])

    def draw(sequence):
        key = jax.random.wrap_key_data(jax.numpy.stack([np.uint32(SALT), sequence]))
        keys = jax.vmap(with_folds)(with_folds(key))
        return jax.vmap(jax.vmap(lambda key: jax.random.uniform(key, (WIDEST,), dtype)))(keys)

    return np.asarray(jax.jit(jax.vmap(draw, out_axes=1))(np.arange(40, dtype=np.uint32)))


class Case:
    """A random network, with random weights, on random sequences."""

    def size(self, *usual):
        return int(self.rng.choice([*usual, self.rng.integers(1, self.widest)]))

    def random_particle(self, seed, cell, layers, features):
        rng, family = self.rng, BUILT_IN[cell]
        if cell == "cfc":
            mode = ["tau", "gated", "no_gate", "pure"][seed % 4]
            family = CfC(mode, list(ACTIVATIONS)[seed % 5], seed % 3 == 0)
        if cell == "grud" and layers == 1 and features > 1 and seed % 4:
            gappy = int(rng.integers(1, features // 2 + 1))
            complete = int(rng.integers(features - 2 * gappy + 1)) if seed % 2 else 0
            family = Recurrent(gru_d(gappy + complete, gappy))
        values = {
            "hidden_size": self.size(1, 3, 16, 17, 49),
            "backbone_width": self.size(1, 7, 32, 48),
            "backbone_depth": int(rng.integers(4)),
            "dropout": float(rng.choice([0, 0.3])),
            "tau_max": 3.0,
            "dt_zero": float(rng.choice([0, 0.5])),
            "time_scale": float(rng.choice([1, 2.5])),
        }
        values = {name: values[name] for name in values if name in family.hyperparameters}
        family = Stack(family, layers) if layers > 1 else family
        family = dataclasses.replace(family, pooling=str(rng.choice(["last", "mean"])))
        return Particle.parse(values | PLAIN, family)

    def __init__(self, seed, scale_of_dt=1.0, cost=None, length=None, cell="cfc", layers=1):
        rng = self.rng = np.random.default_rng(seed)
        length = length or int(rng.choice([1, 2, 5, 19]))
        # The equations run once for each tensor, so networks that have many are kept smaller.
        self.widest, steps = (WIDEST, 200) if (cell, layers) == ("cfc", 1) else (40, 60)
        count = int(rng.integers(1, max(6, min(40, steps // length))))
        features, outputs = self.size(1, 5), int(rng.choice([1, 2, 19]))
        self.particle, self.frozen = self.random_particle(seed, cell, layers, features), None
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
        result = native.run_epoch(
            state, members, order, 1, loop.Shared(arrays, arrays, self.frozen)
        )
        return params[0].astype(float), *jax.tree.map(lambda leaf: leaf[0], result)

    def outputs(self, params, *steps):
        return outputs_of(self.particle.family, self.spec, params, *steps)

    def loss(self, flat, trains):
        x, y, dt, mask, weight = self.data
        leaves, tree = jax.tree.flatten(self.shapes)
        parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves])[:-1])
        params = tree.unflatten(p.reshape(a.shape) for p, a in zip(parts, leaves, strict=True))
        draws = dropout_draws(jax.dtypes.canonicalize_dtype(float))[:, : len(x)]
        outputs = self.outputs(params, x, dt, mask, draws if trains else np.nan * draws)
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


def random_weights(family, spec, rng):
    def shaken(leaf):
        return np.float32(0.7 * leaf + rng.normal(0, 0.03, leaf.shape))

    fused = FusedNetwork(family, spec, jax.dtypes.canonicalize_dtype(float))
    return jax.tree.map(shaken, loop.unravel(fused.shapes, fused.init(int(rng.integers(99)))))


class AdapterCase(Case):
    """A random adapter, of some of the matrices of an average of unlike networks."""

    def __init__(self, seed):
        super().__init__(seed, layers=2)
        rng, sizes = self.rng, (self.spec.input_size, self.spec.output_size)
        kinds = [KINDS[(seed + i) % len(KINDS)] for i in range(1 + seed % 3)]
        each = [self.random_particle(seed, k, int(rng.integers(1, 3)), sizes[0]) for k in kinds]
        self.networks = tuple((particle.family, particle.spec(*sizes)) for particle in each)
        self.frozen = together([random_weights(*network, rng) for network in self.networks])
        matrices = list(lora.paths.select(self.frozen, None).items())
        start = {}
        for i in rng.permutation(len(matrices))[:4]:
            (path, matrix), rank = matrices[i], rng.integers(1, 6)
            a, b = (
                rng.normal(0, 0.1, size) for size in [(len(matrix), rank), (rank, len(matrix.T))]
            )
            start[path] = lora.Factors(a, b, alpha=3.0)
        self.scales = {path: 3 / factors.rank for path, factors in start.items()}
        self.particle = Particle.parse(PLAIN, Adapted(self.networks, (start,)))
        self.spec = self.particle.spec(*sizes)

    def outputs(self, adapter, *steps):
        leaves = lora.paths.by_path(frozen := jax.tree.map(np.float64, self.frozen))
        merged = {p: leaves[p] + self.scales[p] * f.a @ f.b for p, f in adapter.items()}
        each = zip(self.networks, by_network(lora.paths.replace(frozen, merged)), strict=True)
        return np.mean([outputs_of(*network, params, *steps) for network, params in each], axis=0)


@pytest.fixture(params=[(np.float32, 2e-5), (np.float64, 1e-12)], ids=["float32", "float64"])
def precision(request):
    """A type, and the error allowed in it."""
    if request.param[0] is np.float64:
        request.getfixturevalue("float64")
    return request.param


def test_losses_outputs_and_gradients_are_those_of_the_equations(precision):
    for seed in range(60):  # Every mode, with every activation, with and without mixed memory.
        Case(seed).check(*precision)


@pytest.mark.parametrize("cell", CELLS)
def test_so_they_are_for_the_equations_of_the_other_cells(precision, cell):
    for seed in range(8):
        Case(seed, cell=cell).check(*precision)


@pytest.mark.parametrize("cell", KINDS)
def test_so_they_are_for_the_equations_of_stacks(precision, cell):
    for seed in range(4 if cell == "cfc" else 2):
        Case(20 + seed, cell=cell, layers=2 + seed % 2).check(*precision)


def test_so_they_are_for_the_equations_of_adapters(precision):
    for seed in range(8):
        AdapterCase(seed).check(*precision)


@pytest.mark.parametrize("scale", [1e-30, 1e12, 1e36])
def test_so_they_are_for_extreme_gaps_in_time(precision, scale):
    for seed in range(8):
        Case(seed, scale).check(*precision)
    for cell in ("grud", "ssm"):
        Case(1, scale, cell=cell).check(*precision)


def test_so_they_are_for_sequences_that_validation_takes_a_stretch_at_a_time(float64):
    for seed in (0, 2, 6, 16, 20, 22):  # Each pooling, with a target at each step and with one.
        Case(seed, length=600).check(np.float64, 1e-9)


@pytest.mark.parametrize("cell", KINDS)
def test_forecasts_are_those_of_the_equations_from_any_step_on(precision, cell, monkeypatch):
    (dtype, tolerance), length = precision, 300
    monkeypatch.setattr(scanning, "_BRIEF_WORK", 10**6)  # So that some take threads.
    for seed in range(3):
        case = Case(seed + 30, length=length, cell=cell, layers=1 + seed // 2)
        family, (x, _, dt, mask, _) = case.particle.family, case.data
        network = Network(family, case.spec, random_weights(family, case.spec, case.rng))
        scan, steps = scanning._KernelScan(network, np.dtype(dtype)), Steps(x, dt, mask)
        start = np.zeros((len(x), network.state_size), dtype)
        whole, last = scan(start, steps)
        params = jax.tree.map(np.float64, network.params)
        expected = case.outputs(params, *steps, np.full((4, len(x), 4, WIDEST), np.nan))
        has_begun = mask.cumsum(axis=1) > 0
        np.testing.assert_allclose(whole[has_begun], expected[has_begun], atol=10 * tolerance)

        cut = int(case.rng.integers(1, length))
        first, state = scan(start, jax.tree.map(operator.itemgetter(np.s_[:, :cut]), steps))
        rest, state = scan(state, jax.tree.map(operator.itemgetter(np.s_[:, cut:]), steps))
        np.testing.assert_allclose(np.hstack([first, rest]), whole, atol=tolerance)
        np.testing.assert_allclose(state, last, atol=tolerance)


def test_so_they_are_for_a_loss_of_the_users_own(precision):
    for seed in (1, 2):
        Case(seed, cost=quartic).check(*precision)


def test_the_first_weights_are_those_of_the_familys_init(precision):
    dtype, seed = np.dtype(precision[0]), 2**31 - 1
    cfc = CfC("pure", mixed_memory=True), {"backbone_depth": 2, "backbone_width": 5}
    others = [(family, {}) for family in (Stack(BUILT_IN["ssm"], 2), Recurrent(gru_d(2, 1)))]
    for family, values in [cfc, *others]:
        spec = family.spec(values | {"hidden_size": 19}, 3, 2)
        [traced] = family.traced(spec, [spec])
        expected = jax.jit(family.init, static_argnums=1)(jax.random.key(seed), spec, traced)
        drawn, eps = FusedNetwork(family, spec, dtype).init(seed), np.finfo(dtype).eps
        np.testing.assert_allclose(drawn, flattened(expected, dtype), rtol=3 * eps, atol=eps)


def test_the_first_weights_of_an_adapter_are_those_of_lora_init(precision):
    dtype = np.dtype(precision[0])
    weights = {
        "a": np.ones((19, 3), dtype),
        "b": np.ones((19, 2), dtype),
        "c": np.ones((2, 5), dtype),
    }
    expected = jax.jit(lambda key: lora.init(key, weights, 3))(jax.random.key(7))
    drawn = lora.init(Key.of(7, dtype), weights, 3)
    close = functools.partial(np.testing.assert_allclose, atol=np.finfo(dtype).eps, strict=True)
    jax.tree.map(close, drawn, expected)


def test_pythons_structs_are_as_large_as_the_kernels():
    mirrored = structs._Struct.__subclasses__()
    sizes = (structs.Size * len(mirrored)).in_dll(library.load(np.dtype("f4")), "struct_bytes")
    assert list(sizes) == list(map(ctypes.sizeof, mirrored))


def long_task():
    rng = np.random.default_rng(0)
    return [swarm.Sequences(x, np.tanh(x[..., :2])) for x in rng.normal(size=(2, 75, 24, 9))]


def gappy_task():
    """Ragged sequences with hidden steps, in which two of the channels have gaps."""
    rng = np.random.default_rng(0)

    def draw():
        x = [rng.normal(size=(length, 3)) for length in rng.integers(2, 25, 75)]
        y = [np.tanh(own[:, :2].cumsum(axis=0)) for own in x]
        for own in x:
            own[:, :2][rng.random((len(own), 2)) < 0.4] = np.nan
        dt, mask = ([rng.random(len(own)) for own in x] for _ in range(2))
        return swarm.Sequences(x, y, dt, [own < 0.7 for own in mask])

    return draw(), draw()


@needs_kernel
@pytest.mark.parametrize(
    ("cell", "task", "settings"),
    [
        ({"backbone_depth": 2}, long_task, {}),
        ({"backbone_depth": 2}, long_task, {"optimizer": "hn_adam", "loss": quartic}),
        ({"cell": "ssm", "layers": 2, "dropout": 0.2}, gappy_task, {}),
        ({"cell": "grud", "pooling": "mean"}, gappy_task, {}),
    ],
)
def test_the_result_is_the_same_to_the_bit_on_any_number_of_threads(
    monkeypatch, cell, task, settings
):
    particle, results = cell | {"hidden_size": 70, "batch_size": 37}, []
    for cores in (1, 2, 5):
        monkeypatch.setattr(machine, "cores", lambda cores=cores: cores)
        [trial] = swarm.evaluate([particle], *task(), epochs=3, backend="native", **settings)
        weights = [leaf.tobytes() for leaf in jax.tree.leaves(trial.params)]
        results.append((trial.train_losses, trial.val_losses, weights))
    assert results[0] == results[1] == results[2]


@needs_kernel
@pytest.mark.parametrize(
    "cell",
    [
        {"cell": "gru", "layers": 2},
        {"cell": "lstm", "pooling": "mean"},
        {"cell": "grud"},
        {"cell": "ssm"},
        {"layers": 2, "backbone_depth": 1},
    ],
    ids=lambda cell: cell.get("cell", "cfc"),
)
def test_each_cell_trains_and_forecasts_as_it_does_under_jax(cell):
    particle = cell | {"hidden_size": 9, "dropout": 0.2, "input_l1": 0.5, "learning_rate": 0.01}
    train, validation = gappy_task()
    ours, theirs = (
        swarm.evaluate([particle], train, validation, epochs=2, backend=backend)[0]
        for backend in ("native", "jax")
    )
    np.testing.assert_allclose(ours.train_losses, theirs.train_losses, rtol=1e-5)
    np.testing.assert_allclose(ours.val_losses, theirs.val_losses, rtol=1e-5)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-4), ours.params, theirs.params
    )

    [network], rng = ours.model.networks, np.random.default_rng(0)
    state = rng.random((3, network.state_size), np.float32)
    x, dt = rng.normal(size=(3, 5, network.spec.input_size)), rng.random((3, 5))
    steps = Steps(np.float32(x), np.float32(dt), np.arange(5) % np.arange(1, 4)[:, None] > 0)
    found = scanning._KernelScan(network, state.dtype)(state, steps)
    for own, expected in zip(found, network.scan(state, steps), strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5)


@needs_kernel
def test_training_adapting_and_forecasting_trace_and_compile_nothing():
    train, validation = long_task()
    particles = [{"cell": cell, "hidden_size": 11, "layers": 2} for cell in KINDS]
    with compilations() as compiled:
        trials = swarm.evaluate(particles, train, validation, epochs=1)
        [further] = swarm.evaluate([{}], train, validation, epochs=1, init=trials[1])
        model = swarm.Model(networks=tuple(trial.model.networks[0] for trial in trials))
        adapted = swarm.adapt(model, train, validation, rank=[1, 3], epochs=1)
        score = adapted.score(validation)
    assert not compiled
    assert further.val_loss < trials[1].val_loss
    assert score == pytest.approx(adapted.val_loss, rel=1e-5)


@pytest.mark.parametrize(
    "family",
    [
        *(CfC(m, a, True) for m in ("tau", "gated", "no_gate", "pure") for a in ACTIVATIONS),
        *(BUILT_IN[cell] for cell in CELLS),
    ],
    ids=lambda family: "-".join([family.name, *map(str, getattr(family, "variant", {}).values())]),
)
def test_one_weight_that_is_nan_shows_in_the_loss(family):
    arrays = long_task()[0].arrays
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


def test_an_interrupt_ends_one_long_sequence_before_its_last_step():
    """The loss of its first stretch does what Ctrl-C does, so no later stretch may be scored."""
    family, threads, scored = BUILT_IN["gru"], ctypes.c_int64(1), []
    spec = family.spec({"hidden_size": 3}, 1, 1)
    x = np.ones((1, 1000, 1))
    native = NativeLoop(PaddedNetwork(family, spec, True), loop.UpdateRule(), 8, threads)

    def interrupt(count, *_):
        scored.append(count)
        threads.value = 0
        return 0.0

    work = native._work(swarm.Sequences(x, x).arrays, np.zeros(1, np.int32), stretch=100)
    callback = structs.LossCallback(interrupt)
    work.loss = structs.Loss(kind=structs.Loss.CALLBACK, callback=callback)
    network, outputs = FusedNetwork(family, spec, np.dtype("f4")), np.zeros((1000, 1), "f4")
    network.infer(work, network.init(0), outputs)
    assert scored == [100]
    assert outputs[:100].all()
    assert not outputs[100:].any()


def test_an_error_in_a_callback_reaches_the_caller():
    def broken(outputs, y):
        raise ZeroDivisionError("from the loss")

    with pytest.raises(ZeroDivisionError, match="from the loss"):
        Case(0, cost=broken).run(np.float32)
