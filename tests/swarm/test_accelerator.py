"""What an accelerator is given to run. The CPU stands in for one, and nothing here is timed."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import liquidjax
from liquidjax import cfc, machine, search, swarm
from liquidjax.networks import CfC, scans
from liquidjax.swarm.training import programs
from liquidjax.swarm.training.plan import Demand, Plan, Planner, distribute
from tests.swarm.common import needs_kernel, quick_jit
from tests.swarm.test_invariant import MIXED, arrays, flat

pytestmark = pytest.mark.usefixtures("blank_charts", "remembered_trees")


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(machine, "has_accelerator", lambda: True)


@pytest.fixture
def epochs_traced(accelerator, monkeypatch):
    """Each training program from now on. They unroll less than a user's, to compile sooner."""
    traced, lower = [], jax.stages.Traced.lower

    def watching(self, **options):
        if self.fun_name == "epoch" and self not in traced:
            traced.append(self)
        return lower(self, **options)

    monkeypatch.setattr(jax.stages.Traced, "lower", watching)
    monkeypatch.setattr(programs, "_lower", functools.cache(programs._lower.__wrapped__))
    monkeypatch.setattr(scans, "STEPS_A_TRIP", 1)
    return traced


def equations(jaxpr):
    """All of them, with those of any function or loop that it calls."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in equation.params.values():
            if hasattr(inner := getattr(inner, "jaxpr", inner), "eqns"):
                yield from equations(inner)


def scans_in(jaxpr):
    return [equation for equation in equations(jaxpr) if equation.primitive.name == "scan"]


def test_a_default_search_on_arrays_compiles_one_program_which_lowers_for_cuda(epochs_traced):
    train, validation = (swarm.Sequences(*arrays(seed, 150, False)) for seed in (0, 1))
    space = swarm.default_space(train)
    found = swarm.tune(space, train, validation, generations=3, epochs=3, halving=True)
    assert len(found.table.groupby(["mode", "pooling"])) == 4
    assert set(found.table.status) == {"ok", "pruned"}
    [program] = epochs_traced

    text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert "optimization_barrier" not in text
    assert "custom_call" not in text.replace("custom_call @cu_threefry", "")
    # Two scans train, and one validates all 150 sequences as one tile.
    assert sorted(scan.params["length"] for scan in scans_in(program.jaxpr.jaxpr))[:4] == [
        1,
        6,
        6,
        6,
    ]


def test_a_default_search_on_a_market_compiles_one_program(epochs_traced, bars, tmp_path):
    short = {"train.epochs": 2, "train.sequence_length": 4, "train.windows_per_epoch": 64}
    run = liquidjax.tune(bars[:2000], short | {"search.generations": 3}, tmp_path, progress=False)
    assert set(run.trials.status) == {"ok", "pruned"}
    assert len(epochs_traced) == 1


def demand(hidden, depth, batch_size, family=CfC()):  # noqa: B008
    spec = family.spec({"hidden_size": int(hidden), "backbone_depth": int(depth)}, 51, 1)
    return Demand(family, spec, int(batch_size))


def shapes_of_generations(least, greatest, families, devices=1):
    """What would tell the programs of twenty random generations apart."""
    rng, shapes = np.random.default_rng(0), set()
    bounds = [demand(*ends, family) for ends in (least, greatest) for family in families]
    for _ in range(20):
        drawn = rng.integers(least, greatest, (8, 3), endpoint=True)
        asked = [demand(*own, families[rng.integers(len(families))]) for own in drawn]
        planner = Planner(Plan("auto", True, 1), asked, 32, 6e10, bounds=bounds)
        [groups] = distribute(planner.groups(), 1, devices)
        assert sorted(i for group in groups for i in group.indices) == list(range(8))
        shapes |= {(group.family, group.envelope, group.tile, group.places) for group in groups}
    return shapes


@pytest.mark.parametrize("devices", [1, 2])
def test_a_compact_space_has_one_shape_for_each_kind(devices):
    blending = [CfC("tau", "silu"), CfC("gated", pooling="mean")]
    assert len(shapes_of_generations((16, 1, 16), (100, 3, 64), blending, devices)) == 1
    assert len(shapes_of_generations((16, 1, 16), (100, 3, 64), [*blending, CfC("pure")])) == 2


def test_a_wide_space_is_not_padded_to_its_widest():
    shapes = shapes_of_generations((32, 1, 8), (2048, 6, 512), [CfC()])
    assert min(envelope.hidden_size for _, envelope, *_ in shapes) < 2048


def test_validation_takes_the_largest_tile_that_fits():
    def tile(room, accelerator=True):
        plan, asked = Plan("single", accelerator, 1), [demand(64, 2, 32)] * 8
        planner = Planner(plan, asked, 32, room, validation_length=32)
        [group] = planner.groups()
        assert planner.bytes(group) <= room
        return group.validation_tile

    assert [tile(room) for room in (1e11, 1e9, 1.5e8)] == [4096, 512, None]
    assert tile(1e11, accelerator=False) is None


@needs_kernel
@pytest.mark.filterwarnings("ignore:The optimizer .* has no")
def test_unlike_forms_in_one_batch_train_as_each_does_alone(float64, monkeypatch, request):
    data = [swarm.Sequences(*arrays(seed, 27, True)) for seed in (0, 1)]
    forms = [
        {"mode": "tau", "activation": "silu", "pooling": "mean"},
        {"mode": "tau", "activation": "lecun_tanh"},
        {"mode": "gated", "activation": "lecun_tanh", "pooling": "mean"},
        {"mode": "no_gate", "activation": "silu"},
    ]
    sizes = [*MIXED, MIXED[1]]
    particles = [own | form for own, form in zip(sizes, forms, strict=True)]
    settings = {"epochs": 2, "optimizer": "bge_adam"}  # It counts each tensor's true weights.
    alone = swarm.evaluate(particles, *data, backend="native", **settings)
    traced = request.getfixturevalue("epochs_traced")
    together = swarm.evaluate(particles, *data, **settings)
    assert len(traced) == 1
    for ours, theirs in zip(together, alone, strict=True):
        assert (ours.family, ours.spec) == (theirs.family, theirs.spec)
        np.testing.assert_allclose(ours.val_losses, theirs.val_losses, rtol=1e-11)
        np.testing.assert_allclose(flat(ours.params), flat(theirs.params), rtol=0, atol=1e-10)


@needs_kernel
def test_idle_places_change_nothing(float64, request):
    data = [swarm.Sequences(*arrays(seed, 27, True)) for seed in (0, 1)]
    space = {"hidden_size": (4, 9), "backbone_depth": 1, "optimizer": search.Choice("adamw", "sgd")}
    tune = functools.partial(swarm.tune, space, *data, particles=3, generations=2, epochs=1)
    alone = tune(method="random")
    traced = request.getfixturevalue("epochs_traced")
    together = tune(method="random")
    assert len(traced) == 2
    np.testing.assert_allclose(together.table.val_loss, alone.table.val_loss, rtol=1e-11)


def gradient(spec, time):
    """Of the hand-written unroll, and the arguments to take it at."""
    family, rng = CfC(spec.mode, spec.activation, spec.mixed_memory), np.random.default_rng(0)
    [traced] = family.traced(spec, [spec])
    params = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape) / 2, family.shapes(spec))
    x, dt = rng.normal(size=(time, 2, spec.input_size)), rng.exponential(size=(time, 2))

    def total(params, x, dt, mask):
        states = family.unroll(spec, params, traced, x, dt, mask, None)
        return jnp.sin(family.readout(spec, params, states)).sum()

    return jax.grad(total, (0, 1)), (params, x, dt, rng.random((time, 2)) < 0.8)


@pytest.mark.parametrize(("mode", "most_products"), [("tau", 5), ("gated", 6)])
def test_a_step_keeps_to_its_budget_of_operations(accelerator, mode, most_products):
    function, arguments = gradient(cfc.Spec(3, 4, 1, mode, backbone_depth=2), 32)
    forward, backward = scans_in(jax.make_jaxpr(function)(*arguments).jaxpr)
    counts = []
    for scan, writes in ((forward, 4), (backward, 3)):
        assert scan.params["length"] // scan.params["unroll"] == 4
        assert len(scan.outvars) == 1 + writes  # Beside the state that it carries.
        body = equations(scan.params["jaxpr"].jaxpr)
        counts.append(collections.Counter(equation.primitive.name for equation in body))
    assert [own["dot_general"] for own in counts] == [3, 3]
    assert counts[0]["tanh"] + counts[0]["logistic"] + counts[0]["exp"] == 5
    assert not counts[1].keys() & {"tanh", "logistic", "exp", "div"}
    assert counts[1]["mul"] <= most_products


@pytest.mark.parametrize(
    "spec",
    [
        cfc.Spec(3, 4, 2, "tau", backbone_depth=2, activation="silu"),
        cfc.Spec(3, 4, 2, "pure", backbone_depth=0, mixed_memory=True),
    ],
)
def test_the_unrolled_gradient_is_autodiffs(float64, accelerator, monkeypatch, spec):
    monkeypatch.setattr(scans, "STEPS_A_TRIP", 2)  # Five steps leave one over.
    function, arguments = gradient(spec, 5)

    def plain(params, x, dt, mask):
        hidden, _ = jax.vmap(functools.partial(cfc.unroll, spec, params), 1)(x, dt, mask)
        return jnp.sin(cfc.readout(spec, params, hidden)).sum()

    ours, theirs = (quick_jit(f)(*arguments) for f in (function, jax.grad(plain, (0, 1))))
    np.testing.assert_allclose(flat(ours), flat(theirs), rtol=1e-10, atol=1e-13)
