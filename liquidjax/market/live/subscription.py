"""Which of a feed's instruments is the series that a stream follows."""

import dataclasses

import databento_dbn as dbn

from liquidjax.market.bars import Bars
from liquidjax.market.io.naming import number_for
from liquidjax.market.io.symbols import is_continuous

SymbolMapping = dbn.SymbolMappingMsg | dbn.SymbolMappingMsgV1


def live_symbol(symbol: str) -> str:
    """ES.v.0 for ES.FUT, since both follow the day before's most traded contract."""
    return f"{symbol.removesuffix('FUT')}v.0" if symbol.endswith(".FUT") else symbol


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
        symbol = symbol and live_symbol(symbol)
        rolls = bool(history.is_roll.any()) or is_continuous(symbol or "")
        return cls(symbol, rolls, last if has_id else None)

    def take(self, mapping: SymbolMapping) -> bool:
        """Returns whether the mapping is of this series, and in force."""
        self.has_mappings, id_, name = True, mapping.instrument_id, mapping.stype_out_symbol
        sent = mapping.ts_event if mapping.ts_event < dbn.UNDEF_TIMESTAMP else self.mapped_at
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
