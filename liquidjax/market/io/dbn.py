"""Reads Databento Binary Encoding, versions 1 to 3.

databento decodes the header. The records, which every version lays out alike, are then viewed as
one array, after a check of each one's length and type: `DBNStore.to_ndarray` makes no such check,
and turns a cut file or a stray system message into wrong bars.
"""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import databento_dbn
import numpy as np
import pandas as pd
from jaxtyping import Int64, UInt8

from liquidjax.errors import DataError
from liquidjax.market.bars import PRICES
from liquidjax.market.io.files import File
from liquidjax.market.io.naming import Span, day_number, name_rows
from liquidjax.market.io.options import Allowance
from liquidjax.market.io.rows import TRADES, Rows, middle
from liquidjax.market.io.symbols import is_continuous
from liquidjax.market.times import DAY, SECOND

MAGIC = b"DBN"
PRICE_SCALE = 1e9
# Our own files' datasets. The second says that any jump which looks like a split is a real move.
DATASET, DATASET_OF_REAL_JUMPS = "LIQUIDJAX", "LIQUIDJAX.KEEP"
_HEADER = "length:u1 rtype:u1 publisher_id:u2 instrument_id:u4 ts_event:u8"


def _record(fields: str) -> np.dtype:
    return np.dtype([tuple(field.replace(":", ":<").split(":")) for field in fields.split()])


BAR = _record(f"{_HEADER} open:i8 high:i8 low:i8 close:i8 volume:u8")
_TICK = f"{_HEADER} price:i8 size:u4 action:S1 side:S1 flags:u1 depth:u1 ts_recv:u8 _:V8"
TRADE = _record(_TICK)
QUOTE = _record(f"{_TICK} bid:i8 ask:i8")
SCHEMAS = {"ohlcv-1s": SECOND, "ohlcv-1m": 60 * SECOND, "ohlcv-1h": 3600 * SECOND, "ohlcv-1d": DAY}
OLD_BAR = int(databento_dbn.RType.OHLCV_DEPRECATED)  # Of any length: only the header says which.


class _Kind(NamedTuple):
    """A schema's records: their interval, the fields at their start that we use, and their size."""

    interval: np.timedelta64
    layout: np.dtype
    size: int


# In order of preference. Of two schemas that share a record type, a recording has the first.
_READABLE = {
    **{name: _Kind(length, BAR, 56) for name, length in (SCHEMAS | {"ohlcv-eod": DAY}).items()},
    "trades": _Kind(TRADES, TRADE, 48),
    "tcbbo": _Kind(TRADES, TRADE, 80),
    **dict.fromkeys(
        ("mbp-1", "cmbp-1", "bbo-1s", "cbbo-1s", "bbo-1m", "cbbo-1m"), _Kind(TRADES, QUOTE, 80)
    ),
    "mbp-10": _Kind(TRADES, QUOTE, 368),
    "tbbo": _Kind(TRADES, TRADE, 80),
}


class OtherSchemaError(DataError):
    """A file holds definitions, statistics or the like. Bars may yet lie beside it."""


def record_type(schema: str) -> int:
    return int(databento_dbn.RType.from_schema(databento_dbn.Schema(schema)))


INTERVALS = {record_type(schema): kind.interval for schema, kind in _READABLE.items()}
_MAPPING, _ERROR, _SYSTEM = (
    int(databento_dbn.RType.from_str(name)) for name in ("symbol-mapping", "error", "system")
)
_HEADER_BYTES = 16


class _Stream(NamedTuple):
    """A file's records, and where each starts."""

    body: UInt8[np.ndarray, " bytes"]
    starts: Int64[np.ndarray, " records"]

    @property
    def types(self) -> UInt8[np.ndarray, " records"]:
        return self.body[1:][self.starts]

    @property
    def sizes(self) -> Int64[np.ndarray, " records"]:
        return np.multiply(self.body[self.starts], 4, dtype=np.int64)


def is_dbn(content: bytes) -> bool:
    return MAGIC.startswith(content[:3]) and content[3:4] < b"\t"


def request_of(file: File) -> Hashable | None:
    """What the files of one download share, and so can be read together. A recording has none."""
    header = _read_header(file)[0]
    if header.schema is None or not header.mappings:
        return None
    return header.dataset, str(header.schema), str(header.stype_in), header.ts_out, *header.symbols


def read_dbn(
    files: Sequence[File],
    allowance: Allowance,
    symbology: Sequence[Span],
    wanted: np.timedelta64 | None,
) -> Rows:
    """One file, or several of one request. `wanted` chooses among a recording's kinds of bar."""
    tables, spans, strays, moments = [], list[Span](), 0, None
    for file in files:
        metadata, header = _read_header(file)
        stated = metadata.schema and str(metadata.schema)
        if stated and stated not in _READABLE:
            raise OtherSchemaError(
                f"{file.name} holds no bars: its schema is {stated}."
                f" Download {', '.join(SCHEMAS)} or trades."
            )
        body = np.frombuffer(file.content, np.uint8, offset=len(header))
        usual = _READABLE[stated or "ohlcv-1s"].size + 8 * metadata.ts_out
        allowance.spend_rows(file.name, len(body) // usual)
        stream = _Stream(body, _find_records(file.name, body))
        types = stream.types
        schema = stated or _choose_schema(file.name, types, wanted)
        kind, is_ours = _READABLE[schema], types == record_type(schema)
        if stated and kind.layout is BAR:
            is_ours |= types == OLD_BAR
        others = types[~is_ours]
        stray = int(((others != _MAPPING) & (others != _ERROR) & (others != _SYSTEM)).sum())
        size = kind.size + 8 * metadata.ts_out
        if (is_ours & (stream.sizes != size)).any() or (stated and stray):
            raise DataError(f"{file.name} is damaged: not all its records are as its header says.")

        if len(others):
            table = np.lib.stride_tricks.sliding_window_view(body, min(size, len(body)))
            body = table[stream.starts[is_ours]]
        tables.append(body.reshape(-1, size)[:, : kind.layout.itemsize])
        strays += stray
        if _MAPPING in others and not metadata.mappings:
            spans = _live_spans(file.name, header, stream)
            moments = np.cumsum(types == _MAPPING)[is_ours]
        else:
            spans += _header_spans(metadata) or symbology
    frame = _as_frame((np.concatenate(tables) if files[1:] else tables[0]).view(kind.layout)[:, 0])
    if metadata.dataset == DATASET_OF_REAL_JUMPS:
        frame["real_jump"] = True
    if files[1:]:
        frame["file"] = np.repeat(np.arange(len(files), dtype=np.int32), list(map(len, tables)))
    return Rows(
        name_rows(frame, dict.fromkeys(spans), moments),
        kind.interval,
        +collections.Counter({"another kind of record": strays}),
        has_ids=True,
        are_quotes=kind.layout is QUOTE,
    )


def _read_header(file: File) -> tuple[databento_dbn.Metadata, bytes]:
    name, content = file
    end = 8 + int.from_bytes(content[4:8], "little")
    if len(content) >= 4 and content[3] not in (1, 2, 3):
        raise DataError(f"{name} is DBN version {content[3]}; only versions 1 to 3 can be read.")
    if len(content) < end:
        raise DataError(f"{name} is cut short, inside its header. Download it again.")
    try:
        return databento_dbn.Metadata.decode(content[:end]), content[:end]
    except (databento_dbn.DBNError, ValueError) as error:
        raise DataError(f"{name} has a damaged header: {error}") from error


def _find_records(name: str, body: UInt8[np.ndarray, " bytes"]) -> Int64[np.ndarray, " records"]:
    """Each record's first byte gives its length, in fours."""
    size = 4 * int(body[0]) if len(body) else _HEADER_BYTES
    if size >= _HEADER_BYTES and (body[::size] == size // 4).all():
        starts, end = np.arange(0, len(body), size), -(-len(body) // size) * size
    else:
        found, end, view = list[int](), 0, body.data
        while end < len(view):
            if 4 * view[end] < _HEADER_BYTES:
                raise DataError(f"{name} is damaged: record {len(found) + 1:,} has no length.")
            found.append(end)
            end += 4 * view[end]
        starts = np.array(found)
    if end > len(body):
        raise DataError(f"{name} is cut short, inside a record. Download it again.")
    return starts


def _choose_schema(name: str, types: UInt8[np.ndarray, " records"], wanted: object) -> str:
    """The wanted bars if they are there; else the shortest bars; else trades; else quotes."""
    present = [schema for schema in _READABLE if (types == record_type(schema)).any()]
    if not present:
        raise OtherSchemaError(f"{name} holds no bars, trades or quotes.")
    return next((schema for schema in present if _READABLE[schema].interval == wanted), present[0])


def _as_frame(records: np.ndarray) -> pd.DataFrame:
    def prices(field: str) -> np.ndarray:
        fixed = records[field]
        scaled = fixed / PRICE_SCALE
        scaled[fixed == databento_dbn.UNDEF_PRICE] = np.nan
        return scaled

    if records.dtype == BAR:
        figures = {name: prices(name) for name in PRICES} | {"volume": records["volume"]}
    elif records.dtype == TRADE:
        figures = {name: prices("price") for name in PRICES} | {"volume": records["size"]}
    else:
        price = middle(prices("bid"), prices("ask"))
        figures = {name: price.copy() for name in PRICES} | {"volume": np.zeros(len(records))}
    # Databento builds its own bars by when it received each trade.
    stamps = records["ts_event" if records.dtype == BAR else "ts_recv"].astype(np.int64)
    stamps[stamps < 0] = np.iinfo(np.int64).min  # Undefined, and so NaT.
    return pd.DataFrame(
        {
            "time": stamps.view("datetime64[ns]"),
            **{name: column.astype(np.float64, copy=False) for name, column in figures.items()},
            "contract": records["instrument_id"].astype(np.int64),
            "publisher": records["publisher_id"],
        },
        copy=False,
    )


def _header_spans(metadata: databento_dbn.Metadata) -> list[Span]:
    by_id = str(metadata.stype_in) == "instrument_id"  # Then the map runs from id to symbol.
    return [
        (symbol, int(id_), day_number(span["start_date"]), day_number(span["end_date"]))
        for key, spans in metadata.mappings.items()
        for span in spans
        for id_, symbol in [(key, span["symbol"]) if by_id else (span["symbol"], key)]
        if id_.isdigit() and symbol
    ]


def _live_spans(name: str, header: bytes, stream: _Stream) -> list[Span]:
    """Spans that count in mapping messages. Each holds until its symbol or its id is remapped."""
    is_mapping = stream.types == _MAPPING
    places = zip(stream.starts[is_mapping], stream.sizes[is_mapping], strict=True)
    decoder = databento_dbn.DBNDecoder()
    decoder.write(header + b"".join(stream.body[at : at + size].tobytes() for at, size in places))
    try:
        messages = [m for m in decoder.decode() if isinstance(m, databento_dbn.SymbolMappingMsg)]
    except databento_dbn.DBNError as error:
        raise DataError(f"{name} has a damaged symbol mapping: {error}") from error

    spans: list[Span] = []
    next_of_symbol: dict[str, int] = {}
    next_of_id: dict[int, tuple[str, int, int]] = {}  # Its contract, when, and when that one ends.
    never = len(messages) + 1
    for moment, message in reversed(list(enumerate(messages, 1))):
        contract, id_ = message.stype_out_symbol, message.instrument_id
        symbol = message.stype_in_symbol if is_continuous(message.stype_in_symbol) else contract
        later, since, until = next_of_id.get(id_, (contract, never, never))
        reused = until if later == contract else since
        spans.append((symbol, id_, moment, min(reused, next_of_symbol.get(symbol, never))))
        next_of_symbol[symbol], next_of_id[id_] = moment, (contract, moment, reused)
    return spans
