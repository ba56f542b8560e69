"""What the name of a futures contract says."""

import re

MONTH_CODES = "FGHJKMNQUVXZ"
_MONTH_NAMES = "JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC"
# What follows the product in the name of a contract.
_EXPIRIES = (
    rf"[/ ]?[{MONTH_CODES}](?:\d\d?|20\d\d)",  # CME's ESZ5, ESZ25 and ESZ2025, and CFE's VX/Z5.
    rf" *FM[{MONTH_CODES}]00\d\d!?",  # ICE's BRN FMZ0025!.
    r" +(?:SI +)?20\d{4}(?:\d\d)?(?: +[CP]S)?",  # Eurex's FGBL SI 20251208 PS, and FGBL 202512.
    rf" +(?i:{_MONTH_NAMES}) ?(?:20)?\d\d",  # Brokers' FGBL DEC 25.
    r" (?:0[1-9]|1[0-2])-\d\d",  # NinjaTrader's FGBL 12-25.
)
OUTRIGHT = re.compile(rf"([@/]?[A-Z0-9]+?)(?:{'|'.join(_EXPIRIES)})")


def product_of(symbol: str) -> str | None:
    """ES for ESZ5, and None for a name that is no contract's."""
    match = OUTRIGHT.fullmatch(symbol)
    return match[1] if match else None


def instrument_of(symbol: str) -> str:
    """ES for each of ESZ5, ES.FUT and ES.v.0. ES.v.1 is a later month, and so stays as it is."""
    name = re.sub(r"(\.FUT|\.[cnv]\.0)+$", "", symbol)
    return (product_of(name) or name).upper()
