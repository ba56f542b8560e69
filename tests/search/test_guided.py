"""`GuidedPSO`, its Gaussian process, and what is read from that."""

import itertools

import numpy as np
import pytest
from scipy import optimize, stats

from liquidjax import LiquidJaxError
from liquidjax.search import PSO, Choice, Dimension, GuidedPSO, RandomSearch, surrogate
from liquidjax.search.cube import Cube
from liquidjax.search.effects import effects
from liquidjax.search.gaussian_process import GaussianProcess, Kernel, fit_kernel
from liquidjax.search.methods import Outcome, fair_scores
from liquidjax.search.pruning import Curve
from liquidjax.search.pso import comparable
from liquidjax.search.scores import tamed

CUBE = {f"x{i}": Dimension(0, 1) for i in range(6)}
KERNEL = Kernel(np.array([0.4, 0.9, 2.0]), 1.3, 0.5, 0.05)
X = np.random.default_rng(0).random((30, 3)) - 0.5
Y = np.sin(5 * X[:, 0]) + X[:, 1]


def bowl(point):
    return sum((point[f"x{i}"] - 0.7) ** 2 / 2**i for i in range(6))


def history(searcher, score, generations):
    asked = []
    for _ in range(generations):
        points = searcher.ask()
        searcher.tell(list(map(score, points)))
        asked += points
    return asked


def typical_best(kind, score=bowl, particles=8, generations=5):
    searchers = (kind(CUBE, particles, seed=seed) for seed in range(3))
    return np.median([min(map(bowl, history(s, score, generations))) for s in searchers])


def test_the_likelihood_is_a_normal_density_and_its_slopes_are_its_differences():
    def kernel(logs):
        return Kernel(np.exp(logs[:3]), *np.exp(logs[3:]))

    surprise, slopes = KERNEL.surprise(X, Y)
    normal = stats.multivariate_normal(cov=KERNEL(X, X) + KERNEL.noise * np.eye(30))
    assert surprise + 15 * np.log(2 * np.pi) == pytest.approx(-normal.logpdf(Y))
    logs = np.log([*KERNEL.lengths, *KERNEL[1:]])
    differences = optimize.approx_fprime(logs, lambda at: kernel(at).surprise(X, Y)[0], 1e-6)
    np.testing.assert_allclose(slopes, differences, rtol=1e-3)


def test_the_process_conditions_a_normal_distribution():
    process, new = GaussianProcess(KERNEL, X[:-5], Y[:-5]), X[-5:]
    noisy = KERNEL(X[:-5], X[:-5]) + KERNEL.noise * np.eye(25)
    gain = np.linalg.solve(noisy, KERNEL(X[:-5], new)).T
    covariance, belief = KERNEL(new, new) - gain @ KERNEL(X[:-5], new), process.belief(new)
    np.testing.assert_allclose(belief.mean, gain @ Y[:-5])
    np.testing.assert_allclose(belief.variance, covariance.diagonal())
    np.testing.assert_allclose(belief.covariance(2), covariance[2])
    without = GaussianProcess(KERNEL, X[1:-5], Y[1:-5])
    assert process.left_out_errors()[0] == pytest.approx(Y[0] - without.mean(X[:1])[0])


def test_an_axis_that_does_nothing_gets_the_longest_length():
    lengths = fit_kernel(X, Y / Y.std(), np.arange(3)).lengths
    assert lengths[2] > 4 * lengths[0]


@pytest.mark.parametrize(("particles", "generations"), [(8, 5), (64, 3), (1, 25)])
def test_it_is_far_ahead_of_pso(particles, generations):
    ours, plain = (typical_best(kind, bowl, particles, generations) for kind in (GuidedPSO, PSO))
    assert ours < plain / 2


@pytest.mark.parametrize(
    "score",
    [
        pytest.param(lambda p: np.exp(300 * bowl(p)), id="a heavy tail"),
        pytest.param(lambda p: 1e30 if p["x0"] > 0.85 else bowl(p) - 5, id="wild and negative"),
        pytest.param(lambda p: None if p["x0"] > 0.85 else bowl(p), id="failures"),
        pytest.param(lambda p: 1e-9 * bowl(p), id="tiny"),
        pytest.param(lambda p: (0.0, bowl(p)), id="all tied"),
        pytest.param(lambda p: (round(bowl(p) * 4), bowl(p)), id="some tied"),
    ],
)
def test_awkward_scores_still_guide_it(score):
    assert typical_best(GuidedPSO, score) < typical_best(RandomSearch) / 2


def test_tamed_scores_keep_their_order():
    rng = np.random.default_rng(0)
    for _ in range(50):
        firsts = rng.choice(rng.standard_cauchy(6) ** 3, 12)
        scores = [comparable((first, rng.integers(3))) for first in firsts] + [comparable(None)]
        values = tamed(scores)
        for (a, one), (b, other) in itertools.permutations(
            zip(scores[:-1], values[:-1], strict=True), 2
        ):
            assert (a < b) == (one < other)
        assert values[-1] == values.max()
    assert tamed([(1.0,)] * 3) is tamed([comparable(None)] * 3) is None


def test_it_finds_options_in_any_order_and_integers():
    costs = dict(zip("abcdef", [3, 1, 4, 0, 5, 2], strict=True))
    space = {"u": Choice(*costs), "v": Choice(*costs), "n": Dimension(1, 20, "integer")}
    space["size"] = Choice(64, 8, 32, 16)

    def score(p):
        return costs[p["u"]] + costs[p["v"]] + abs(p["n"] - 13) / 4 + abs(np.log2(p["size"] / 32))

    assert min(map(score, history(GuidedPSO(space, 8), score, 8))) == 0


@pytest.mark.parametrize("score", [lambda p: p["n"] + len(p["kind"]), lambda p: None, lambda p: 1])
def test_no_point_comes_twice_until_there_is_no_other(score):
    space = {"n": Dimension(1, 20, "integer"), "kind": Choice("a", "bb", "ccc"), "x": Choice(0)}
    asked = [(p["n"], p["kind"]) for p in history(GuidedPSO(space, 10), score, 7)]
    assert len(set(asked[:60])) == 60
    assert len(asked) == 70


def test_a_space_that_is_used_up_repeats_its_best():
    asked = history(GuidedPSO({"n": Dimension(1, 8, "integer")}, 4), lambda p: p["n"], 3)
    assert [point["n"] for point in asked[8:]] == [1, 2, 3, 4]
    assert history(GuidedPSO({"x": Dimension(2, 2)}, 2), lambda p: 1, 2) == [{"x": 2}] * 4


def test_a_name_that_has_no_effect_makes_no_new_point():
    def effective(point):
        return point if point["cell"] == "cfc" else {"cell": point["cell"]}

    space = {"cell": Choice("gru", "cfc", "lstm"), "tau": Dimension(0, 1)}
    searcher = GuidedPSO(space, 6, effective=effective)
    asked = history(searcher, lambda p: effective(p).get("tau", -1), 4)
    assert sorted(p["cell"] for p in asked if p["cell"] != "cfc") == ["gru", "lstm"]
    features = Cube(space, effective).features(np.array([[0.1, 0.2], [0.2, 0.9]]))
    np.testing.assert_array_equal(*features)


@pytest.mark.parametrize("neighbourhood", ["star", "ring"])
def test_one_that_is_only_told_goes_on_alike_and_fits_once(neighbourhood, monkeypatch):
    whole, resumed = (GuidedPSO(CUBE, 4, seed=3, neighbourhood=neighbourhood) for _ in range(2))
    asked, fits = history(whole, bowl, 4), []
    monkeypatch.setattr(surrogate, "fit_kernel", lambda *a: fits.append(a) or fit_kernel(*a))
    for first in range(0, 12, 4):
        resumed.tell(list(map(bowl, asked[first : first + 4])), asked[first : first + 4])
    assert resumed.ask() == resumed.ask() == asked[12:]
    assert len(fits) == 1
    assert asked[:4] == PSO(CUBE, 4, seed=3).ask()
    with pytest.raises(LiquidJaxError, match="Expected 4 scores; got 3"):
        resumed.tell([1, 2, 3])


def test_rounding_does_not_change_the_points():
    rng = np.random.default_rng(0)
    rounded = history(GuidedPSO(CUBE, 8), lambda p: bowl(p) * (1 + 1e-14 * rng.normal()), 5)
    assert rounded == history(GuidedPSO(CUBE, 8), bowl, 5)


def test_after_thousands_of_trials_it_still_improves():
    searcher, points = GuidedPSO(CUBE, 8), RandomSearch(CUBE, 2000).ask()
    for first in range(0, 2000, 8):
        searcher.tell(list(map(bowl, points[first : first + 8])), points[first : first + 8])
    assert min(map(bowl, searcher.ask())) < min(map(bowl, points))


def test_a_pruned_trial_trails_the_median_as_it_trailed_the_quickest_quarter():
    """That quarter stood at 5 and then at 3, and the median ended at 3."""
    curves = [("ok", [5, 3, 2]), ("ok", [6, 4, 3]), ("ok", [7, 8, 4])]
    curves += [("pruned", [9]), ("pruned", [8, 6]), ("pruned", [5.5])]
    outcomes = [Outcome({}, (min(c), min(c)), Curve(status, c)) for status, c in curves]
    outcomes += [Outcome({}, (9, 1), Curve("pruned", ())), Outcome({}, None, Curve("diverged", ()))]
    *scores, failed = fair_scores(outcomes)
    assert [score[0] for score in scores] == [2, 3, 4, 7, 6, 3.5, 9]
    assert failed is None
    quick = Outcome({}, (4, 4), Curve("pruned", [4]))
    assert [score[0] for score in fair_scores([*outcomes[:4], quick])] == [2, 3, 4, 8, 3]


def test_the_effects_are_the_terms_of_a_sum_and_noise_has_none():
    space = {"idle": Dimension(0, 1), "kind": Choice("a", "b", "c"), "x": Dimension(0, 1)}
    points, noise = RandomSearch(space, 80).ask(), np.random.default_rng(1).normal(size=80)
    scores = [3 * p["x"] + (p["kind"] == "b") for p in points] + noise / 20
    found = effects(space, points, scores).by_name
    assert list(found) == ["x", "kind", "idle"]
    assert [each.size for each in found.values()] == pytest.approx([3, 1, 0], abs=0.25)
    assert found["kind"].values[found["kind"].scores.argmax()] == "b"
    assert not effects(space, points, noise).by_name


def test_a_best_point_at_the_end_of_a_range_is_not_tried_again_and_again():
    asked = history(GuidedPSO({"x": Dimension(0, 1)}, 64), lambda point: point["x"], 5)
    places = [point["x"] for point in asked]
    assert len(set(places)) == 320
    assert np.sum(np.array(places[:128]) < 0.01) <= 3


def test_one_score_that_is_too_good_to_be_true_does_not_flatten_the_others():
    values = tamed([(score,) for score in (-1e6, 0.1, 0.2, 0.5, 1.0, 2.0, 3.0)])
    assert (np.diff(values) > 0).all()
    assert np.ptp(values[1:]) > np.ptp(values) / 5
