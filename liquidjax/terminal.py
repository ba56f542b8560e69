"""Text that is safe to show, whatever the files that it quotes may hold."""

import re

# Control codes but for tabs and line ends, and the marks that reorder the text after them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With each code that a terminal would obey spelled out, as Python writes it."""
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)
