"""Which column is which, from a header's names or from the user."""

import re
from collections.abc import Mapping, Sequence

from liquidjax.errors import ConfigError, DataError, unknown_name
from liquidjax.market.bars import PRICES, plain_name
from liquidjax.market.forecast_columns import FORECAST, columns_in
from liquidjax.market.io.tables.zones import ABBREVIATIONS

# For each role, its names in order of preference, in lower case and with letters alone.
_NAMES = {
    "time": (
        "tsrecv tsevent opentime timeopen windowstart starttime datetime timestamp date day"
        " tradedate gmttime localtime utctime timeutc utc time unix unixtime unixtimestamp"
        " epoch ts t index tradetime transacttime siptimestamp timemsc traddt chtimestamp"
        " 日期 交易日期 时间 時間 交易时间 成交时间"
    ),
    "clock": "time timeofday timem 时间 時間 成交时间",
    "open": "open o opnpric chopeningprice 开盘 开盘价 開盤 開盤價",
    "high": "high h hghpric 高 最高 最高价 最高價",
    "low": "low l lwpric 低 最低 最低价 最低價",
    "close": "close closelast c last clspric chclosingprice 收盘 收盘价 收盤 收盤價",
    "volume": (
        "volume vol v totalvolume realvolume tickvolume tickvol volumefrom sharestraded"
        " tottrdqty ttltrdqnty ttltradgvol totaltradedquantity chtottradedqty tradedquantity"
        " tradedqty qtytraded quantitytraded totaltradequantity tradedvol noofshares"
        " 成交量 成交股數 成交数量 交易量"
    ),
    "adjusted": "adjclose adjustedclose closeadj adjustedclosingprice",
    "split": "split splits stocksplit stocksplits splitratio splitfactor splitcoefficient",
    "real_jump": "realjump",
    "symbol": "symbol ticker sym pair instrument code tckrsymb chsymbol 代码 股票代码 证券代码",
    "series": "series sctysrs chseries",
    "zone": "timezone tz",
    "contract": "contract instrumentid",
    "publisher": "publisherid",
    "rtype": "rtype",
    "action": "action",
    "interval": "intervalseconds",
    "roll_gap": "rollgapbps",
}
_LAST_RESORTS = {"close": "price lastprice pxlast latest", "volume": "size quantity qty"}
# These hold only where there is one price a row. Beside bars, an amount is the turnover.
_OF_TICKS = {
    "close": "tradeprice execprice tradepx lastpx px p rate ltp 成交价 成交价格 成交價 价格 最新价",
    "volume": "baseqty basequantity baseamount sz q shares lots contracts amount 数量",
}
# One trade's size. It outranks a volume beside it, which is then the day's so far.
_SIZE = re.compile("(last|trade|traded|lasttraded?|exec)(size|qty|quantity|volume)|ltq")
# The words that set apart two columns which make one: a mean price, or a sum of volumes.
_SIDES = [("bid", "ask"), ("bid", "offer")]
_SIDE_WORDS = {word for pair in _SIDES for word in pair}
_HALVES = [("up", "down"), ("up", "dn"), ("buy", "sell")]
_INITIALS = {name[0]: name for name in PRICES}
_SETTABLE = ("time", "clock", *PRICES, "price", "volume", "adjusted", "split", "symbol", "contract")
# In place of a column's name, it stands for the name of each row's file.
FILE_NAME = "filename"
# A longer name that holds a role's word, such as "AAPL.Open", is that role unless it has these.
_OTHER_WORDS = {"time", "date", "interest", "int", "adj", "adjusted", "prev", "previous", "week"}
_OTHER_WORDS |= {"taker", "quote", "ma", "change", "avg", "average", "buy", "sell", "delta"}
_OTHER_WORDS |= {"spread"}
_NOT_VOLUME = {"weighted", "vwap", "price", "turnover", "value", "dollar", "notional"}
_NOT_VOLUME |= {"deliverable", "delivery", "deliv", "dlv", "up", "down", "dn", "quote"}
_NOT_VOLUME |= {"rel", "relative", "ratio", "%", "oscillator", "balance"}
_MONEY = {"usd", "usdt", "usdc", "$", "currency"}
_ZONE = re.compile(f"utc|gmt|{ABBREVIATIONS}")
REMEDY = (
    "Name the columns with --columns, as in --columns time=Date,close=Last or time=1,open=2."
    " The one price of a tick is named as in price=2."
)
_IF_GARBLED = "If the names are garbled, give the encoding, as in --encoding cp1252."

# A header of two rows that was saved as one, such as ('Close', 'SPY').
TUPLE = re.compile(r"""\s*\(\s*['"](.*?)['"]\s*,\s*['"](.*?)['"]\s*\)\s*""")

# For each role, the places of the columns that fit it. "close+" is the second of two that make one.
Found = dict[str, list[int]]


def words(name: str) -> list[str]:
    if name.endswith(".") and name.count(" ") >= 5:  # A tooltip, copied along with the name.
        name = " ".join(name.split()[:2])
    if levels := TUPLE.fullmatch(name):
        name = " ".join(levels.groups())
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", re.sub(r"\(.*?\)|\[.*?\]", " ", name))
    return re.findall(r"(?:bid|ask)(?=open|high|low|close)|[^\W\d_]+", spaced.lower())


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
        role = "close" if role == "price" else role
        found[role] = _places(names, column)
        if not found[role] and "+" in str(column) and role in (*PRICES, "volume"):
            found[role], found[f"{role}+"] = (_places(names, c) for c in str(column).split("+", 1))

    def free(indices: list[int]) -> list[int]:
        return [i for i in indices if not any(i in taken for taken in found.values())]

    def exactly(aliases: str, among: list[str] = joined) -> list[list[int]]:
        present = filter(set(among).__contains__, aliases.split())
        return [[i for i, name in enumerate(among) if name == alias] for alias in present]

    roles = list(map(_role_within, split))
    for role, aliases in _NAMES.items():
        if role in found or ("price" in chosen and role in PRICES):
            continue
        within = [i for i, theirs in enumerate(roles) if theirs == role]
        ranked = [*exactly(aliases), within, *exactly(_LAST_RESORTS.get(role, ""))]
        if not has_range(found):
            ranked += exactly(_OF_TICKS.get(role, ""))
        if role == "volume":
            sizes = [i for i, name in enumerate(joined) if _SIZE.fullmatch(name)]
            places = [i for each in ranked for i in each]
            ranked = [
                _quantities(names, free(places if has_range(found) else sizes + places), found)
            ]
        # Beside a whole time, "time_et" would be the same moment again, and no time of day.
        is_beside_date = any(unzoned[i] == "date" for i in found.get("time", ()))
        if role == "time" or (role == "clock" and is_beside_date):
            ranked += exactly(aliases, unzoned)
        if match := next(filter(None, map(free, ranked)), None):
            found[role] = match
    for role in (role for role in PRICES if len(found.get(role, ())) == 2):
        found |= _pair(role, {i: split[i] for i in found[role]}, _SIDES)
    if "volume" not in found:
        found |= _pair("volume", _made_of(split, "volume vol"), _HALVES)
    return found if "close" in found or has_range(found) else as_quotes(names, found) or found


def _quantities(names: Sequence[str], places: list[int], found: Found) -> list[int]:
    """Those of the columns named as volume that may be the traded quantity, best first."""

    def marks(place: int) -> set[str]:
        return {*words(re.sub(r"[][()]", " ", names[place])), *re.findall("[$%]", names[place])}

    # The words that the close has too are a ticker's, as in BTC-USD.Volume.
    ticker = (
        marks(found["close"][0]) - {"close", "price", *_SIDE_WORDS} if found.get("close") else set()
    )
    own = {place: marks(place) - (set() if ticker <= _MONEY else ticker) for place in places}
    fitting = [place for place in own if not own[place] & (_NOT_VOLUME | _SIDE_WORDS)]
    # Beside another volume, one in dollars may be the quantity, as it is for USDT/TRY.
    ranked = sorted(fitting, key=lambda place: bool(own[place] & _MONEY))
    return [] if len(ranked) == 1 and own[ranked[0]] & _MONEY else ranked


def likely_time(names: Sequence[str], found: Found) -> list[int]:
    """Where no name is known. An index is often saved without one, and ticks begin with an id."""
    timed = [i for i, name in enumerate(names) if {"time", "timestamp"} & set(words(name))]
    place = timed[0] if timed and names[0].strip() and not has_range(found) else 0
    return [] if any(place in places for places in found.values()) else [place]


def has_range(found: Mapping[str, list[int]]) -> bool:
    """Whether it has the prices that a bar has and a tick lacks."""
    return bool({"open", "high", "low"} & set(found))


def as_quotes(names: Sequence[str], found: Found) -> Found | None:
    """With the best bid and ask for its price, if it has them. A quote's size is not volume."""
    sides = _pair("close", _made_of(list(map(words, names)), "price px best"), _SIDES)
    others = {role: places for role, places in found.items() if not role.startswith("volume")}
    return others | sides if sides else None


def _places(names: Sequence[str], column: str | int) -> list[int]:
    if str(column).isdecimal():
        return [int(column) - 1] if 1 <= int(column) <= len(names) else []
    wanted = str(column).strip().lower()
    return [i for i, name in enumerate(names) if name.strip().lower() == wanted]


def _made_of(split: list[list[str]], fillers: str) -> dict[int, list[str]]:
    """The names that are one word once the `fillers` are struck out, as that word."""
    pattern = fillers.replace(" ", "|")
    return {i: [re.sub(pattern, "", "".join(parts))] for i, parts in enumerate(split)}


def _pair(role: str, among: Mapping[int, list[str]], kinds: Sequence[tuple[str, str]]) -> Found:
    for kind in kinds:
        first, second = ([i for i, parts in among.items() if word in parts] for word in kind)
        if first and second:
            return {role: first[:1], f"{role}+": second[:1]}
    return {}


def _role_within(parts: list[str]) -> str | None:
    """The role of a longer name. The last role's word counts, since a ticker may be LOW."""
    if len(parts) == 2 and parts[0] in _SIDES[0] and parts[1] in _INITIALS:
        return _INITIALS[parts[1]]
    role = next((word for word in reversed(parts) if word in (*PRICES, "volume")), None)
    if role in (None, "close") and {"adj", "adjusted"} & set(parts) and parts[-1] != "factor":
        return "adjusted" if role or parts[-1] == "adjusted" else None
    return None if _OTHER_WORDS & set(parts) else role


def describe(names: Sequence[str] | None, found: Mapping[str, list[int]]) -> str:
    """The choice as `--columns` takes it: by name where that is plain, and else by position."""

    def label(place: int) -> str:
        name = names[place].strip() if names and place < len(names) else ""
        is_plain = name and not {",", "+"} & set(name) and not name.isdigit()
        is_unique = [other.strip().lower() for other in names or ()].count(name.lower()) == 1
        return name if is_plain and is_unique else str(place + 1)

    def choice(role: str) -> str:
        shown = "price" if role == "close" and not has_range(found) else role
        return f"{shown}={'+'.join(map(label, [found[role][0], *found.get(f'{role}+', ())]))}"

    return ", ".join(choice(role) for role in _SETTABLE if role in found)


def by_name(chosen: Mapping[str, str | int]) -> dict[str, str | int]:
    """Without the positions, such as 2 or 2+3, which any row would fit."""
    return {role: c for role, c in chosen.items() if not re.fullmatch(r"\d+(\+\d+)?", str(c))}


def is_header(names: Sequence[str], chosen: Mapping[str, str | int]) -> bool:
    """Whether a row names at least two columns, one of them a price; or else a forecast."""
    found = {role for role, columns in candidates(names, by_name(chosen)).items() if columns}
    if FORECAST in chosen and columns_in(map(plain_name, names)):  # Its table has no prices.
        return True
    return len(found) >= 2 and bool(found & set(PRICES))


def are_plainly_ticks(names: Sequence[str], found: Mapping[str, list[int]]) -> bool:
    """Whether the names alone show it. A price and a volume could as well be a day's."""
    return "close+" in found or (
        "volume" in found
        and words(names[found["close"][0]]) == ["price"]
        and words(names[found["volume"][0]]) in (["size"], ["quantity"], ["qty"])
    )


def check(source: str, names: Sequence[str], found: Found, may_be_ticks: bool) -> None:
    is_one_price = may_be_ticks and "close" in found and not has_range(found)
    needed = ["time", "close"] if is_one_price else ["time", *PRICES]
    if missing := [role for role in dict.fromkeys([*needed, *found]) if not found.get(role)]:
        present = ", ".join(repr(name) for name in names[:20])
        roles = ", ".join(dict.fromkeys(role.rstrip("+") for role in missing))
        remedy = REMEDY if present.isascii() else f"{REMEDY} {_IF_GARBLED}"
        raise DataError(f"{source} has no column for {roles} among {present}. {remedy}")
    for role in PRICES:
        if len(found.get(role, ())) > 1:
            rivals = " and ".join(f"{names[i]!r} ({i + 1})" for i in found[role])
            raise DataError(f"{source} has several columns for {role}: {rivals}. {REMEDY}")
