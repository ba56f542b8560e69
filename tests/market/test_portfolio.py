"""A universe's portfolios and its tests of skill, against plain loops and known answers."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from liquidjax import ConfigError, market, score
from liquidjax.market.returns import close_to_close
from liquidjax.market.scoring import statistics
from liquidjax.market.scoring.rules import Rules
from liquidjax.market.scoring.scorecard import score_returns
from liquidjax.market.splits import purged_splits
from liquidjax.market.universe import closing, market_wide
from liquidjax.market.universe.panel import Panel
from tests.universes import DAY, invent, replacing, scaled_from

RAGGED = invent(6, 500, ragged=True)
RAGGED = replacing(RAGGED, scaled_from(RAGGED["S2"], len(RAGGED["S2"]) - 1, 0.75))  # Its last day.
COST, HORIZON, FIRST = 3.0, 2, 300


def forecasts_of(universe):
    rng = np.random.default_rng(1)
    tables = (
        pd.DataFrame({"time": b.time, "symbol": b.symbol, "forecast": rng.normal(2, 10, len(b))})
        for b in universe
    )
    table = pd.concat(tables).sort_values("time", kind="stable", ignore_index=True)
    return table[table["time"] >= universe.time[FIRST]]


def by_a_plain_loop(universe, forecasts, kind):
    """Each time's P&L, and what the book holds and trades then."""
    given, asked, book = forecasts.set_index(["time", "symbol"]), collections.defaultdict(list), {}
    for time in universe.time[FIRST : -HORIZON - 1]:
        risks, rows = {}, {}
        for bars in universe:
            row = np.flatnonzero(bars.time <= time)[-1] if bars.time[0] <= time else None
            if row is not None and time - bars.time[row] <= 31 * DAY:
                moves = close_to_close(bars)[max(0, row - 65) : row + 1]
                risks[bars.symbol] = np.sqrt(np.mean(moves**2))
                rows |= {bars.symbol: row} if bars.time[row] == time else {}
        for symbol in rows:
            forecast = given.loc[(time, symbol), "forecast"]
            asked[symbol].append(np.sign(forecast) if kind == "each" else forecast)
        means = np.array([sum(asked[symbol][-HORIZON:]) / HORIZON for symbol in rows])
        if kind == "each":
            inverse = {s: 1 / max(r, np.mean([*risks.values()]) / 5) for s, r in risks.items()}
            weights = means * [inverse[symbol] for symbol in rows] / sum(inverse.values())
        else:
            ranks = stats.rankdata(means) - (len(means) + 1) / 2
            weights = ranks / np.abs(ranks).sum() * len(rows) / len(risks)
            assert abs(weights.sum()) < 1e-12
        pnl = traded = 0
        for (symbol, row), weight in zip(rows.items(), weights, strict=True):
            bars = universe[symbol]
            prices = [*bars.open, bars.close[-1]]  # It is closed at its last price.
            weight = weight if row + 1 < len(bars) else 0
            traded += abs(weight - book.get(symbol, 0))
            pnl += weight and weight * 1e4 * (prices[row + 2] / prices[row + 1] - 1)
            book[symbol] = weight
        yield pnl - COST * traded, traded, sum(book.values()), sum(map(abs, book.values()))


@pytest.mark.parametrize("kind", ["each", "long_short"])
def test_a_plain_loop_rebuilds_the_portfolio(kind):
    forecasts = forecasts_of(RAGGED)
    config = {"backtest.portfolio": kind, "backtest.cost_bps": COST, "target.horizon": HORIZON}
    summary = score(forecasts, RAGGED, config).summary
    pnl, traded, net, gross = map(
        np.array, zip(*by_a_plain_loop(RAGGED, forecasts, kind), strict=True)
    )
    figures, per_year = summary["holdout"], summary["holdout"]["bars_per_year"]
    names = sorted(own["total_pnl_bps"] for own in summary["instruments"])
    expected = {
        "total_pnl_bps": pnl.sum(),
        "total_return": np.prod(1 + pnl / 1e4) - 1,
        "sharpe": pnl.mean() / pnl.std(ddof=1) * per_year**0.5,
        "turnover": traded.mean() * per_year,
        "costs_paid_bps": COST * traded.sum(),
        "net_exposure": net.mean(),
        "gross_exposure": gross.mean(),
    }
    assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert sum(names) == pytest.approx(pnl.sum())


def test_a_delisted_position_takes_its_last_fall_and_the_profits_sources_are_counted():
    panel, bars = Panel.of(RAGGED, slice(FIRST, 498)), RAGGED["S2"]
    position = np.where(panel.layout.member == 2, -1.0, 0.0)
    card = score_returns(panel, position, position, 1, Rules(COST))
    pnl = card.rows.set_index("symbol").loc["S2", "pnl_bps"].to_numpy()
    moves = np.array([bars.open[-1] / bars.open[-2], bars.close[-1] / bars.open[-1]])
    np.testing.assert_allclose(pnl[-3:], [*(1e4 * (1 - moves)), -COST])
    assert pnl.sum() > 0
    assert card.figures["best_names_share"] == pytest.approx(1)
    assert card.figures["best_days_share"] == pytest.approx(np.sort(pnl)[-5:].sum() / pnl.sum())


def test_a_last_price_at_which_nothing_traded_is_still_taken():
    bars = RAGGED["S2"]
    is_last, price = np.arange(len(bars)) == len(bars) - 1, 0.7 * bars.close[-2]
    last = dict.fromkeys(("open", "high", "low", "close"), price) | {"volume": 0}
    columns = {name: np.where(is_last, last[name], getattr(bars, name)) for name in last}
    panel = Panel.of(replacing(RAGGED, dataclasses.replace(bars, **columns)), slice(FIRST, 498))
    position = 1.0 * (panel.layout.member == 2)
    rows = score_returns(panel, position, position, 1, Rules()).rows.set_index("symbol")
    assert rows.loc["S2", "pnl_bps"].iloc[-3] == pytest.approx(1e4 * (price / bars.open[-2] - 1))


def test_one_that_leaves_and_returns_is_traded_as_two_that_are_listed_in_turn():
    bars = scaled_from(RAGGED["S0"], 420, 3.0)
    away = replacing(RAGGED, bars[(np.arange(500) < 340) | (np.arange(500) >= 420)])
    forecasts = forecasts_of(away).assign(position=lambda table: np.sign(table["forecast"]) / 6)
    later = (forecasts["symbol"] == "S0") & (forecasts["time"] >= bars.time[420])
    renamed = forecasts.assign(symbol=forecasts["symbol"].mask(later, "T"))
    two = [*replacing(RAGGED, bars[:340]), dataclasses.replace(bars[420:], symbol="T")]
    summaries = score(forecasts, away).summary, score(renamed, market.Universe(two)).summary
    ours, expected = (summary["holdout"] for summary in summaries)
    for name in ("total_pnl_bps", "gross_exposure", "turnover", "judged_bars", "r2"):
        assert ours[name] == pytest.approx(expected[name])
    assert summaries[0]["baselines"]["buy_and_hold"]["gross_exposure"] < 1.003


@pytest.mark.parametrize(("late_share", "is_found"), [(0, False), (0.25, True), (1, True)])
def test_days_that_close_apart_are_found(late_share, is_found):
    for seed in range(5):
        universe = invent(8, 2500, leads=0.1, early=3, late_share=late_share, seed=seed)
        assert bool(closing.sign_of_unlike_closes(universe)) == is_found


def test_bars_that_overlap_count_as_of_one_time():
    universe, hour = invent(4, 500), np.timedelta64(1, "h")
    apart = market.Universe(
        [dataclasses.replace(bars, time=bars.time + n * hour) for n, bars in enumerate(universe)]
    )

    def figures(data, times):
        panel = Panel.of(data, slice(FIRST * times, 490 * times))
        forecast = panel.gather(close_to_close)
        return score_returns(panel, forecast, np.full(len(panel), 0.25), 1, Rules()).figures

    ours, expected = figures(apart, 4), figures(universe, 1)
    for name in ("sharpe", "psr", "times", "p_value", "hodrick_p_value", "max_drawdown"):
        assert ours[name] == pytest.approx(expected[name], rel=1e-3)
    from_noon = Panel.of(apart, slice(2, 40)).layout
    assert from_noon.counts.tolist() == [2, *[4] * 9]
    with pytest.raises(ConfigError, match="no two of these"):
        Rules(portfolio="long_short").for_bars(apart)


def test_ranks_that_never_change_have_skill_if_they_are_right():
    def p_values(seed, spread):
        drifts = np.linspace(-spread, spread, 12)
        members = [
            scaled_from(bars, 0, np.exp(drift * np.arange(300)))
            for bars, drift in zip(invent(12, 300, seed=seed), drifts, strict=True)
        ]
        panel = Panel.of(market.Universe(members), slice(100, 298))
        forecast = panel.each(lambda b, rows: np.full(198, float(b.symbol[1:])))
        card = score_returns(panel, forecast, 0 * forecast, 1, Rules(portfolio="long_short"))
        return [card.figures[name] for name in ("p_value", "hodrick_p_value")]

    assert max(p_values(0, 0.004)) < 0.001
    assert (np.array([p_values(seed, 0) for seed in range(40)]) < 0.05).sum(axis=0).max() <= 5


def test_the_cross_sectional_ic_is_the_mean_of_spearmans():
    panel = Panel.of(RAGGED, slice(FIRST, 498))
    forecast = np.random.default_rng(0).integers(5, size=len(panel)) * 1.0
    card = score_returns(panel, forecast, 0 * forecast, 1, Rules())
    each = (
        card.rows.dropna()
        .groupby("time")
        .apply(lambda rows: rows["forecast"].corr(rows["actual"], "spearman"))
    )
    assert card.figures["cross_sectional_ic"] == pytest.approx(each.mean())


def test_instruments_that_move_together_are_not_counted_as_so_many_witnesses():
    ours, naive = np.zeros(2), 0
    for seed in range(60):
        panel = Panel.of(invent(12, 300, seed=seed), slice(100, 298))
        forecast = panel.gather(close_to_close)
        card = score_returns(panel, forecast, 0 * forecast, 1, Rules())
        ours += [card.figures[name] < 0.05 for name in ("p_value", "hodrick_p_value")]
        naive += (
            statistics.covariance_p_value(
                forecast, panel.gather(lambda b: np.roll(close_to_close(b), -1)), 1
            )
            < 0.05
        )
    assert ours.max() <= 6 < naive


def test_no_outcome_of_a_thin_instrument_reaches_into_the_next_part():
    [fold], thin = purged_splits(500, 0.1, 10, 8).folds, RAGGED["S3"]
    rows = {bars.symbol: own for bars, own in Panel.purged(RAGGED, fold.train, 10)}
    assert thin.time[rows["S3"].stop - 1 + 10] < RAGGED.time[fold.validation.start]
    assert rows["S0"] == fold.train


def test_the_market_wide_inputs_are_means_over_those_that_have_warmed_up_and_have_a_bar():
    time, column = RAGGED.time[330], market.FEATURE_NAMES.index("return")
    own = [market.compute_features(bars)[bars.time == time, column] for bars in RAGGED]
    assert np.isnan(own[4]).all()
    found = RAGGED.means.values[330, market_wide.NAMES.index("market: return")]
    assert found == pytest.approx(np.nanmean(np.concatenate(own)), rel=1e-5)


def test_a_flat_instrument_does_not_take_the_portfolio():
    flat = dict.fromkeys(("open", "high", "low", "close"), np.full(500, 5.0))
    universe = replacing(RAGGED, dataclasses.replace(RAGGED["S0"], **flat))
    held = score(forecasts_of(universe), universe).summary["baselines"]["buy_and_hold"]
    assert 0.9 < held["gross_exposure"] < 1.01
    assert held["max_drawdown"] > 0.01


def test_ranks_need_both_sides_and_several_instruments():
    with pytest.raises(ConfigError, match="not both"):
        Rules(long_only=True, portfolio="long_short")
    with pytest.raises(ConfigError, match="only one"):
        Rules(portfolio="long_short").for_bars(RAGGED.only("S0"))
