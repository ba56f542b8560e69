"""Gives rows their symbols, by instrument id *and* date: ids are reused, and a symbol's changes."""

import io
import json
import zlib
from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Int64

from liquidjax.errors import DataError
from liquidjax.market.io.files import File
from liquidjax.market.times import DAY

# A symbol, its instrument id, and the first moment that it holds and the first that it does not.
Span = tuple[str, int, int, int]


def day_number(date: object) -> int:
    return int(np.datetime64(str(date)[:10], "D").astype(np.int64))


def number_for(label: str) -> int:
    """The same in every file."""
    return int(label) % 2**32 if label.isdecimal() else zlib.crc32(label.encode())


def read_symbology(file: File) -> list[Span]:
    """The spans, in days, of a batch download's `symbology.json` or `symbology.csv`."""
    try:
        if file.name.endswith(".json"):
            return [
                (symbol, int(span["s"]), day_number(span["d0"]), day_number(span["d1"]))
                for symbol, spans in json.loads(file.content)["result"].items()
                for span in spans
                if span["s"].isdigit()
            ]
        table = pd.read_csv(io.BytesIO(file.content), dtype=str, keep_default_na=False)
        days = map(day_number, table["date"])
        named = zip(table.iloc[:, 0], table["instrument_id"], days, strict=True)
        return [(symbol, int(id_), day, day + 1) for symbol, id_, day in named]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{file.name} is not Databento's symbology ({error!r}).") from error


def name_rows(
    frame: pd.DataFrame, spans: Iterable[Span], moments: Int64[np.ndarray, " rows"] | None = None
) -> pd.DataFrame:
    """Adds `symbol`. Spans count in days, unless `moments` gives each row's place otherwise.

    A row with two names (ES.v.0 and ES.c.0) appears under each; one with none is named by its id.
    """
    if moments is None:
        moments = frame["time"].to_numpy().view(np.int64) // DAY.astype(np.int64)
    every = moments << 32 | frame["contract"].to_numpy()
    starts = np.flatnonzero(np.r_[True, every[1:] != every[:-1]][: len(every)])
    which, keys = pd.factorize(every[starts])  # Hashing only a run's first row saves most time.
    lengths = np.diff(starts, append=len(every))
    seen = pd.DataFrame({"key": keys, "moment": keys >> 32, "contract": keys & 0xFFFFFFFF})
    table = pd.DataFrame(list(spans), columns=["symbol", "contract", "start", "end"])
    pairs = seen.merge(table.astype({"contract": np.int64}))
    held = pairs[(pairs["start"] <= pairs["moment"]) & (pairs["moment"] < pairs["end"])]
    names = seen.merge(held[["key", "symbol"]].drop_duplicates(), how="left")
    symbols = names["symbol"].astype(object).where(names["symbol"].notna(), names["contract"])
    symbols = symbols.astype(str).astype("category")
    if len(names) == len(seen):  # One name for each row, which needs no join.
        return frame.assign(symbol=symbols.array.take(which).repeat(lengths))
    names = names[["key"]].assign(symbol=symbols)
    return frame.assign(key=every).merge(names, how="left").drop(columns="key")
