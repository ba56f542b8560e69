import jax
import numpy as np
import pytest

from liquidjax import cfc, machine, swarm
from liquidjax.networks.cfc import CfC
from liquidjax.search.pruning import median_limits
from liquidjax.swarm.training import group, programs
from liquidjax.swarm.training.plan import Demand, Plan, Planner, distribute

PARTICLES = [
    {"hidden_size": width, "backbone_depth": 1, "batch_size": 12, "learning_rate": rate}
    for width, rate in ((8, 3e-2), (20, 1e-2), (12, 1e-5), (30, 2e-2))
]


def sequences(seed):
    x = np.random.default_rng(seed).normal(size=(48, 8, 2))
    return swarm.Sequences(x, np.tanh(x[..., :1].cumsum(axis=1)))


DATA = sequences(0), sequences(1)


def demands(seed, count, widest, deepest=6):
    rng = np.random.default_rng(seed)
    return [
        Demand(CfC(), cfc.Spec(51, int(width), 1, backbone_depth=int(depth)), int(batch))
        for width, depth, batch in rng.integers(
            (16, 1, 8), (widest + 1, deepest + 1, 513), (count, 3)
        )
    ]


@pytest.mark.parametrize("layout", ["auto", "single", "grouped"])
@pytest.mark.parametrize("accelerator", [False, True])
def test_groups_hold_each_network_that_fits_once_within_the_budget(layout, accelerator):
    for seed, room in enumerate((3e8, 2e9, 1e12)):
        asked = demands(seed, 24, 2048)
        planner = Planner(Plan(layout, accelerator, 1), asked, 32, room)
        groups = planner.groups()
        placed = sorted(i for each in groups for i in each.indices)
        assert placed == [i for i in range(24) if planner.fits(planner.group([i]))]
        assert (len(placed) < 24) == (room == 3e8)
        for each in groups:
            assert planner.bytes(each) <= room
            for spec in (asked[i].spec for i in each.indices):
                assert spec.hidden_size <= each.envelope.hidden_size
                assert spec.backbone_depth <= each.envelope.backbone_depth
        for hosts in (2, 5):
            hands = distribute(groups, hosts, hosts)
            assert sorted(i for hand in hands for g in hand for i in g.indices) == placed
            assert all(hands)


def test_auto_is_one_batch_on_an_accelerator_unless_padding_would_swamp_it():
    def count(accelerator, asked, layout="auto"):
        return len(Planner(Plan(layout, accelerator, 1), asked, 32, 1e12).groups())

    compact = demands(0, 64, 64, 2)
    lopsided = [*compact, Demand(CfC(), cfc.Spec(51, 2048, 1, backbone_depth=6), 32)]
    assert count(True, compact) == count(True, lopsided, "single") == 1
    assert count(True, lopsided) > 1
    assert count(False, compact) > 1


@pytest.fixture
def calls(monkeypatch):
    """Each call of an epoch's program: the program, and its arguments but for the state."""
    made, compile_ = [], programs.Program.compile

    def watching(self):
        compiled = compile_(self)

        def call(*arguments):
            if len(arguments) > 1:
                made.append((compiled, *arguments[1:]))
            return compiled(*arguments)

        return call

    monkeypatch.setattr(programs.Program, "compile", watching)
    return made


def test_the_accelerators_plan_is_one_call_an_epoch_and_gives_the_same_trials(
    float64, calls, monkeypatch
):
    grouped = swarm.evaluate(PARTICLES, *DATA, epochs=3, layout="grouped", backend="jax")
    calls.clear()
    monkeypatch.setattr(Plan, "for_this_machine", lambda **_: Plan("auto", True, 1000, "highest"))
    single = swarm.evaluate(PARTICLES, *DATA, epochs=3)
    assert [len(members.seed) for _, members, *_ in calls] == [4, 4, 4]
    assert "callback" not in calls[0][0].as_text()
    for ours, theirs in zip(single, grouped, strict=True):
        np.testing.assert_allclose(ours.val_losses, theirs.val_losses, rtol=1e-11)


def test_precision_reaches_the_matrix_products(monkeypatch):
    texts, keep = [], programs.Program.__init__
    monkeypatch.setattr(
        programs.Program,
        "__init__",
        lambda self, low: texts.append(low.as_text()) or keep(self, low),
    )
    swarm.evaluate(PARTICLES[:1], *DATA, epochs=1, precision="high", backend="jax")
    products = [line for line in texts[-1].splitlines() if "dot_general" in line]
    assert products
    assert all("[HIGH, HIGH]" in line for line in products)


@pytest.mark.parametrize(("width", "depth", "length"), [(64, 2, 32), (256, 4, 1), (96, 1, 64)])
def test_the_memory_estimate_covers_what_xla_allots(calls, width, depth, length):
    data = swarm.Sequences(np.ones((16, length, 51)), np.ones((16, length, 1)))
    particle = {"hidden_size": width, "backbone_depth": depth, "batch_size": 64}
    swarm.evaluate([particle] * 2, data, data, mode="gated", epochs=1, layout="single")
    used = calls[0][0].memory_analysis()
    total = used.temp_size_in_bytes + used.argument_size_in_bytes + used.output_size_in_bytes
    total -= used.alias_size_in_bytes + 2 * data.arrays.x.size * 4
    demand = Demand(CfC("gated"), cfc.Spec(51, width, 1, "gated", backbone_depth=depth), 64)
    planner = Planner(Plan.for_this_machine("single"), [demand] * 2, length, np.inf)
    estimate = planner.bytes(*planner.groups())
    # A GPU's programs also hold a fixed workspace for their matrix products.
    assert total <= estimate + 2**26 * machine.has_accelerator()
    assert estimate < 4 * total


def test_a_budget_splits_the_batch_and_a_network_that_cannot_fit_is_recorded(float64, calls):
    whole = swarm.evaluate(PARTICLES, *DATA, epochs=3, layout="single")
    calls.clear()
    particles = [*PARTICLES, {"hidden_size": 4000}]
    room = 4.2 if machine.has_accelerator() else 1.3
    *split, huge = swarm.evaluate(particles, *DATA, epochs=3, layout="single", memory_mb=room)
    assert (huge.status, huge.val_loss, huge.epochs) == ("too_large", None, 0)
    assert max(len(members.seed) for _, members, *_ in calls) < 4
    for ours, theirs in zip(split, whole, strict=True):
        np.testing.assert_allclose(ours.val_losses, theirs.val_losses, rtol=1e-11)


def test_a_group_that_runs_out_of_memory_is_split_and_retried(float64, monkeypatch):
    whole = swarm.evaluate(PARTICLES, *DATA, epochs=3, layout="single")
    train = group.GroupRun.train

    def cramped(self, cancelled):
        train(self, cancelled)
        widths = [member.traced.hidden_size for member in self._members]
        if len(widths) > 2 or 30 in widths or (20 in widths and self._tile > 8):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(group.GroupRun, "train", cramped)
    retried = swarm.evaluate(PARTICLES, *DATA, epochs=3, layout="single")
    assert [trial.status for trial in retried] == ["ok", "ok", "ok", "too_large"]
    for ours, theirs in zip(retried[:3], whole, strict=False):
        np.testing.assert_allclose(ours.val_losses, theirs.val_losses, rtol=1e-11)


def test_the_pruning_limit_is_the_median_of_the_best_losses_so_far():
    curves = [[9, 5, 6, 1], [8, 4], [7, 7, 3, None], [6, 6, 6, 6], [5, 2, 1, 1]]
    assert median_limits(curves, 5) == (np.inf, 5, 4, 3, np.inf)
    assert median_limits(curves[:3], 5) == ()


def test_a_trailing_member_is_pruned_stops_costing_and_changes_no_other(float64, calls):
    particles = [PARTICLES[0], PARTICLES[1], PARTICLES[2] | {"batch_size": 1}, PARTICLES[3]]
    earlier = swarm.evaluate(particles, *DATA, epochs=8, layout="single", scale=False)
    calls.clear()
    later = swarm.evaluate(
        particles, *DATA, epochs=8, layout="single", scale=False, prune_against=earlier
    )
    assert (later[2].status, later[2].epochs) == ("pruned", 3)
    assert "ok" in [trial.status for trial in later]
    for ours, whole in zip(later, earlier, strict=True):
        assert ours.val_losses == whole.val_losses[: 8 if ours.status == "ok" else ours.epochs]
    assert [iterations for *_, iterations, _ in calls][2:4] in ([48, 8], [48, 4])
