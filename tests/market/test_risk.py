"""The statistics and baselines of risk, against published values, peers and a known process."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from arch import arch_model
from scipy import stats
from sklearn.metrics import d2_pinball_score, mean_gamma_deviance, mean_pinball_loss
from statsmodels.api import OLS
from statsmodels.stats.multitest import multipletests

from liquidjax import ConfigError, DataError, LiquidJaxWarning, market, score
from liquidjax.market.baselines import garch
from liquidjax.market.baselines.har import Har
from liquidjax.market.returns import close_to_close, future_return
from liquidjax.market.scoring import coverage, losses, statistics
from liquidjax.market.targets import Volatility
from liquidjax.market.universe.layout import Layout
from liquidjax.market.universe.panel import Panel
from tests import garches
from tests.garches import LEVELS, SHOCK
from tests.universes import scaled_from

UNIVERSE, DEVIATIONS = garches.simulate(6000)
BARS, DEVIATION = UNIVERSE["G0"], DEVIATIONS["G0"]
TRUTH = garches.truth(UNIVERSE, DEVIATIONS)[2000:]
VOLATILITY = pd.Series(DEVIATION, BARS.time, name="volatility_bps")[2000:]
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("level", "days", "least", "most"),
    [(0.01, 510, 2, 10), (0.01, 1000, 5, 16), (0.05, 255, 7, 20), (0.05, 1000, 38, 64)],
)
def test_kupiecs_test_accepts_the_counts_of_his_table(level, days, least, most):
    def is_accepted(count):
        found = coverage.of_level(
            np.arange(days) < count, level, Layout.of_series(days), np.ones(days, bool)
        )
        return found["kupiec_p_value"] > 0.05

    assert list(filter(is_accepted, range(100))) == list(range(least, most + 1))


def test_christoffersens_test_is_the_g_test_of_the_transitions():
    is_below = np.convolve(RNG.random(2000) < 0.03, [1, 1], "same") > 0
    found = coverage.of_level(is_below, 0.05, Layout.of_series(2000), np.ones(2000, bool))
    counts = pd.crosstab(is_below[:-1], is_below[1:])
    apart = stats.chi2_contingency(counts, correction=False, lambda_="log-likelihood")
    share = stats.power_divergence(np.bincount(is_below), [1900, 100], lambda_="log-likelihood")
    both = stats.chi2.sf(apart.statistic + share.statistic, 2)
    expected = share.pvalue, apart.pvalue, both
    np.testing.assert_allclose([found[name] for name in coverage.TESTS], expected, rtol=1e-6)


@pytest.mark.parametrize(("count", "horizon"), [(30, 1), (1, 5), (30, 5)])
def test_shared_and_overlapping_outcomes_fail_true_quantiles_no_more_than_chance(count, horizon):
    days, rng, failures = 1000, np.random.default_rng(1), np.zeros(3)
    layout = Layout.of(np.arange(count).repeat(days), np.tile(np.arange(days), count))
    is_apart = coverage.apart(layout, np.ones(count * days, bool), horizon)
    for _ in range(100):
        moves = rng.standard_normal((count, days + horizon)) + rng.standard_normal(days + horizon)
        sums = sum(moves[:, k : k + days] for k in range(horizon)) / (2 * horizon) ** 0.5
        found = coverage.of_level(sums.ravel() < stats.norm.ppf(0.05), 0.05, layout, is_apart)
        failures += [found[name] < 0.05 for name in coverage.TESTS]
    assert failures.max() <= 11


def test_the_losses_are_scikit_learns():
    actual, volatility = RNG.normal(size=200), np.exp(RNG.normal(size=200))
    rows = pd.DataFrame({"actual": actual, "forecast": 0.0, "volatility_bps": volatility})
    rows["realised_bps"] = np.exp(actual)
    deviance = mean_gamma_deviance(np.exp(2 * actual), volatility**2)
    assert losses.of_risk(rows)["qlike"].mean() == pytest.approx(deviance / 2)
    rows = pd.DataFrame({"actual": actual, "q0.1": -volatility})
    assert losses.of_rows(rows).mean() == pytest.approx(
        mean_pinball_loss(actual, -volatility, alpha=0.1)
    )
    constant = np.full((200, 1), np.quantile(actual, 0.1))
    expected = d2_pinball_score(actual, -volatility, alpha=0.1)
    assert losses.merit(rows, constant) == pytest.approx(expected)


def test_holms_correction_is_statsmodels():
    p_values = RNG.random(9) ** 4
    expected = multipletests([*p_values, 1, 1], method="holm")[1][:9]
    np.testing.assert_allclose(statistics.holm(p_values, 11), expected)


@pytest.fixture(scope="module")
def fit():
    return garch.Garch.fit(close_to_close(BARS))


def test_garch_finds_the_process_and_forecasts_as_arch_does(fit):
    true = garches.ALPHA, garches.GAMMA, garches.BETA
    np.testing.assert_allclose((fit.alpha, fit.gamma, fit.beta), true, atol=0.03)
    peer = arch_model(close_to_close(BARS) / fit.scale_bps, o=1, dist="t").fix([*fit[:5], 7])
    variances = peer.forecast(horizon=5, start=500).variance.mean(axis=1) + fit.mu**2
    found = fit.volatility_bps(fit.next_variances(BARS), 5)[500:]
    np.testing.assert_allclose(found, fit.scale_bps * variances**0.5, rtol=1e-6)


def test_its_quantiles_are_those_of_a_plain_simulation(fit):
    starts = np.array([0.3, 1.0, 6.0])
    first = fit.mu + np.outer(starts**0.5, np.quantile(fit.residuals, LEVELS))
    found = fit.quantiles_bps(starts, 1, LEVELS)
    np.testing.assert_allclose(found, fit.scale_bps * first, rtol=0.01, atol=0.1)
    for start, quantiles in zip(starts, fit.quantiles_bps(starts, 10, LEVELS), strict=True):
        variance, total = start, 0
        for shock in RNG.choice(fit.residuals, (10, 100_000)):
            move = variance**0.5 * shock
            total += fit.mu + move
            variance = (
                fit.omega + (fit.alpha + fit.gamma * (move < 0)) * move**2 + fit.beta * variance
            )
        expected = fit.scale_bps * np.quantile(total, LEVELS)
        np.testing.assert_allclose(quantiles, expected, atol=0.06 * expected[-1])


def seasonal(days):
    """Hourly bars whose only signal is that each day's 9:00 in New York is five times as wild."""
    local = pd.date_range("2020-01-01", periods=24 * days, freq="h", tz="America/New_York")
    steps = np.where(local.hour == 9, 5, 1)[:, None] * RNG.normal(0, 3e-4, (len(local), 12))
    path = 100 * np.exp(steps.cumsum()).reshape(steps.shape)
    opens = np.r_[100, path[:-1, -1]]
    prices = opens, np.maximum(opens, path.max(1)), np.minimum(opens, path.min(1)), path[:, -1]
    columns = local.tz_convert(None).to_numpy(), *prices, np.ones(len(local)), np.zeros(len(local))
    return market.Bars(*columns, interval=np.timedelta64(1, "h")), local


def test_knowing_the_clock_is_no_skill():
    bars, local = seasonal(400)
    by_clock = pd.Series(10.4 * np.where(local.hour == 8, 5, 1), local, name="volatility_bps")
    by_clock *= np.exp(RNG.normal(0, 0.1, len(bars)))  # As if it had been estimated.
    summary = score(by_clock[24 * 300 :], bars).summary
    assert summary["baselines"]["har"]["r2"] > 0.9 * summary["holdout"]["r2"] > 0.04
    assert not summary["verdict"]["skill"]


def test_har_is_least_squares_on_closes_and_ranges():
    bars, rows = market.simulate(4000).bars, slice(200, 3990)
    har = Har.fit(Panel.of(bars, rows), 5, 0.01)
    sizes = pd.Series(close_to_close(bars)), pd.Series(1e4 * np.log(bars.high / bars.low))
    logs = [np.log((s**2).rolling(n).mean().clip(1e-4)) / 2 for s in sizes for n in (1, 5, 22, 66)]
    x, y = np.column_stack([np.ones(4000), *logs])[rows], logs[1].shift(-5).to_numpy()[rows]
    without = dataclasses.replace(har, clock={}).forecast(bars, rows)
    peer = OLS(y - (har.forecast(bars, rows) - without), x).fit()
    np.testing.assert_allclose(without, peer.fittedvalues, atol=1e-4)


def test_one_bad_price_does_not_set_the_factor():
    def factor(bars):
        panel = Panel.of(bars, slice(200, 5990))
        return Volatility(horizon=1).calibrated([panel], lambda: np.log(DEVIATION[200:5990])).factor

    assert factor(scaled_from(BARS, 3000, 100)) == pytest.approx(factor(BARS), rel=0.006)
    assert factor(BARS) == pytest.approx(1, abs=0.03)


def test_a_market_that_often_stands_still_has_true_ratios_and_a_sound_garch():
    rng = np.random.default_rng(0)
    close = 50 * np.exp(np.cumsum((rng.random(3000) < 0.2) * rng.choice([-1e-3, 1e-3], 3000)))
    opens = np.r_[50, close[:-1]]
    prices = {"high": np.maximum(opens, close), "low": np.minimum(opens, close)}
    thin = dataclasses.replace(BARS[:3000], open=opens, close=close, **prices)
    summary = score(pd.Series(20**0.5, thin.time, name="volatility_bps")[2000:], thin).summary
    for figures in (summary["holdout"], summary["baselines"]["har"], summary["baselines"]["garch"]):
        assert figures["variance_ratio"] == pytest.approx(1, abs=0.2)


def test_a_moving_average_of_a_whole_real_history_has_no_skill(data):
    path = data / "universes/shares_daily.parquet"
    bars = market.read_bars(pd.read_parquet(path, filters=[("symbol", "=", "A")]))
    average = pd.Series(close_to_close(bars) ** 2, bars.time).ewm(alpha=0.06).mean()[700:] ** 0.5
    summary = score(average.rename("volatility_bps"), bars, {"target.horizon": 5}).summary
    assert not summary["verdict"]["skill"]
    assert summary["against_garch"]["share"] > 0.9


def test_forecasts_that_do_not_overlap_are_all_tested_and_need_their_horizon():
    sparse = TRUTH[::5].assign(**5**0.5 * TRUTH[::5].filter(like="q0"))
    with pytest.warns(LiquidJaxWarning, match="have no forecast"):
        summary = score(sparse, BARS, {"target.horizon": 5}).summary
    assert summary["holdout"]["coverage"][0]["kupiec_p_value"] is not None
    with pytest.raises(DataError, match="Say how many bars ahead"):
        score(TRUTH.assign(**5**0.5 * TRUTH.filter(like="q0")), BARS)


def test_true_quantiles_have_skill_and_cover_as_they_should():
    found = score(TRUTH, BARS)
    summary, actual = found.summary, future_return(BARS, 1)[2000:-2]
    each = (mean_pinball_loss(actual, TRUTH[f"q{a}"][:-2], alpha=a) for a in LEVELS)
    assert summary["holdout"]["pinball"] == pytest.approx(np.mean([*each]))
    assert summary["verdict"]["skill"]
    assert "coverage was within chance" in summary["verdict"]["text"]
    assert 0.99 < summary["against_garch"]["share"] < 1
    assert "Christoffersen" in str(found)


def test_narrow_or_constant_quantiles_are_found_out():
    columns = TRUTH.filter(like="q0").columns
    narrow = score(TRUTH.assign(**0.8 * TRUTH[columns]), BARS).summary
    assert "below the 1% quantile" in narrow["verdict"]["text"]
    constant = score(TRUTH.assign(**TRUTH[columns].mean()), BARS).summary
    assert not constant["verdict"]["skill"]
    assert "breaches were not independent" in constant["verdict"]["text"]


def test_a_short_holdout_does_not_judge_a_tail():
    summary = score(TRUTH[-300:], BARS).summary
    assert "too few bars to judge the coverage at 1% and 99%" in summary["verdict"]["text"]
    assert [own["kupiec_p_value"] is None for own in summary["holdout"]["coverage"][:2]] == [1, 0]


def test_the_true_volatility_is_unbiased_and_a_low_one_is_named():
    summary = score(VOLATILITY, BARS).summary
    low, high = summary["intervals"]["variance_ratio"]
    assert low < 1 < high
    assert summary["holdout"]["qlike"] < summary["baselines"]["har"]["qlike"]
    assert "times the square of volatility_bps" in " ".join(
        score(VOLATILITY / 1.3, BARS).summary["notes"]
    )


def test_a_universes_baselines_also_forecast_a_name_that_lists_late():
    universe, deviations = garches.simulate(1500, 3)
    table, late = garches.truth(universe, deviations), universe["G2"][800:]
    universe = market.Universe([*universe.members[:2], late])
    with pytest.warns(LiquidJaxWarning, match="baselines need the bars before"):
        summary = score(table[table["time"] >= late.time[0]], universe).summary
    own = summary["instruments"][2]
    assert (own["symbol"], own["bars"]) == ("G2", 498)
    assert own["baselines_d2"]["garch"] == pytest.approx(own["d2"], abs=0.01)


def test_without_arch_there_is_no_garch_and_a_reason(monkeypatch):
    monkeypatch.setattr(garch.importlib.util, "find_spec", lambda name: None)
    found = score(VOLATILITY, BARS)
    assert "garch" not in found.summary["baselines"]
    assert "the extra `garch`" in " ".join(str(found).split())


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (TRUTH.rename(columns={"q0.99": "q99"}), "level is between 0 and 1"),
        (TRUTH.assign(**TRUTH.filter(like="q0") / 1e4), "other units"),
        (TRUTH.assign(**{"q0.010": 0.0}), "two columns for one quantile"),
        (VOLATILITY * 252**0.5, "is not annual"),
        (VOLATILITY - 80, "must be above zero"),
        (garches.truth(UNIVERSE, DEVIATIONS)[:400], "need 700 bars before"),
        (DEVIATION, "table with times"),
    ],
)
def test_a_table_that_cannot_be_right_is_refused(table, words):
    with pytest.raises(DataError, match=words):
        score(table, BARS)


def test_the_config_chooses_among_a_tables_forecasts():
    table = TRUTH.assign(forecast=SHOCK.rvs(4000, random_state=0), volatility_bps=VOLATILITY.values)
    assert score(table, BARS).summary["target"]["kind"] == "return"
    assert "qlike" in score(table, BARS, {"target.kind": "volatility"}).summary["holdout"]
    assert score(table, BARS, {"target.quantiles": 0.01}).summary["target"]["quantiles"] == [0.01]
    with pytest.raises(DataError, match=r"not those of target\.kind=quantiles"):
        score(table, BARS, {"target.quantiles": 0.02})
    with pytest.raises(ConfigError, match=r"target\.quantiles must be"):
        score(table, BARS, {"target.quantiles": (0.5, 1.5)})
