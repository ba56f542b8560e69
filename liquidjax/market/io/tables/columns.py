"""Which column is which, from a header's names or from the user."""

import re
from collections.abc import Mapping, Sequence

from liquidjax.errors import ConfigError, DataError, unknown_name
from liquidjax.market.bars import PRICES
from liquidjax.market.io.tables.zones import ABBREVIATIONS

# For each role, its names in order of preference, in lower case and with letters alone.
_NAMES = {
    "time": (
        "tsrecv tsevent opentime timeopen windowstart starttime datetime timestamp date day"
        " tradedate gmttime localtime utctime timeutc utc time unix unixtime unixtimestamp"
        " epoch ts t index"
    ),
    "clock": "time timeofday",
    "open": "open o",
    "high": "high h",
    "low": "low l",
    "close": "close closelast c last",
    "volume": "volume vol v totalvolume realvolume tickvolume tickvol volumefrom sharestraded",
    "adjusted": "adjclose adjustedclose closeadj adjustedclosingprice",
    "symbol": "symbol ticker sym pair instrument code",
    "zone": "timezone tz",
    "contract": "contract instrumentid",
    "publisher": "publisherid",
    "rtype": "rtype",
}
_LAST_RESORTS = {"close": "price lastprice pxlast latest", "volume": "size quantity qty"}
_SETTABLE = ("time", "clock", *PRICES, "volume", "adjusted", "symbol", "contract")
# A longer name that holds a role's word, such as "AAPL.Open", is that role unless it has these.
_OTHER_WORDS = {"time", "date", "interest", "int", "adj", "adjusted", "prev", "previous", "week"}
_OTHER_WORDS |= {"taker", "quote", "ma", "change", "avg", "average", "buy", "sell", "delta"}
_ZONE = re.compile(f"utc|gmt|{ABBREVIATIONS}")
REMEDY = "Name the columns with --columns, as in --columns time=Date,close=Last or time=1,open=2."

# For each role, the places of the columns that fit it.
Found = dict[str, list[int]]


def words(name: str) -> list[str]:
    if name.endswith(".") and name.count(" ") >= 5:  # A tooltip, copied along with the name.
        name = " ".join(name.split()[:2])
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", re.sub(r"\(.*?\)|\[.*?\]", " ", name))
    return re.findall(r"[^\W\d_]+", spaced.lower())


def parse_choices(columns: str | Mapping[str, str | int] | None) -> dict[str, str | int]:
    """The user's `role=name` or `role=position` pairs, or roles in the file's own order."""
    chosen: dict[str, str | int] = {}
    if isinstance(columns, Mapping):
        chosen = dict(columns)
    elif columns is not None:
        for position, part in enumerate(
            columns.split(",") if isinstance(columns, str) else columns, 1
        ):
            role, is_pair, name = (text.strip() for text in part.partition("="))
            if role not in ("", "-", "_"):
                chosen[role] = position if not is_pair else int(name) if name.isdigit() else name
    for role, column in chosen.items():
        if role not in _SETTABLE:
            raise unknown_name("column role", role, _SETTABLE)
        if not (isinstance(column, str) or (isinstance(column, int) and column >= 1)):
            raise ConfigError(f"A column is a name, or a position from 1; got {role}={column!r}.")
    return chosen


def candidates(names: Sequence[str], chosen: Mapping[str, str | int]) -> Found:
    """For each role that is found, the columns that fit it best; for volume, all that fit."""
    split = [words(name) for name in names]
    joined = ["".join(parts) for parts in split]
    unzoned = ["".join(word for word in parts if not _ZONE.fullmatch(word)) for parts in split]
    found: Found = {}
    for role, column in chosen.items():
        if isinstance(column, int):
            found[role] = [column - 1] if column <= len(names) else []
        else:
            wanted = column.strip().lower()
            found[role] = [i for i, name in enumerate(names) if name.strip().lower() == wanted]

    def free(indices: list[int]) -> list[int]:
        return [i for i in indices if not any(i in taken for taken in found.values())]

    def exactly(aliases: str, among: list[str] = joined) -> list[list[int]]:
        return [[i for i, name in enumerate(among) if name == alias] for alias in aliases.split()]

    for role, aliases in _NAMES.items():
        if role in chosen:
            continue
        within = [i for i, parts in enumerate(split) if _role_within(parts) == role]
        ranked = [*exactly(aliases), within, *exactly(_LAST_RESORTS.get(role, ""))]
        # Beside a whole time, "time_et" would be the same moment again, and no time of day.
        is_beside_date = any(unzoned[i] == "date" for i in found.get("time", ()))
        if role == "time" or (role == "clock" and is_beside_date):
            ranked += exactly(aliases, unzoned)
        matches = [match for match in map(free, ranked) if match]
        if matches:
            found[role] = (
                [i for match in matches for i in match] if role == "volume" else matches[0]
            )
    return found


def _role_within(parts: list[str]) -> str | None:
    """The role of a longer name. The last role's word counts, since a ticker may be LOW."""
    role = next((word for word in reversed(parts) if word in (*PRICES, "volume")), None)
    if role in (None, "close") and {"adj", "adjusted"} & set(parts) and parts[-1] != "factor":
        return "adjusted" if role or parts[-1] == "adjusted" else None
    return None if _OTHER_WORDS & set(parts) else role


def describe(names: Sequence[str] | None, found: Mapping[str, list[int]]) -> str:
    """The choice as `--columns` takes it: by name where that is plain, and else by position."""

    def label(place: int) -> str:
        name = names[place].strip() if names and place < len(names) else ""
        is_plain = name and "," not in name and not name.isdigit()
        is_unique = [other.strip().lower() for other in names or ()].count(name.lower()) == 1
        return name if is_plain and is_unique else str(place + 1)

    return ", ".join(f"{role}={label(found[role][0])}" for role in _SETTABLE if role in found)


def is_header(names: Sequence[str], chosen: Mapping[str, str | int]) -> bool:
    """Whether a row names at least two columns, one of them a price."""
    named = {role: column for role, column in chosen.items() if isinstance(column, str)}
    found = {role for role, columns in candidates(names, named).items() if columns}
    return len(found) >= 2 and bool(found & set(PRICES))


def are_trades(names: Sequence[str], found: Mapping[str, list[int]]) -> bool:
    has_one_price = {"close", "volume"} <= set(found) and not {"open", "high", "low"} & set(found)
    return (
        has_one_price
        and words(names[found["close"][0]]) == ["price"]
        and words(names[found["volume"][0]]) in (["size"], ["quantity"], ["qty"])
    )


def check(source: str, names: Sequence[str], found: Mapping[str, list[int]]) -> None:
    needed = ["time", "close"] if are_trades(names, found) else ["time", *PRICES]
    if missing := [role for role in dict.fromkeys([*needed, *found]) if not found.get(role)]:
        present = ", ".join(repr(name) for name in names[:20])
        raise DataError(
            f"{source} has no column for {', '.join(missing)} among {present}. {REMEDY}"
        )
    for role in PRICES:
        if len(found.get(role, ())) > 1:
            rivals = " and ".join(f"{names[i]!r} ({i + 1})" for i in found[role])
            raise DataError(f"{source} has several columns for {role}: {rivals}. {REMEDY}")
