"""Showing text that a model or a file wrote."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
COLOURS = {"FIRST_CANDIDATE": 32, "LATER_CANDIDATE": 35, "TARGET": 39}  # green, magenta, the terminal's own


def spelt_out(text: str, *, one_line: bool = False) -> str:
    """`text` with its control characters as escapes, so that a terminal shows them instead of obeying them."""
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text


def printable(text: str) -> str:
    """`spelt_out`, in characters that stdout can take."""
    encoding = sys.stdout.encoding or "utf-8"
    return spelt_out(text).encode(encoding, "backslashreplace").decode(encoding)


def coloured(text: str, origin: str) -> str:
    """Each piece resets its own colour, so that an interruption leaves none behind."""
    return f"\x1b[{COLOURS[origin]}m{printable(text)}\x1b[0m"


def note(text: str) -> None:
    """Progress goes to stderr, which leaves stdout to the results."""
    print(printable(text), file=sys.stderr, flush=True)
