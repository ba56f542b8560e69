"""One series' bars from its trades or finer bars, as they come.

A file shows a bad price or time by the rows after it. So here a doubtful record is held back until
later ones bear it out, or do not.
"""

from typing import Any, NamedTuple

import databento_dbn as dbn

from liquidjax.market.bars import PRICES, Bars
from liquidjax.market.io.cleaning import OFF_EXCHANGE
from liquidjax.market.io.naming import number_for
from liquidjax.market.io.outliers import LONGEST_SPIKE, could_be_bad_tick
from liquidjax.market.live import clock, jumps
from liquidjax.market.live.records import Bar, Part, Reader, ends_an_interval
from liquidjax.market.live.subscription import Subscription, SymbolMapping
from liquidjax.market.times import SECOND, iso, nanoseconds

Event = Bar | jumps.StockSplit

_OF_A_GATEWAY = dbn.SystemCode.SUBSCRIPTION_ACK, dbn.SystemCode.END_OF_INTERVAL
_HOUR = 3600 * nanoseconds(SECOND)
_AHEAD, _IN_TURN, _BEHIND = 1, 0, -1


class Mark(NamedTuple):
    """A gatherer as it was. Only its open bar's parts change in place, by growing."""

    attributes: dict[str, Any]
    parts: int


class Gatherer:
    """Keeps the records of the bar that is still open. `recent` is always the bars so far."""

    def __init__(self, subscription: Subscription, last_instrument: int | None) -> None:
        self._reader, self._last_instrument = Reader(subscription), last_instrument
        self._start = self._length = self._instrument = 0  # Of the open bar, and of its parts.
        self._parts: dict[tuple, Part] = {}
        self._last = self._interval = 0  # The start and the length of the last complete bar.
        self._priced: Part | None = None  # The last part whose price counts.
        self._spike: tuple[Part, ...] = ()  # Held back for their prices.
        self._stray: Part | None = None  # Held back for its time.
        self._publishers: set[int] = set()
        self._announces_ends = False  # Whether the feed says when an interval's bars are all out.

    @property
    def rolls(self) -> bool:
        return self._reader.subscription.rolls

    def to_json(self) -> dict[str, Any]:
        return {
            "subscription": vars(self._reader.subscription),
            "last_instrument": self._last_instrument,
            "publishers": sorted(self._publishers),
            "start": self._start,
            "parts": list(self._parts.values()),
            "spike": self._spike,
            "stray": self._stray,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Gatherer":
        gatherer = cls(Subscription(**stored["subscription"]), stored["last_instrument"])
        gatherer._publishers = set(stored["publishers"])
        gatherer._spike = tuple(map(Part._make, stored["spike"]))
        gatherer._stray = stored["stray"] and Part._make(stored["stray"])
        for fields in stored["parts"]:
            gatherer._keep(Part(*fields), stored["start"])
        return gatherer

    def mark(self) -> Mark:
        return Mark(vars(self).copy(), len(self._parts))

    def rewind(self, mark: Mark, record: Any) -> None:
        """Undoes the `push` of a record that is refused, or a `flush`."""
        vars(self).update(mark.attributes)
        while len(self._parts) > mark.parts:
            self._parts.popitem()
        self._reader.unread(record)

    def push(self, record: Any, recent: Bars, settle: str | None = None) -> list[Event]:
        """Any split that comes before the record, and then the bars that it completes."""
        if isinstance(record, dbn.SystemMsg):
            return [*self._heed(record, recent)]
        if isinstance(record, SymbolMapping):
            self._take(record)
            return []
        if (part := self._reader.read(record, recent)) is None:
            return []
        self._catch_up(recent)
        is_priced = part.publisher not in OFF_EXCHANGE
        if part.length and is_priced:
            self._publishers.add(part.publisher)
        if self._is_old(part, recent):
            return []
        if not is_priced:
            return [*self._place(part, recent)]
        return self._weigh(part, recent, settle)

    def flush(self, time: int, recent: Bars) -> list[Bar]:
        """The bars that have ended by `time`, which also bears out a stray from before it."""
        self._catch_up(recent)
        done = []
        if (stray := self._stray) and stray.time < time:
            self._stray = None
            if self._turn(stray, recent) != _BEHIND or time < self._start:
                done = self._gather(stray)
        return done + self._complete(time)

    def _catch_up(self, recent: Bars) -> None:
        self._last = max(self._last, recent.time.item(-1))
        self._interval = nanoseconds(recent.interval)

    def _heed(self, message: dbn.SystemMsg, recent: Bars) -> list[Bar]:
        self._announces_ends |= message.code in _OF_A_GATEWAY
        length = self._stray.length if self._stray else self._length
        return self.flush(message.ts_event, recent) if ends_an_interval(message, length) else []

    def _take(self, mapping: SymbolMapping) -> None:
        is_ours = self._reader.take(mapping)
        if is_ours and self._last_instrument == number_for(mapping.stype_out_symbol):
            self._last_instrument = mapping.instrument_id  # A table has only contracts' names.

    def _is_old(self, part: Part, recent: Bars) -> bool:
        """Whether it is a repeat, or of a bar that is complete."""
        if self._is_to_come(start := self._start_of(part)):
            return part == self._stray or part == self._parts.get(part.key)
        is_skipped = len(recent) > 1 and recent.time.item(-2) < start < recent.time.item(-1)
        if is_skipped and part.publisher not in OFF_EXCHANGE:
            self._reader.warn_once(
                "late",
                f"A record of {iso(part.time)} has come after the bar at {iso(recent.time[-1])}.",
                "It is passed over. If that bar was misdated, start a new stream from history.",
            )
        return True

    def _weigh(self, part: Part, recent: Bars, settle: str | None) -> list[Event]:
        """Holds back a price that may be a bad tick, and looks for a split before any other."""
        close, instrument = self._last_price(recent)
        spike, self._spike, parts = self._spike, (), [part]
        if could_be_bad_tick(part, close):
            parts = [held for held in spike if held.key != part.key] + parts
            if settle is None and len(parts) <= LONGEST_SPIKE:
                self._spike = tuple(parts)
                self._reader.warn_once(
                    "spike",
                    f"A record of {iso(part.time)} is far from the last price of {close:g}.",
                    f"Up to {LONGEST_SPIKE} such in a row are left out as bad ticks.",
                )
                return []
        events: list[Event] = []
        if not self.rolls or instrument in (None, parts[0].instrument):
            splits = recent.options.get("splits")
            if split := jumps.find_split(parts[0], close, "The record", settle, splits):
                self._adjust(split)
                events.append(split)
        for each in parts:
            events += self._place(each, recent)
        return events

    def _last_price(self, recent: Bars) -> tuple[float, int | None]:
        """And its instrument."""
        end = self._last + self._interval
        for part in (self._stray, self._priced):
            if part and part.time >= end and part.publisher not in OFF_EXCHANGE:
                return part.close, part.instrument
        return recent.close.item(-1), self._last_instrument

    def _adjust(self, split: jumps.StockSplit) -> None:
        def adjusted(part: Part) -> Part:
            prices = {name: getattr(part, name) * split.ratio for name in PRICES}
            return part._replace(**prices, volume=part.volume / split.ratio)

        self._parts = {key: adjusted(part) for key, part in self._parts.items()}
        self._priced = self._priced and adjusted(self._priced)
        self._stray = self._stray and adjusted(self._stray)

    def _place(self, part: Part, recent: Bars) -> list[Bar]:
        """Holds back a part that is out of turn. It counts if the next one follows on from it."""
        stray, self._stray, done = self._stray, None, []
        if stray and self._follows(part, stray, recent):
            done = self._gather(stray)
        elif stray and self._turn(stray, recent) == _AHEAD:
            self._warn_of_misdated(stray.time)
        if self._turn(part, recent) == _IN_TURN:
            return done + self._gather(part)
        self._stray = part
        return done

    def _follows(self, part: Part, stray: Part, recent: Bars) -> bool:
        turn = self._turn(stray, recent)
        is_later = self._start_of(part) >= self._start_of(stray)
        return is_later and turn in (_IN_TURN, self._turn(part, recent))

    def _turn(self, part: Part, recent: Bars) -> int:
        """Whether its bar is before the open one, or after a long or an unusual pause."""
        step = self._start_of(part) - (self._start if self._is_open else self._last)
        if step <= self._interval:
            return _BEHIND if step < 0 else _IN_TURN
        if part.length == self._interval and not self._announces_ends:  # It would wait a whole bar.
            return _AHEAD if clock.outlasts_a_holiday(step, recent) else _IN_TURN
        return _AHEAD if step > min(clock.longest_step(recent), _HOUR) else _IN_TURN

    def _gather(self, part: Part) -> list[Bar]:
        if not self._is_to_come(start := self._start_of(part)):
            return []
        if self._is_open and start < self._start:
            self._warn_of_misdated(self._start)
        done = self._complete(start)
        if start != self._start or not self._parts or part.length == self._interval != self._length:
            self._parts = {}
        elif part.length != self._length:  # A second schema would count each trade again.
            return done
        elif self.rolls and part.instrument != self._instrument:
            self._parts = {}
        self._keep(part, start)
        # Of several publishers, there is no telling which is the last to send its bar.
        is_alone = len(self._publishers) < 2 and part.publisher not in OFF_EXCHANGE
        if part.length and is_alone and not self._announces_ends:
            done += self._complete(part.time + part.length)
        return done

    def _keep(self, part: Part, start: int) -> None:
        self._start, self._length, self._instrument = start, part.length, part.instrument
        self._parts[part.key] = part
        if part.publisher not in OFF_EXCHANGE:
            self._priced = part

    def _complete(self, time: int) -> list[Bar]:
        """The open bar, if it has ended by `time`."""
        if not self._is_open or time < self._start + self._interval:
            return []
        parts, self._parts, self._last = list(self._parts.values()), {}, self._start
        if all(part.publisher in OFF_EXCHANGE for part in parts):
            return []
        is_roll = self.rolls and self._last_instrument not in (None, self._instrument)
        self._last_instrument = self._instrument
        return [_combined(parts, self._start, self._instrument if is_roll else None)]

    @property
    def _is_open(self) -> bool:
        return bool(self._parts) and self._start > self._last  # `update` may have given this bar.

    def _is_to_come(self, start: int) -> bool:
        return 2 * (start - self._last) >= self._interval

    def _start_of(self, part: Part) -> int:
        is_whole = part.length == self._interval
        return part.time if is_whole else part.time - (part.time - self._last) % self._interval

    def _warn_of_misdated(self, time: int) -> None:
        cause = f"A record of {iso(time)} is dated ahead of those that came after it."
        self._reader.warn_once("misdated", cause)


def _combined(parts: list[Part], start: int, contract: int | None) -> Bar:
    priced = [part for part in parts if part.publisher not in OFF_EXCHANGE]
    if priced[0].length:  # Of several publishers' bars for one time, the busiest counts.
        first = min(priced, key=lambda part: (part.time, -part.volume))
        final = max(priced, key=lambda part: (part.time, part.volume))
    else:
        priced.sort(key=lambda part: part.time)
        first, final = priced[0], priced[-1]
    high, low = max(part.high for part in priced), min(part.low for part in priced)
    volume = sum(part.volume for part in parts)
    return Bar(start, first.open, high, low, final.close, volume, contract)
