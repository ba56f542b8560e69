"""From Databento's records of every kind to the sound bars and trades of one series."""

import collections
import re
from typing import Any, NamedTuple

import databento_dbn as dbn
import numpy as np

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import Bars, find_fault
from liquidjax.market.io.dbn import INTERVALS, PRICE_SCALE, SCHEMAS
from liquidjax.market.live.subscription import Subscription, SymbolMapping
from liquidjax.market.times import describe_interval, iso, nanoseconds

Priced = dbn.TradeMsg | dbn.OHLCVMsg

MOST_JUMP = 1e3  # A price further than this factor from the last close is in other units.
_LENGTHS = {kind: nanoseconds(length) for kind, length in INTERVALS.items()}
_PASSED_OVER = "The stream passes over all such records."
_NEVER = 2**63  # Databento's undefined time lies beyond it.


class Part(NamedTuple):
    """A finer bar, or a trade, whose `length` is zero. Times are in nanoseconds."""

    time: int
    length: int
    publisher: int
    instrument: int
    sequence: int
    open: float
    high: float
    low: float
    close: float
    volume: float
    occurrence: int = 0  # Real trades can be equal in every field.

    @property
    def key(self) -> tuple:
        """What a repeat of it has too. A later bar for the same time takes its place."""
        return (self.time, self.publisher) if self.length else self


class Bar(NamedTuple):
    """`time` is in nanoseconds. `contract` is the new id at a roll, and otherwise None."""

    time: int
    open: float
    high: float
    low: float
    close: float
    volume: float
    contract: int | None


class Reader:
    """Judges each record by itself, and warns once of each kind that it passes over."""

    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self._last_record: Any = None
        self._is_named: bool | None = None  # Whether a mapping has named it; None before any.
        self._simultaneous = collections.Counter[Part]()
        self._warned: set[str] = set()

    def read(self, record: Any, recent: Bars) -> Part | None:
        """None unless the record is a sound bar or trade of this series."""
        if not isinstance(record, Priced):
            self._check_other(record)
            return None
        if record is self._last_record or not self._is_ours(record.instrument_id):
            return None
        self._last_record, part = record, _as_part(record)
        if part.length < 0 or (part.length and nanoseconds(recent.interval) % part.length):
            wanted = describe_interval(recent.interval)
            self.warn_once("length", f"{record.rtype} records cannot make {wanted} bars.")
            return None
        if fault := _fault(part, recent.close.item(-1)):
            self.warn_once(fault, f"A record after {iso(recent.time[-1])} has {fault}.")
            return None
        return part if part.length else part._replace(occurrence=self._count(part))

    def unread(self, record: Any) -> None:
        """Lets a record that was refused be given again."""
        if record is self._last_record and isinstance(record, dbn.TradeMsg):
            self._simultaneous[_as_part(record)] -= 1
        self._last_record = None

    def take(self, mapping: SymbolMapping) -> bool:
        """Returns whether the mapping is of this series, and in force."""
        names = mapping.stype_in_symbol, mapping.stype_out_symbol
        self._is_named = self._is_named or self.subscription.symbol in names
        if is_ours := self.subscription.take(mapping):
            self._simultaneous.clear()  # It opens a session, which may replay the last trades.
        return is_ours

    def warn_once(self, kind: str, cause: str, outcome: str = _PASSED_OVER) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(f"{cause} {outcome}")

    def _check_other(self, record: Any) -> None:
        """After two kinds of error the session goes on, though our records do not all come."""
        if not (hasattr(record, "rtype") or isinstance(record, dbn.Metadata)):
            raise DataError(
                f"`push` takes Databento's records; got {type(record).__name__}. Give a bar"
                " of your own to `update`."
            )
        if not isinstance(record, dbn.ErrorMsg):
            return
        if record.code == dbn.ErrorCode.SKIPPED_RECORDS_AFTER_SLOW_READING:
            raise DataError(
                f"The feed has skipped records: {record.err!r}. Resume the stream as it was last"
                " saved, and subscribe again from its `next_time`."
            )
        is_ours = self.subscription.symbol in re.split(r"[\s'`\",:]+", record.err.rstrip("."))
        if record.code == dbn.ErrorCode.SYMBOL_RESOLUTION_FAILED and is_ours:
            raise DataError(
                f"The feed does not know this series: {record.err!r}. Check the subscription's"
                " symbol, `stype_in` and dataset."
            )

    def _is_ours(self, instrument: int) -> bool:
        wanted, is_misnamed = self.subscription, self._is_named is False
        is_ours = wanted.includes(instrument)
        if is_misnamed or wanted.contract is None:
            unnamed = f"No symbol mapping has named {wanted.symbol or 'this series'}"
            if not is_ours:
                cause = f"{unnamed}, and instrument {instrument} is not that of its last bar."
                self.warn_once("instrument", cause)
            elif is_misnamed and wanted.rolls:
                outcome = "Subscribe to the history's own symbol."
                self.warn_once("roll", f"{unnamed}, so the stream would miss a roll.", outcome)
        return is_ours

    def _count(self, trade: Part) -> int:
        """How many equal trades came just before it. A replay counts them from zero again."""
        if self._simultaneous and next(iter(self._simultaneous)).time != trade.time:
            self._simultaneous.clear()
        self._simultaneous[trade] += 1
        return self._simultaneous[trade] - 1


def ends_an_interval(message: dbn.SystemMsg, length: int) -> bool:
    """Whether it says that every bar of this length is out. Each schema has its own messages."""
    if message.code != dbn.SystemCode.END_OF_INTERVAL or not length:
        return False
    schema = message.msg.rpartition(" ")[2]  # As in "End of interval for ohlcv-1m".
    return nanoseconds(SCHEMAS[schema]) == length if schema in SCHEMAS else "bbo" not in schema


def _as_part(record: Priced) -> Part:
    source = int(record.publisher_id), record.instrument_id
    if isinstance(record, dbn.TradeMsg):  # Databento builds its own bars by `ts_recv`.
        price, time = _price(record.price), record.ts_recv
        return Part(time, 0, *source, record.sequence, price, price, price, price, record.size)
    prices = map(_price, (record.open, record.high, record.low, record.close))
    length = _LENGTHS.get(int(record.rtype), -1)
    return Part._make((record.ts_event, length, *source, 0, *prices, record.volume, 0))


def _price(fixed: int) -> float:
    return np.nan if fixed == dbn.UNDEF_PRICE else fixed / PRICE_SCALE


def _fault(part: Part, last_close: float) -> str | None:
    if part.time >= _NEVER:
        return "no time"
    if fault := find_fault(part.open, part.high, part.low, part.close, part.volume):
        return fault
    is_near = last_close / MOST_JUMP < part.low and part.high < last_close * MOST_JUMP
    return None if is_near else "a price in other units than the history's"
