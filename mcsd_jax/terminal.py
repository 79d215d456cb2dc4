"""Showing text that a model or a file wrote."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
COLOURS = {"FIRST_CANDIDATE": 32, "LATER_CANDIDATE": 35, "TARGET": 39}  # green, magenta, the terminal's own


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a terminal shows them instead of obeying them."""
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def coloured(text: str, origin: str) -> str:
    """Each piece resets its own colour, so that an interruption leaves none behind."""
    return f"\x1b[{COLOURS[origin]}m{printable(text)}\x1b[0m"


def note(text: str) -> None:
    """Progress goes to stderr, which leaves stdout to the results."""
    print(printable(text), file=sys.stderr, flush=True)
