"""One series' bars from Databento's records as they come, by the rules that read a file of them."""

import collections
import dataclasses
from typing import Any, NamedTuple

import databento_dbn as dbn
import numpy as np

from liquidjax.errors import DataError, warn
from liquidjax.market.bars import Bars, find_fault
from liquidjax.market.io.cleaning import OFF_EXCHANGE
from liquidjax.market.io.dbn import INTERVALS, PRICE_SCALE
from liquidjax.market.io.naming import number_for
from liquidjax.market.io.symbols import is_continuous
from liquidjax.market.times import describe_interval, iso, nanoseconds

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


@dataclasses.dataclass
class Subscription:
    """Which instrument id a symbol stands for now. Saved streams hold these fields by name.

    Attributes:
        rolls: Whether a new id is another contract. A share's id may change each day.
        instrument: None while it is not known.
        contract: The instrument's own name, if a mapping has given it.
        mapped_at: When the mapping in force was sent.
        earlier: The ids that the symbol has left.
        has_mappings: Whether any symbol's mapping has come.
    """

    symbol: str | None
    rolls: bool
    instrument: int | None
    contract: str | None = None
    mapped_at: int = 0
    earlier: list[int] = dataclasses.field(default_factory=list)
    has_mappings: bool = False

    @classmethod
    def of(cls, history: Bars, symbol: str | None) -> "Subscription":
        last = int(history.contract[-1])
        has_id = last not in (0, number_for(symbol or ""))  # Those are a table's stand-ins.
        if symbol and symbol.endswith(".FUT"):  # Both follow the day before's most traded contract.
            symbol = f"{symbol.removesuffix('FUT')}v.0"
        rolls = bool(history.is_roll.any()) or is_continuous(symbol or "")
        return cls(symbol, rolls, last if has_id else None)

    def take(self, mapping: dbn.SymbolMappingMsg | dbn.SymbolMappingMsgV1) -> bool:
        """Returns whether the mapping is of this series, and in force."""
        self.has_mappings, id_, name = True, mapping.instrument_id, mapping.stype_out_symbol
        sent = mapping.ts_event if mapping.ts_event < _NEVER else self.mapped_at
        if id_ in self.earlier and sent < self.mapped_at:
            return False
        if self.symbol in (mapping.stype_in_symbol, name):
            if self.instrument is not None and self.instrument not in (id_, *self.earlier):
                self.earlier.append(self.instrument)
            self.instrument, self.contract, self.mapped_at = id_, name, max(sent, self.mapped_at)
        elif id_ == self.instrument:
            is_reused = self.contract not in (None, name)
            self.instrument, self.contract = (None, None) if is_reused else (id_, name)
        return id_ == self.instrument

    def includes(self, instrument: int) -> bool:
        if self.instrument is None and not (self.symbol and self.has_mappings):
            self.instrument = instrument  # There is nothing else to go by.
        return instrument == self.instrument


class Gatherer:
    """Keeps the records of the bar that is still open. `recent` is always the bars so far."""

    def __init__(self, subscription: Subscription, last_instrument: int | None) -> None:
        self._subscription, self._last_instrument = subscription, last_instrument
        self._start = self._length = self._instrument = 0  # Of the open bar, and of its parts.
        self._parts: dict[tuple, Part] = {}
        self._publishers: set[int] = set()
        self._last_record: object = None
        self._is_named: bool | None = None  # Whether a mapping has named it; None before any.
        self._simultaneous = collections.Counter[Part]()
        self._warned: set[str] = set()

    @property
    def rolls(self) -> bool:
        return self._subscription.rolls

    def to_json(self) -> dict[str, Any]:
        return {
            "subscription": vars(self._subscription),
            "last_instrument": self._last_instrument,
            "publishers": sorted(self._publishers),
            "start": self._start,
            "parts": list(self._parts.values()),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Gatherer":
        gatherer = cls(Subscription(**stored["subscription"]), stored["last_instrument"])
        gatherer._publishers = set(stored["publishers"])
        for fields in stored["parts"]:
            gatherer._keep(Part(*fields), stored["start"])
        return gatherer

    def push(self, record: Any, recent: Bars) -> list[Bar]:
        """The bars that the record completes: at most the one before its own, and its own."""
        if (part := self._read(record, recent)) is None:
            return []
        last, interval = recent.time.item(-1), nanoseconds(recent.interval)
        is_whole = part.length == interval
        start = part.time if is_whole else part.time - (part.time - last) % interval
        is_open = bool(self._parts) and self._start > last
        if 2 * (start - last) < interval or (is_open and start < self._start):
            return []

        done = self.flush(start, recent)
        if not is_open or start > self._start or (is_whole and self._length != interval):
            self._parts.clear()
        elif part.length != self._length:  # A second schema would count each trade again.
            return done
        elif self.rolls and part.instrument != self._instrument:
            self._parts.clear()
        self._keep(part, start)
        # Of several publishers, there is no telling which is the last to send its bar.
        if part.length and len(self._publishers) < 2 and part.publisher not in OFF_EXCHANGE:
            done += self.flush(part.time + part.length, recent)
        return done

    def flush(self, time: int, recent: Bars) -> list[Bar]:
        """The open bar, if it has ended by `time`."""
        if not self._parts or time < self._start + nanoseconds(recent.interval):
            return []
        parts = list(self._parts.values())
        self._parts.clear()
        priced = [part for part in parts if part.publisher not in OFF_EXCHANGE]
        if not priced or self._start <= recent.time.item(-1):  # `update` may have given this bar.
            return []
        if self._length:  # Of several publishers' bars for one time, the busiest counts.
            first = min(priced, key=lambda part: (part.time, -part.volume))
            final = max(priced, key=lambda part: (part.time, part.volume))
        else:
            priced.sort(key=lambda part: part.time)
            first, final = priced[0], priced[-1]
        high, low = max(part.high for part in priced), min(part.low for part in priced)
        figures = first.open, high, low, final.close, sum(part.volume for part in parts)
        is_roll = self.rolls and self._last_instrument not in (None, self._instrument)
        self._last_instrument = self._instrument
        return [Bar(self._start, *figures, self._instrument if is_roll else None)]

    def _keep(self, part: Part, start: int) -> None:
        self._start, self._length, self._instrument = start, part.length, part.instrument
        self._parts[part.key] = part

    def _read(self, record: Any, recent: Bars) -> Part | None:
        """None unless the record is a sound bar or trade of this series."""
        if isinstance(record, dbn.SymbolMappingMsg | dbn.SymbolMappingMsgV1):
            self._take(record)
            return None
        if not isinstance(record, dbn.TradeMsg | dbn.OHLCVMsg):
            if not (hasattr(record, "rtype") or isinstance(record, dbn.Metadata)):
                raise DataError(
                    f"`push` takes Databento's records; got {type(record).__name__}. Give a bar"
                    " of your own to `update`."
                )
            return None
        if record is self._last_record or not self._is_ours(record.instrument_id):
            return None
        self._last_record, part = record, _as_part(record)
        if part.length < 0 or (part.length and nanoseconds(recent.interval) % part.length):
            wanted = describe_interval(recent.interval)
            self._warn_once("length", f"{record.rtype} records cannot make {wanted} bars.")
            return None
        if fault := _fault(part, recent.close.item(-1)):
            self._warn_once(fault, f"A record after {iso(recent.time[-1])} has {fault}.")
            return None
        if not part.length:
            return part._replace(occurrence=self._count(part))
        if part.publisher not in OFF_EXCHANGE:
            self._publishers.add(part.publisher)
        return part

    def _take(self, mapping: dbn.SymbolMappingMsg | dbn.SymbolMappingMsgV1) -> None:
        names = mapping.stype_in_symbol, mapping.stype_out_symbol
        self._is_named = self._is_named or self._subscription.symbol in names
        if self._subscription.take(mapping):  # A new session, which may replay the last trades.
            self._simultaneous.clear()
            if self._last_instrument == number_for(names[1]):  # A table has only contracts' names.
                self._last_instrument = mapping.instrument_id

    def _is_ours(self, instrument: int) -> bool:
        wanted, is_misnamed = self._subscription, self._is_named is False
        is_ours = wanted.includes(instrument)
        if is_misnamed or wanted.contract is None:
            unnamed = f"No symbol mapping has named {wanted.symbol or 'this series'}"
            if not is_ours:
                cause = f"{unnamed}, and instrument {instrument} is not that of its last bar."
                self._warn_once("instrument", cause)
            elif is_misnamed and wanted.rolls:
                outcome = "Subscribe to the history's own symbol."
                self._warn_once("roll", f"{unnamed}, so the stream would miss a roll.", outcome)
        return is_ours

    def _count(self, trade: Part) -> int:
        """How many equal trades came just before it. A replay counts them from zero again."""
        if self._simultaneous and next(iter(self._simultaneous)).time != trade.time:
            self._simultaneous.clear()
        self._simultaneous[trade] += 1
        return self._simultaneous[trade] - 1

    def _warn_once(self, kind: str, cause: str, outcome: str = _PASSED_OVER) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(f"{cause} {outcome}")


def _as_part(record: dbn.TradeMsg | dbn.OHLCVMsg) -> Part:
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
