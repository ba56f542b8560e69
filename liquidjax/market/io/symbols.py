"""Chooses one series from a file's symbols."""

import collections
import re
import string

import numpy as np
import pandas as pd

from liquidjax.errors import DataError
from liquidjax.market.contracts import MONTH_CODES, OUTRIGHT, product_of
from liquidjax.market.io.naming import number_for
from liquidjax.market.io.rolls import follow_volume
from liquidjax.market.io.rows import Rows
from liquidjax.market.times import YEAR

# As ESZ5-ESH6, VX/Z5:1:S - VX/F6:1:B, CL:BF F6-G6-H6 or FGBL.S.DEC25.MAR26.SPD.
_SPREAD = re.compile(rf"{OUTRIGHT.pattern} ?[-:].+|\w+:.+\d.*|\w+\.S\..*\d.*")
_SHARE_CLASS, _NUMBERED = "[A-Z]{4}", rf"\w+[{MONTH_CODES}]"  # What comes before the number.
_MOST_LISTED = 20


def is_continuous(symbol: str) -> bool:
    """Whether this is a name such as NQ.v.0, which stands for one contract after another."""
    return re.fullmatch(r".+\.[cnv]\.\d+", symbol) is not None


def choose(rows: Rows, wanted: str | None, start: np.datetime64 | None) -> tuple[Rows, str]:
    """The rows of one symbol or of one futures product, and their name.

    The choice is among the symbols that have rows from `start` on.
    """
    if (is_blank := (rows.frame["symbol"] == "").to_numpy()).any() and not is_blank.all():
        rows = rows.drop(is_blank, "no symbol")
    names = rows.frame["symbol"]
    present = sorted((names if start is None else names[rows.frame["time"] >= start]).unique())
    if f"{wanted}.FUT" in present:  # It was rolled before it was saved.
        wanted = f"{wanted}.FUT"
    if wanted in present or (len(present) == 1 and (wanted is None or present == [""])):
        symbol = wanted or present[0]
        rows = rows.keep(names.isin([symbol, ""]).to_numpy())
        if rows.states_rolls:
            return _choose_contracts(rows, symbol, start), symbol
        return (rows if is_continuous(symbol) else _ignore_new_ids(rows)), symbol

    spreads = [name for name in present if _SPREAD.fullmatch(name)]
    products = {name: product_of(name) for name in present if name not in spreads}
    choices = set(products.values())
    product = (
        wanted.removesuffix(".FUT") if wanted else choices.pop() if len(choices) == 1 else None
    )
    contracts = [name for name in products if product and products[name] == product]
    if not contracts:
        problem = f"There is no symbol {wanted!r}" if wanted else "There are several symbols"
        hint = "" if wanted else " Or take them all, with --universe all."
        raise DataError(
            f"{problem} in the data. Choose one with --symbol: {_listing(present)}.{hint}"
        )
    if wanted is None and not spreads and _may_be_shares(rows, contracts, _SHARE_CLASS):
        raise DataError(
            f"{' and '.join(contracts[:2])} may be classes of shares, or contracts of one future."
            f" Choose one with --symbol: {', '.join(contracts)}; or {product}.FUT to roll them."
        )
    own_spreads = [name for name in spreads if _product_of_spread(name) == product]
    rows = rows.drop(rows.frame["symbol"].isin(own_spreads).to_numpy(), "a spread")
    contracts = [name for name in names.cat.categories if product_of(name) == product]
    rows = _of_symbols(rows, contracts)
    return follow_volume(rows, "symbol", start), f"{product}.FUT"


def instruments(rows: Rows) -> dict[str, list[str]]:
    """Each instrument of a universe, and the symbols of its rows.

    The contracts of a future are one instrument. A name that only looks like a contract's, as the
    share ABEV3 does, has no others beside it.
    """
    present = sorted(filter(None, rows.frame["symbol"].unique()))
    by_product = collections.defaultdict(list)
    for name in present:
        if product := product_of(name):
            by_product[product].append(name)
    futures = {
        product: names
        for product, names in by_product.items()
        if names[1:] and not _may_be_shares(_of_symbols(rows, names), names, _NUMBERED)
    }
    found = collections.defaultdict(list)
    for name in present:
        is_spread = _SPREAD.fullmatch(name) is not None
        if (product := _product_of_spread(name) if is_spread else product_of(name)) in futures:
            found[f"{product}.FUT"].append(name)
        elif not (is_spread and (rows.has_ids or (product and _has_two_legs(name)))):
            found[name].append(name)
    return dict(found)


def _of_symbols(rows: Rows, names: list[str]) -> Rows:
    return rows.keep(rows.frame["symbol"].isin(names).to_numpy())


def _choose_contracts(rows: Rows, symbol: str, start: np.datetime64 | None) -> Rows:
    """In a table with a column of contracts: the one that `symbol` names, or else all in turn."""
    is_named = rows.frame["contract"] == number_for(symbol)
    is_one = symbol and is_named.any()
    return rows.keep(is_named.to_numpy()) if is_one else follow_volume(rows, "contract", start)


def _has_two_legs(symbol: str) -> bool:
    """SIX2-DE has not: it is a share and its exchange."""
    return ".S." in symbol or len(OUTRIGHT.findall(symbol)) > 1


def _product_of_spread(symbol: str) -> str | None:
    stem, is_named, _ = symbol.partition(".S.")
    return stem if is_named else product_of(re.split(" ?[-:]", symbol)[0])


def _may_be_shares(rows: Rows, names: list[str], pattern: str) -> bool:
    """Whether the names are one stem of that pattern and a number, and none expires as it says.

    KLBN3 and KLBN4 are a company's shares, but also read as KLB for July of two years.
    """
    stems = {name.rstrip(string.digits) for name in names}
    stem = stems.pop()
    if rows.has_ids or stems or not re.fullmatch(pattern, stem):
        return False
    ends = rows.frame.groupby("symbol", observed=True)["time"].max()
    name, end = ends.idxmin(), ends.min()
    year = name.removeprefix(stem)
    expiry = 12 * int(year) + MONTH_CODES.index(stem[-1]) + 1
    months_left = (expiry - 12 * end.year - end.month) % (12 * 10 ** len(year))
    return not (months_left <= 1 and ends.max() - end > pd.Timedelta(days=7))


def _listing(present: list[str]) -> str:
    products = sorted({f"{product}.FUT" for name in present if (product := product_of(name))})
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
