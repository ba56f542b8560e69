"""Chooses one series from a file's symbols, and finds where it rolls."""

import re
import string

import numpy as np
import pandas as pd

from liquidjax.errors import DataError
from liquidjax.market.io.naming import number_for
from liquidjax.market.io.rows import Rows
from liquidjax.market.times import YEAR

_MONTH_CODES = "FGHJKMNQUVXZ"
# As ESZ5, ESZ25 or ESZ2025; or, as ICE writes it, BRN FMZ0025!.
_OUTRIGHT = re.compile(
    rf"([A-Z0-9]+?)(?:[{_MONTH_CODES}](?:\d\d?|20\d\d)| *FM[{_MONTH_CODES}]00\d\d!?)"
)
_SPREAD = re.compile(rf"{_OUTRIGHT.pattern}-.+|\w+:.+\d.*")
_MOST_LISTED = 20


def is_continuous(symbol: str) -> bool:
    """Whether this is a name such as NQ.v.0, which stands for one contract after another."""
    return re.fullmatch(r".+\.[cnv]\.\d+", symbol) is not None


def choose(rows: Rows, wanted: str | None) -> tuple[Rows, str]:
    """The rows of one symbol or of one futures product, and their name."""
    if (is_blank := (rows.frame["symbol"] == "").to_numpy()).any() and not is_blank.all():
        rows = rows.drop(is_blank, "no symbol")
    present = sorted(rows.frame["symbol"].unique())
    if wanted in present or (len(present) == 1 and (wanted is None or present == [""])):
        symbol = wanted or present[0]
        if len(present) > 1:
            rows = rows.replace(rows.frame[rows.frame["symbol"] == symbol])
        if rows.states_rolls:
            return _choose_contracts(rows, symbol), symbol
        return (rows if is_continuous(symbol) else _ignore_new_ids(rows)), symbol

    spreads = [name for name in present if _SPREAD.fullmatch(name)]
    products = {name: _product(name) for name in present if name not in spreads}
    choices = set(products.values())
    product = (
        wanted.removesuffix(".FUT") if wanted else choices.pop() if len(choices) == 1 else None
    )
    contracts = [name for name in products if product and products[name] == product]
    if not contracts:
        problem = f"There is no symbol {wanted!r}" if wanted else "There are several symbols"
        raise DataError(f"{problem} in the data. Choose one with --symbol: {_listing(present)}.")
    if wanted is None and not spreads and _may_be_shares(rows, contracts):
        raise DataError(
            f"{' and '.join(contracts[:2])} may be classes of shares, or contracts of one future."
            f" Choose one with --symbol: {', '.join(contracts)}; or {product}.FUT to roll them."
        )
    own_spreads = [name for name in spreads if _product(re.split("[-:]", name)[0]) == product]
    rows = rows.drop(rows.frame["symbol"].isin(own_spreads).to_numpy(), "a spread")
    rows = rows.replace(rows.frame[rows.frame["symbol"].isin(contracts)])
    return _follow_volume(rows, "symbol"), f"{product}.FUT"


def _choose_contracts(rows: Rows, symbol: str) -> Rows:
    """In a table with a column of contracts: the one that `symbol` names, or else all in turn."""
    is_named = rows.frame["contract"] == number_for(symbol)
    if symbol and is_named.any():
        return rows.replace(rows.frame[is_named])
    return _follow_volume(rows, "contract")


def _product(symbol: str) -> str | None:
    match = _OUTRIGHT.fullmatch(symbol)
    return match[1] if match else None


def _may_be_shares(rows: Rows, names: list[str]) -> bool:
    """Whether the names are one four-letter stem and a number, and none expires as it says.

    KLBN3 and KLBN4 are a company's shares, but also read as KLB for July of two years.
    """
    stems = {name.rstrip(string.digits) for name in names}
    stem = stems.pop()
    if rows.has_ids or stems or not re.fullmatch("[A-Z]{4}", stem):
        return False
    ends = rows.frame.groupby("symbol", observed=True)["time"].max()
    name, end = ends.idxmin(), ends.min()
    year = name.removeprefix(stem)
    expiry = 12 * int(year) + _MONTH_CODES.index(stem[-1]) + 1
    months_left = (expiry - 12 * end.year - end.month) % (12 * 10 ** len(year))
    return not (months_left <= 1 and ends.max() - end > pd.Timedelta(days=7))


def _listing(present: list[str]) -> str:
    products = sorted({f"{product}.FUT" for name in present if (product := _product(name))})
    names = products + sorted(present, key=lambda name: bool(_SPREAD.fullmatch(name)))
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    shown = (name if name and name.isprintable() else repr(name) for name in names[:_MOST_LISTED])
    return ", ".join(shown) + more


def _ignore_new_ids(rows: Rows) -> Rows:
    """A plain symbol's id may change daily. It is another contract only after a year's silence."""
    if rows.frame["contract"].nunique() == 1:
        return rows
    frame = rows.frame.sort_values("time", kind="stable")
    ids, times = frame["contract"].to_numpy(), frame["time"].to_numpy()
    reborn = np.r_[True, (ids[1:] != ids[:-1]) & (np.diff(times) > YEAR)]
    return rows.replace(frame.assign(contract=ids[reborn][np.cumsum(reborn) - 1]))


def _follow_volume(rows: Rows, by: str) -> Rows:
    """Keeps, each UTC day, the contract that traded most on the last earlier day with bars."""
    codes = pd.factorize(rows.frame[by], sort=True)[0]
    frame = rows.frame.assign(day=rows.frame["time"].dt.floor("D"), code=codes)
    if _is_rolled(frame):
        return rows
    once = frame if rows.are_trades else frame.drop_duplicates(["time", "code", "publisher"])
    volume = once.groupby(["day", "code"])["volume"].sum().unstack()
    leader: pd.Series = volume.idxmax(axis=1)
    leader = leader.shift().fillna(leader)  # The first day has only its own volume to go by.
    follows = codes == leader[frame["day"]].to_numpy()
    return rows.drop(~follows, "a contract that was not the most traded")


def _is_rolled(frame: pd.DataFrame) -> bool:
    """Whether one contract follows another. If a name comes back, by at most one roll a day."""
    lives = frame.groupby("code")["time"].agg(["min", "max"]).sort_values("min")
    if (lives["min"].to_numpy()[1:] > lives["max"].to_numpy()[:-1]).all():
        return True
    order = np.argsort(frame["time"].to_numpy(), kind="stable")
    codes, days = (frame[name].to_numpy()[order] for name in ("code", "day"))
    changed = days[1:][codes[1:] != codes[:-1]]
    return not (changed[1:] == changed[:-1]).any()
