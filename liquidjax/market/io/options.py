"""What a user can say to settle an ambiguous file, and the limits on what is read."""

import dataclasses
import zoneinfo
from collections.abc import Mapping

import numpy as np

from liquidjax.errors import ConfigError, DataError, check_choice, check_number
from liquidjax.market.io.tables.dates import Calendar

MAX_BARS = 30_000_000
MAX_MB = 4_000
# A command gives these options to other markets too.
OF_EVERY_FILE = ("timezone", "date_order", "decimal", "encoding", "splits", "max_bars", "max_mb")


@dataclasses.dataclass(frozen=True)
class Options:
    """`market.read_bars` describes each. The calendar holds the date order.

    With `names_files`, a file that names no symbol is an instrument of its own.
    """

    calendar: Calendar
    timezone: str | None = None
    decimal: str | None = None
    columns: str | Mapping[str, str | int] | None = None
    start: np.datetime64 | None = None
    end: np.datetime64 | None = None
    interval: np.timedelta64 | None = None
    extra: tuple[str, ...] | None = None
    encoding: str | None = None
    splits: str | None = None
    names_files: bool = False

    def __post_init__(self) -> None:
        if self.decimal is not None:
            check_choice("The decimal mark", self.decimal, ("point", "comma"))
        if self.splits is not None:
            check_choice("splits", self.splits, ("adjust", "keep"))
        if self.encoding is not None and not _is_encoding(self.encoding):
            raise ConfigError(
                f"Unknown encoding {self.encoding!r}. Name it as in cp1251, shift_jis or gbk."
            )
        if self.timezone is not None and not is_zone(self.timezone):
            raise ConfigError(
                f"Unknown time zone {self.timezone!r}. Name it as in America/New_York."
            )


def _is_encoding(name: str) -> bool:
    try:
        "text".encode(name)
    except (LookupError, TypeError, ValueError):
        return False
    return True


def is_zone(name: str) -> bool:
    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, TypeError, OSError):
        return False
    return True


class Allowance:
    """What is left of the limits, over all the files of one reading."""

    def __init__(self, max_bars: int, max_mb: float) -> None:
        check_number("max_bars", max_bars, whole=True, at_least=1)
        check_number("max_mb", max_mb, above=0)
        self._max_bars, self._max_mb = max_bars, max_mb
        self._rows = self._bytes = 0

    def has_room(self, count: float) -> bool:
        """For so many more bytes."""
        return self._bytes + count <= self._max_mb * 10**6

    def check_bytes(self, name: str, count: int) -> None:
        if not self.has_room(count):
            raise DataError(
                f"{name} takes the data past the limit of {self._max_mb:,g} MB, decompressed."
                " Raise it with --max-mb if there is memory for four times that."
            )

    def spend_bytes(self, name: str, count: int) -> None:
        self.check_bytes(name, count)
        self._bytes += count

    def spend_rows(self, name: str, count: int) -> None:
        self._rows += count
        if self._rows > self._max_bars:
            raise DataError(
                f"{name} takes the data past the limit of {self._max_bars:,} rows."
                " Raise it with --max-bars if there are 300 bytes of memory for each."
            )
