"""Reads Databento Binary Encoding, versions 1 to 3.

databento decodes the header and defines the records. The records are then viewed as one array,
after a check of each one's length and type: `DBNStore.to_ndarray` makes no such check, and turns a
cut file or a stray system message into wrong bars.
"""

import databento_dbn
import numpy as np
import pandas as pd

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES
from liquidjax.market.rows import Rows
from liquidjax.market.times import DAY, SECOND

MAGIC = b"DBN"
PRICE_SCALE = 1e9
BAR = np.dtype(databento_dbn.OHLCVMsg._dtypes)
SCHEMAS = {"ohlcv-1s": SECOND, "ohlcv-1m": 60 * SECOND, "ohlcv-1h": 3600 * SECOND, "ohlcv-1d": DAY}


def record_type(schema: str) -> int:
    return int(databento_dbn.RType.from_schema(databento_dbn.Schema(schema)))


def read_dbn(name: str, content: bytes) -> Rows:
    metadata, body = _split_header(name, content)
    schema = str(metadata.schema)
    if schema not in SCHEMAS:
        raise DataError(
            f"{name} holds no bars: its schema is {schema if metadata.schema else 'mixed'}."
            f" Download one of {', '.join(SCHEMAS)}."
        )
    layout = np.dtype(BAR.descr + [("ts_out", "<u8")] * metadata.ts_out)
    records = np.frombuffer(body, layout, len(body) // layout.itemsize)
    if np.any(
        (records["length"] != layout.itemsize // 4) | (records["rtype"] != record_type(schema))
    ):
        raise DataError(f"{name} is damaged: some of its records are not {schema} bars.")
    if len(body) % layout.itemsize:
        raise DataError(f"{name} is cut short, inside a record. Download it again.")

    frame = pd.DataFrame(
        {
            "time": records["ts_event"].astype("datetime64[ns]"),
            **{column: _prices(records[column]) for column in PRICES},
            "volume": records["volume"].astype(np.float64),
            "contract": records["instrument_id"].astype(np.int64),
            "publisher": records["publisher_id"],
        },
        copy=False,
    )
    return Rows(_name_rows(frame, metadata), SCHEMAS[schema])


def _split_header(name: str, content: bytes) -> tuple[databento_dbn.Metadata, memoryview]:
    if not MAGIC.startswith(content[:3]):
        raise DataError(f"{name} is not a DBN file.")
    end = 8 + int.from_bytes(content[4:8], "little")
    if len(content) >= 4 and content[3] not in (1, 2, 3):
        raise DataError(f"{name} is DBN version {content[3]}; only versions 1 to 3 can be read.")
    if len(content) < end:
        raise DataError(f"{name} is cut short, inside its header. Download it again.")
    try:
        return databento_dbn.Metadata.decode(content[:end]), memoryview(content)[end:]
    except (databento_dbn.DBNError, ValueError) as error:
        raise DataError(f"{name} has a damaged header: {error}") from error


def _prices(fixed: np.ndarray) -> np.ndarray:
    return np.where(fixed == databento_dbn.UNDEF_PRICE, np.nan, fixed / PRICE_SCALE)


def _name_rows(frame: pd.DataFrame, metadata: databento_dbn.Metadata) -> pd.DataFrame:
    """Adds each row's symbol, by its id *and* date: ids are reused, and a symbol's id changes.

    A row with two names (ES.v.0 and ES.c.0) appears under each; one with none is named by its id.
    """
    spans = pd.DataFrame(
        [
            (symbol, int(span["symbol"]), _day(span["start_date"]), _day(span["end_date"]))
            for symbol, symbol_spans in metadata.mappings.items()
            for span in symbol_spans
            if span["symbol"].isdigit()
        ],
        columns=["symbol", "contract", "start", "end"],
    ).astype({"contract": np.int64})
    days = frame["time"].to_numpy().astype("datetime64[D]").astype(np.int64)
    frame["key"] = days << 32 | frame["contract"].to_numpy()
    keys = frame["key"].unique()
    seen = pd.DataFrame({"key": keys, "day": keys >> 32, "contract": keys & 0xFFFFFFFF})
    named = seen.merge(spans).query("start <= day < end")[["key", "symbol"]].drop_duplicates()
    names = seen.merge(named, how="left")
    names["symbol"] = names["symbol"].fillna(names["contract"].astype(str)).astype(str)
    return frame.merge(names[["key", "symbol"]].astype({"symbol": "category"})).drop(columns="key")


def _day(date: object) -> int:
    return int(np.datetime64(str(date), "D").astype(np.int64))
