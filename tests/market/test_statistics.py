import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from experiments.studies.surrogates import without_signal
from liquidjax import market
from liquidjax.market import returns
from liquidjax.market.baselines import linear
from liquidjax.market.scoring import intervals, statistics
from liquidjax.market.splits import purged_splits
from liquidjax.market.targets import Volatility


def test_the_published_deflated_sharpe():
    luck = statistics.luckiest_sharpe(0.002, 100)
    assert luck == pytest.approx(0.113172, abs=1e-6)
    deflated = statistics.probabilistic_sharpe(2.5 / 250**0.5, 1250, -3, 10, luck)
    assert deflated == pytest.approx(0.900397, abs=1e-6)
    assert statistics.luckiest_sharpe(0.002, 1) == 0


def test_pbo_by_hand_and_on_noise():
    sums = np.array([(5, 1, 0, 2), (4, 0, 2, 1), (-6, 2, 1, 3), (0, 1, -2, 4)], float)
    assert statistics.overfitting_probability(np.ones((4, 4)), sums) == pytest.approx(1 / 6)

    def pbo(pnl):
        counts = np.full((8, 20), len(pnl))
        return statistics.overfitting_probability(counts, pnl.sum(axis=0), (pnl**2).sum(axis=0))

    noise = np.random.default_rng(0).normal(size=(200, 50, 8, 20))
    assert np.mean([pbo(pnl) for pnl in noise]) == pytest.approx(0.5, abs=0.05)
    assert pbo(noise[0] + (np.arange(20) == 3)) == 0


def test_rank_ic_and_diebold_mariano_by_hand():
    y, f = np.array([0.01, -0.02, 0.03, 0]), np.array([0.005, -0.01, 0, 0.01])
    assert statistics.rank_information_coefficient(y, f) == pytest.approx(0.2)
    tied = np.random.default_rng(0).integers(5, size=(2, 50)).astype(float)
    assert statistics.rank_information_coefficient(*tied) == pytest.approx(
        stats.spearmanr(*tied)[0]
    )
    test = statistics.diebold_mariano(np.arange(6.0) ** 2, np.square([0, 2, 3, 3, 5, 6.0]), 1, 0)
    assert (test.statistic, 2 * test.p_value) == pytest.approx((-2.490488, 0.05513), abs=1e-5)


def test_sharpe_and_drawdown_agree_with_empyrical():
    empyrical = pytest.importorskip("empyrical", reason="empyrical-reloaded is not installed")
    pnl = np.random.default_rng(0).standard_t(4, 2000) * 30 + 1
    pnl[0] = -3000
    assert statistics.sharpe(pnl, 1700) == pytest.approx(
        empyrical.sharpe_ratio(pnl, annualization=1700)
    )
    assert statistics.max_drawdown(pnl) == pytest.approx(-empyrical.max_drawdown(pnl / 1e4))
    np.testing.assert_allclose(statistics.gains(pnl), empyrical.cum_returns(pnl / 1e4), atol=1e-12)


def test_indicators_agree_with_ta_lib():
    talib = pytest.importorskip("talib", reason="TA-Lib is not installed")
    bars = market.simulate(1500).bars
    ours = pd.DataFrame(market.compute_features(bars), columns=market.FEATURE_NAMES)
    price = 1e4 * np.log(bars.close)
    moves, size = talib.MOM(price, 1), np.log1p(bars.volume)

    def rms(values, window):
        return np.sqrt(talib.SMA(values**2, window))

    unit = rms(moves, 66) + 0.1 * rms(moves, 198) + 1e-3
    theirs = {
        "return_22": talib.MOM(price, 22) / unit / 22**0.5,
        "trend_66": (price - talib.SMA(price, 66)) / unit / 66**0.5,
        "channel_22": 1 + talib.WILLR(price, price, price, 22) / 50,
        "volatility_10": np.log(rms(moves, 10) + 0.05 * unit),
        "volume_5": talib.SMA(size, 5) - talib.SMA(size, 198),
    }
    for name, values in theirs.items():
        np.testing.assert_allclose(ours[name][200:], values[200:], atol=1e-4, err_msg=name)
    # Wilder's RSI starts from plain means, so its first value is Cutler's.
    first = [talib.RSI(price[t - 14 : t + 1], 14)[-1] for t in range(200, 1500)]
    np.testing.assert_allclose(50 + 50 * ours["rsi_14"][200:], first, atol=1e-4)


def test_intervals_cover_the_truth_when_outcomes_overlap():
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        signal, noise = (np.convolve(rng.normal(size=2504), np.ones(5), "valid") for _ in "ab")
        rows = pd.DataFrame(
            {"forecast": signal, "actual": signal + 3 * noise, "pnl_bps": noise + 0.5}
        )
        ends = intervals.bootstrap(rows, 5, 250)
        truths = {"r2": 0.1, "ic": 0.1**0.5, "sharpe": 0.5 * 50**0.5, "total_pnl_bps": 1250}
        covered.append([ends[name][0] < truth < ends[name][1] for name, truth in truths.items()])
    assert np.mean(covered, axis=0) == pytest.approx(0.94, abs=0.05)


def test_the_interval_of_a_long_drawdown_holds_it():
    actual = np.random.default_rng(0).normal(size=900)
    pnl = np.repeat([10.0, -10.0, 10.0], 300)
    rows = pd.DataFrame({"forecast": actual, "actual": actual, "pnl_bps": pnl})
    low, high = intervals.bootstrap(rows, 1, 250)["max_drawdown"]
    assert low < 1 - 0.999**300 <= high + 1e-12


def test_a_drawn_paths_drawdown_is_that_of_its_rows():
    rng = np.random.default_rng(0)
    blocks, drawn = list(rng.normal(0, 0.01, (12, 9))), rng.integers(12, size=(30, 12))
    paths = (np.expm1(np.ravel([blocks[i] for i in row])) for row in drawn)
    plain = [statistics.max_drawdown(1e4 * path) for path in paths]
    np.testing.assert_allclose(intervals._drawdowns(blocks, drawn), plain)


def test_ridge_equals_least_squares_on_augmented_rows():
    rng = np.random.default_rng(0)
    x, y = rng.normal(1, 1, (70_000, 4)), rng.normal(2, 1, 70_000)
    design = np.r_[np.c_[np.ones(len(x)), x], np.c_[np.zeros(4), 100 * np.eye(4)]]
    expected = np.linalg.lstsq(design, np.r_[y, np.zeros(4)])[0]
    np.testing.assert_allclose(linear.fit_ridge(x, y, [0, 1e4])[:, 1], expected, rtol=1e-7)


def test_the_volatility_target_is_floored_and_looks_only_forward():
    bars = market.simulate(400).bars
    moves = 1e4 * np.diff(np.log(bars.close))
    plain = [np.log(max(9, np.sqrt(np.mean(moves[t : t + 5] ** 2)))) for t in range(395)]
    actual = Volatility(horizon=5, floor_bps=9).actual(bars)
    np.testing.assert_allclose(actual[:395], plain)
    assert np.isnan(actual[395:]).all()
    assert 0.1 < np.mean(actual[:395] == np.log(9)) < 0.9


@pytest.mark.parametrize(("folds", "horizon"), list(itertools.product([1, 2, 3, 7], [1, 20])))
def test_folds_expand_and_no_outcome_reaches_the_next_part(folds, horizon):
    splits = purged_splits(10_007, 0.2, horizon, 32, folds)
    assert len(splits.folds) == folds
    starts = [fold.validation.start for fold in splits.folds] + [splits.holdout.start]
    for fold, following in zip(splits.folds, starts[1:], strict=True):
        assert fold.train.start == 200
        # The last decision is judged at the open `horizon + 1` bars on.
        assert fold.train.stop - 1 + horizon + 1 == fold.validation.start - 1
        assert fold.validation.stop - 1 + horizon + 1 == following - 1


def test_destroying_the_signal_keeps_the_size_of_each_move():
    bars, signal = market.simulate(20_000, strength=0.3)
    null = without_signal(bars, "return", seed=0)
    np.testing.assert_allclose(
        *(np.abs(returns.close_to_close(b)) for b in (null, bars)), atol=1e-7
    )
    assert abs(np.corrcoef(signal[:-1], returns.future_return(null, 1)[:-1])[0, 1]) < 0.02

    def clustering(bars):
        sizes = np.abs(returns.close_to_close(bars))
        return np.corrcoef(sizes[1:], sizes[:-1])[0, 1]

    assert clustering(null) > 0.1 > 0.02 > abs(clustering(without_signal(bars, "volatility", 0)))


@pytest.mark.parametrize("step", [0.0, 1e-4])
def test_a_statistic_of_returns_that_never_vary_is_none(step):
    rng = np.random.default_rng(0)
    steady = 1e4 * np.diff(np.log(100 * (1 + step) ** np.arange(901)))  # Equal but for rounding.
    forecast = np.linspace(0, 1, 900) + 0.1 * rng.normal(size=900)
    earlier = rng.normal(-1, 5, 2000)
    assert statistics.hodrick_p_value(forecast, np.r_[earlier, steady], 5) is None
    assert statistics.hodrick_p_value(forecast, np.r_[earlier, earlier[:900]], 5) > 0.001
    for pair in ((steady, forecast), (forecast, steady)):
        assert statistics.covariance_p_value(*pair, 5) is None
        assert statistics.information_coefficient(*pair) is None
        assert statistics.rank_information_coefficient(*pair) is None
    assert statistics.sharpe(steady) is None
    assert statistics.chance_sharpe_exceeds(steady) is None
    assert statistics.r_squared(steady, forecast, steady[0]) is None
    assert statistics.diebold_mariano(forecast * 3 / 3, forecast, 5) is None

    rows = pd.DataFrame({"forecast": forecast, "actual": steady, "pnl_bps": steady})
    ends = intervals.bootstrap(rows, 5, 250, steady[0])
    assert [name for name in ends if ends[name] is None] == ["r2", "ic", "sharpe"]


def test_a_constant_forecast_has_no_interval_for_its_correlation():
    actual = np.random.default_rng(0).normal(size=900)
    for level in (0.1, 0.3, 0.7, 1.1, 2.3):
        rows = pd.DataFrame({"forecast": level, "actual": actual, "pnl_bps": actual})
        assert intervals.bootstrap(rows, 1, 250)["ic"] is None


def test_a_ruined_backtest_has_no_intervals_for_its_trading():
    actual, forecast = np.random.default_rng(0).normal(size=(2, 400))
    pnl = np.r_[np.full(47, 1000.0), -15_000, np.zeros(352)]
    rows = pd.DataFrame({"forecast": forecast, "actual": actual, "pnl_bps": pnl})
    ends = intervals.bootstrap(rows, 1, 250)
    assert [name for name in ends if ends[name]] == ["r2", "ic"]
