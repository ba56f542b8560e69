import collections

import numpy as np
import pytest

from liquidjax import LiquidJaxError
from liquidjax.search import PSO, Choice, Dimension, RandomSearch

CUBE = {f"x{i}": Dimension(-5, 5) for i in range(6)}


def bowl(point):
    return sum((value - 1.5) ** 2 for value in point.values())


def minimise(optimizer, generations=40):
    best = np.inf
    for _ in range(generations):
        points = optimizer.ask()
        assert all(-5 <= value <= 5 for point in points for value in point.values())
        optimizer.tell([bowl(point) for point in points])
        best = min(best, *map(bowl, points))
    return best


def test_every_integer_has_an_equal_share():
    depth = Dimension(1, 6, "integer")
    counts = collections.Counter(depth.decode(unit) for unit in (np.arange(600) + 0.5) / 600)
    assert counts == dict.fromkeys(range(1, 7), 100)
    assert (depth.decode(0), depth.decode(1)) == (1, 6)


def test_a_log_range_is_even_in_its_exponent_and_equal_ends_fix_it():
    assert Dimension(1e-5, 1e-1, "log").decode(0.25) == pytest.approx(1e-4)
    assert {Dimension(0.3, 0.3, "log").decode(unit) for unit in (0, 0.4, 1)} == {0.3}


def test_the_first_generation_fills_the_space_and_holds_the_start():
    space = {"a": Dimension(0, 10), "b": Dimension(1e-4, 1, "log"), "c": Dimension(1, 4, "integer")}
    assert sorted(int(point["a"]) for point in PSO(space, 10).ask()) == list(range(10))
    start = {"a": 2.5, "b": 1e-3, "c": 99}
    assert PSO(space, 10, start=start).ask()[0] == {"a": 2.5, "b": 1e-3, "c": 4}


@pytest.mark.parametrize("neighbourhood", ["star", "ring"])
def test_pso_beats_random_search_on_a_bowl(neighbourhood):
    for seed in range(5):
        found = minimise(PSO(CUBE, 16, seed=seed, neighbourhood=neighbourhood))
        assert found < minimise(RandomSearch(CUBE, 16, seed=seed)) / 5


def test_a_seed_repeats_and_another_differs():
    found = [minimise(PSO(CUBE, 4, seed=seed), 5) for seed in (0, 0, 1)]
    assert found[0] == found[1] != found[2]


def test_a_generation_of_failures_moves_on_and_a_failure_never_leads():
    pso = PSO({"x": Dimension(0, 1)}, 8)
    first = pso.ask()
    pso.tell([None] * 7 + [float("nan")])
    assert pso.ask() != first
    for _ in range(60):
        pso.tell([None if p["x"] < 0.5 else p["x"] for p in pso.ask()])
    assert np.median([point["x"] for point in pso.ask()]) == pytest.approx(0.5, abs=0.02)


def test_later_scores_break_ties():
    pso = PSO({"x": Dimension(0, 1)}, 8)
    for _ in range(60):
        pso.tell([(0.0, abs(point["x"] - 0.8)) for point in pso.ask()])
    assert np.median([point["x"] for point in pso.ask()]) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("ends", [(2, 1), (0, 1, "log"), (1.5, 3, "integer"), (0, float("inf"))])
def test_impossible_ranges_are_refused(ends):
    with pytest.raises(LiquidJaxError, match="range"):
        Dimension(*ends)


def test_each_option_of_a_choice_has_an_equal_share_and_pso_finds_the_best():
    options = ("relu", None, len, 3)
    space = {"kind": Choice(*options), "x": Dimension(-1, 1)}
    pso = PSO(space, 12, start={"kind": len})
    first = [point["kind"] for point in pso.ask()]
    assert first[0] is len
    assert all(2 <= first.count(option) <= 4 for option in options)
    for _ in range(30):
        pso.tell([point["x"] ** 2 + (point["kind"] is not None) for point in pso.ask()])
    assert sum(point["kind"] is None for point in pso.ask()) >= 10


@pytest.mark.parametrize("options", [(), (["cfc", "gru"],)])
def test_a_choice_takes_its_options_one_by_one(options):
    with pytest.raises(LiquidJaxError, match="one by one"):
        Choice(*options)


def test_a_swarm_that_is_told_of_other_points_follows_the_best_of_those():
    space = {"x": Dimension(0, 100), "cell": Choice("a", "b", "c")}
    told = [{"x": 90, "cell": "c"}, *({"x": x, "cell": "a"} for x in range(1, 8))]
    for seed in range(5):
        swarm = PSO(space, 8, seed=seed)
        swarm.tell([0, *[None] * 7], told)
        for _ in range(80):  # Nothing is ever as good again.
            swarm.tell([None] * 8)
        assert np.median([point["x"] for point in swarm.ask()]) == pytest.approx(90, abs=0.5)
        assert {point["cell"] for point in swarm.ask()} == {"c"}


def test_telling_a_swarm_its_own_points_changes_nothing():
    space = CUBE | {"depth": Dimension(1, 4, "integer")}
    plain, told = PSO(space, 5), PSO(space, 5)
    for _ in range(10):
        points = told.ask()
        assert points == plain.ask()
        plain.tell(list(map(bowl, points)))
        told.tell(list(map(bowl, points)), points)
    with pytest.raises(LiquidJaxError, match="Expected 5 points; got 4"):
        told.tell([0] * 5, points[1:])
