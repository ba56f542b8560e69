"""A table without a header: the usual order of columns is assumed, then checked on the data."""

import itertools
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES
from liquidjax.market.io.tables.layout import figures
from liquidjax.market.io.tables.numbers import parse_numbers
from liquidjax.market.io.tables.sheet import Sheet
from liquidjax.market.io.tables.strings import is_text
from liquidjax.market.returns import Series

_SAMPLE = 200
_STRETCH = 10  # So many volumes in a row do not lie within their bars' ranges by chance.


def guess_names(sheet: Sheet, decimal: str | None) -> list[str]:
    """Perhaps a symbol, a time in one column or two, and then a bar's figures or a tick's."""
    heads = ([str(cell).strip() for cell in column[:3]] for column in sheet.columns)
    rows = [list(row) for row in zip(*heads, strict=True)]
    first = pd.Series(max(rows, key=figures) if rows else [], dtype=str)  # One may have a fault.
    names = ["symbol"] * int(first[:1].str.match(r"[A-Za-z^][^\s,]*$").sum())
    start = " ".join(first[len(names) : len(names) + 2])
    has_room = len(first) >= len(names) + 7
    is_split = bool(
        re.search(r"^[^:]* \d\d?:\d\d[^ ]*( [AP]M)?( [-+A-Z]\S*)?$", start)
        or (has_room and re.fullmatch(r"(\d\d)?\d{6} \d{1,6}", start))
    )
    names += ["date", *["time"] * int(is_split)]
    places = range(len(names), min(len(first), len(names) + 9))
    numeric = itertools.takewhile(lambda place: figures([first[place]]), places)
    cells = {f"column {place + 1}": sheet.columns[place][:_SAMPLE] for place in numeric}
    try:
        parsed = parse_numbers(sheet.source, cells, decimal)
    except DataError:
        if len(cells) < len(PRICES):
            raise
        parsed = {}  # The reading proper will name the fault, if it lies in a column that is used.
    sample = pd.DataFrame(parsed, columns=list(parsed and cells)).dropna().to_numpy().T
    rest = _tick_names(list(sample)) or _bar_names(list(sample))
    if "timestamp" in rest:  # What stands first is then the trade's id.
        names = [""] * len(names)
    return (names + rest + [""] * len(sheet.columns))[: len(sheet.columns)]


def _bar_names(sample: list[Series]) -> list[str]:
    """Two sets of prices are the bid's and the ask's, and what follows each is a quote's size."""
    for second in (4, 5):
        pairs = list(zip(sample[:4], sample[second : second + 4], strict=False))
        if len(pairs) == 4 and all(_are_near(*pair, 0.02) for pair in pairs):
            bids, asks = ([f"{side} {name}" for name in PRICES] for side in ("bid", "ask"))
            return [*bids, *[""] * (second - 4), *asks]
    return [*PRICES, "volume"]


def _tick_names(sample: list[Series]) -> list[str] | None:
    """By how many prices there are: a trade, a quote, or a trade with its quote."""
    if len(sample) < 2 or not len(sample[0]):
        return None
    if len(sample) >= 4 and (
        _is_ordered(*sample[:4]).mean() >= 0.9
        or all(_are_near(sample[0], other, 0.3) for other in sample[1:4])
    ):
        return None
    first, places = sample[0], range(len(sample))
    # A size of 100 may lie beside a price of 100, but it does not move.
    prices = [
        i
        for i in places
        if _are_near(first, sample[i], 0.02) and (np.ptp(sample[i]) or not np.ptp(first))
    ]
    if len(prices) < 2 and not _are_near(first[1:], first[:-1], 0.02):  # A price moves little.
        return None
    others = [i for i in places[1:] if i not in prices]
    if len(prices) == 2:
        names = dict(zip(prices, ("bid price", "ask price"), strict=True))
    else:
        epochs = [i for i in others[1:] if (sample[i] > 1e12).all()]
        names = {0: "last"} | dict.fromkeys(others[:1], "volume")
        names |= dict.fromkeys(epochs[:1], "timestamp")
    return [names.get(i, "") for i in places]


def _are_near(one: Series, other: Series, share: float) -> bool:
    return bool(len(one) and np.mean(np.abs(one - other) <= share * np.abs(one)) > 0.75)


def _is_ordered(
    opens: Series, highs: Series, lows: Series, closes: Series
) -> Bool[np.ndarray, " rows"]:
    return (lows <= np.minimum(opens, closes)) & (np.maximum(opens, closes) <= highs)


def unknown_order(source: str) -> DataError:
    return DataError(
        f"{source} has no header, and its columns are not time, open, high, low, close."
        " List them in order with --columns, as in --columns time,low,high,open,close,volume"
        " or, for trades, time,volume,price."
    )


def check_prices(source: str, frame: pd.DataFrame) -> None:
    bars = frame.sort_values("time")
    opens, highs, lows, closes = (bars[name] for name in PRICES)
    is_swapped = (opens - closes.shift()).abs().median() > 2 * (
        closes - opens.shift()
    ).abs().median()
    if _is_ordered(opens, highs, lows, closes).mean() < 0.9 or is_swapped:
        raise unknown_order(source)


def find_average_prices(sheet: Sheet, frame: pd.DataFrame, place: int) -> Bool[np.ndarray, " rows"]:
    """The rows in which the column at `place`, which was read as volume, holds a price."""
    is_traded = ((frame["volume"] > 0) & (frame["close"] > 0)).to_numpy()  # Else it has no average.
    bars = frame[is_traded]
    figure, closes = bars["volume"], bars["close"]
    is_within = figure.between(0.999 * bars["low"], 1.001 * bars["high"]).to_numpy()
    is_price = np.full(len(frame), len(bars) > 0 and is_within.mean() >= 0.9)
    last, is_mixed = sheet.columns[-1], is_within.any() and not is_within.all()
    if is_mixed and (some := _in_part(last.filter(is_traded), figure, is_within)).any():
        marks = pd.Series(some, np.flatnonzero(is_traded), float).reindex(range(len(frame)))
        is_price = marks.ffill().bfill().to_numpy() > 0
    if not is_price.any():
        moves = np.log(closes).diff().abs()
        drift = np.log(figure / closes).diff().abs()[moves > 0]
        if len(drift) >= 5 and drift.median() < 0.2 * moves[moves > 0].median():
            raise DataError(
                f"{sheet.source} has no header, and column {place + 1} follows the close, as an"
                " adjusted close does. List the columns in order with --columns, as in"
                " --columns time,open,high,low,close,adjusted,volume."
            )
        return is_price
    rows = "" if is_price.all() else f" in {is_price.sum():,} rows"
    instead = f", and column {place + 2} for the volume" if place + 1 < len(sheet.columns) else ""
    warn(
        f"{sheet.source} has no header. Column {place + 1} stays within each bar's range{rows}, so"
        f" it is taken for a price{instead}. --columns can say otherwise."
    )
    return is_price


def _in_part(
    last: pa.Array, figure: pd.Series, is_within: Bool[np.ndarray, " rows"]
) -> Bool[np.ndarray, " rows"]:
    """Where downloads of two layouts were joined, the rows of the one with an average price."""
    is_full = (pc.binary_length(last) if is_text(last) else last.is_valid()).to_numpy(False) > 0
    if is_full.any() and not is_full.all() and is_within[is_full].mean() >= 0.9:
        return is_full
    stretch = np.cumsum(np.r_[False, is_within[1:] != is_within[:-1]])
    changes = np.bincount(stretch, np.diff(figure, prepend=0) != 0)
    is_long = changes[stretch] >= _STRETCH
    # A short stretch goes with the long one before it.
    marks = pd.Series(is_within, dtype=float).where(is_long).ffill().bfill()
    return marks.to_numpy() > 0
