"""Invented universes of daily bars, whose answers are known."""

import dataclasses

import numpy as np
import pandas as pd

from liquidjax import market
from liquidjax.market.bars import COLUMNS, PRICES

DAY = np.timedelta64(1, "D")


def invent(
    count=8, days=900, *, follows=0.0, leads=0.0, early=0, late_share=1.0, ragged=False, seed=0
):
    """Half of each return's variance is the market's, and the instruments' volatilities differ.

    A return has `follows` times its own last one, and `leads` times the market's last one.
    The first `early` close before the `late_share` of the market's variance, and take it next day.
    If `ragged`, S1 lists late, S2 is delisted, S3 lacks a day in five and S4 lists very late.
    """
    rng = np.random.default_rng(seed)
    time = pd.bdate_range("2010-01-04", periods=days).to_numpy()
    common = rng.standard_normal((days, 1))
    moves = (common + rng.standard_normal((days, count))) / 2**0.5
    if early:
        apart = (late_share * (1 - late_share)) ** 0.5 * rng.standard_normal((days, 1))
        moves[1:, :early] -= np.diff(late_share * common + apart, axis=0) / 2**0.5
    moves[1:] += leads * common[:-1]
    for day in range(1, days if follows else 0):
        moves[day] += follows * moves[day - 1]
    moves *= rng.uniform(0.005, 0.03, count)
    members = []
    for number, own in enumerate(moves.T):
        close = 50 * np.exp(np.cumsum(own))
        opens = close * np.exp(-0.9 * own + 0.001 * rng.standard_normal(days))
        up, down = np.exp(0.004 * np.abs(rng.standard_normal((2, days))))
        ranges = np.maximum(opens, close) * up, np.minimum(opens, close) / down
        volume = np.rint(1e4 * np.exp(0.2 * rng.standard_normal(days)))
        columns = time, opens, *ranges, close, volume, np.zeros(days)
        members.append(market.Bars(*columns, interval=DAY, symbol=f"S{number}"))
    if ragged:
        members[1], members[2] = members[1][days // 4 :], members[2][: -days // 10]
        members[3], members[4] = members[3][rng.random(days) > 0.2], members[4][-230:]
    return market.Universe(members)


def long_table(universe):
    tables = (
        pd.DataFrame(
            {"symbol": bars.symbol} | {n: getattr(bars, n) for n in COLUMNS[:-1]} | bars.extra
        )
        for bars in universe
    )
    return pd.concat(tables).sort_values(["time", "symbol"], ignore_index=True)


def scaled_from(bars, row, factor):
    """With its prices from that row on multiplied."""
    factors = np.where(np.arange(len(bars)) >= row, factor, 1)
    return dataclasses.replace(bars, **{name: getattr(bars, name) * factors for name in PRICES})


def replacing(universe, *members):
    new = {bars.symbol: bars for bars in members}
    return market.Universe([new.get(bars.symbol, bars) for bars in universe])
