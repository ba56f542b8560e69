"""A table without a header: the usual order of columns is assumed, then checked on the data."""

import re

import numpy as np
import pandas as pd

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import PRICES
from liquidjax.market.io.tables.sheet import Sheet


def guess_names(sheet: Sheet) -> list[str]:
    """Without a header: perhaps a symbol, a time in one column or two, then the usual five."""
    first = pd.Series(
        [str(column[0]).strip() for column in sheet.columns if len(column)], dtype=str
    )
    names = ["symbol"] * int(first[:1].str.match(r"[A-Za-z^][^\s,]*$").sum())
    start = " ".join(first[len(names) : len(names) + 2])
    has_room = len(first) >= len(names) + 7
    is_split = bool(
        re.search(r" \d\d?:\d\d[^ ]*( [AP]M)?( [-+A-Z]\S*)?$", start)
        or (has_room and re.fullmatch(r"(\d\d)?\d{6} \d{1,6}", start))
    )
    names += ["date", *["time"] * int(is_split), *PRICES, "volume"]
    return (names + [""] * len(sheet.columns))[: len(sheet.columns)]


def check_prices(source: str, frame: pd.DataFrame) -> None:
    bars = frame.sort_values("time")
    opens, highs, lows, closes = (bars[name] for name in PRICES)
    is_within = (lows <= np.minimum(opens, closes)) & (np.maximum(opens, closes) <= highs)
    is_swapped = (opens - closes.shift()).abs().median() > 2 * (
        closes - opens.shift()
    ).abs().median()
    if is_within.mean() < 0.9 or is_swapped:
        raise DataError(
            f"{source} has no header, and its columns are not time, open, high, low, close."
            " List them in order with --columns, as in --columns time,low,high,open,close,volume."
        )


def find_volume(sheet: Sheet, frame: pd.DataFrame, place: int) -> list[int]:
    """The volume's column, if any. The one at `place`, read as volume, may be another price."""
    bars = frame[(frame["volume"] > 0) & (frame["close"] > 0)]  # No trades, no average price.
    figure, closes = bars["volume"], bars["close"]
    moves = np.log(closes).diff().abs()
    drift = np.log(figure / closes).diff().abs()[moves > 0]
    is_within = figure.between(0.999 * bars["low"], 1.001 * bars["high"]).mean() >= 0.9
    if not is_within and len(drift) >= 5 and drift.median() < 0.2 * moves[moves > 0].median():
        raise DataError(
            f"{sheet.source} has no header, and column {place + 1} follows the close, as an"
            " adjusted close does. List the columns in order with --columns, as in"
            " --columns time,open,high,low,close,adjusted,volume."
        )
    if not is_within:
        return [place]
    has_next = place + 1 < len(sheet.columns)
    warn(
        f"{sheet.source} has no header. Column {place + 1} stays within each bar's range, so it is"
        f" taken for a price{f', and column {place + 2} for the volume' if has_next else ''}."
        " --columns can say otherwise."
    )
    return [place + 1] if has_next else []
