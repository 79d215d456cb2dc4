"""Prints text from a model or a file safely on a terminal."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# These ANSI codes colour a token by its `Origin`: green for a first draft candidate, magenta for a later one, and the
# terminal's own colour for a token from the target.
COLOURS = {"FIRST_CANDIDATE": 32, "LATER_CANDIDATE": 35, "TARGET": 39}


def spelt_out(text: str, *, one_line: bool = False) -> str:
    """Returns `text` with its control characters as escapes, so that a terminal shows them and does not obey them."""
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    return text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text


def printable(text: str) -> str:
    """Returns `text` with escapes for control characters, and for any that stdout's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return spelt_out(text).encode(encoding, "backslashreplace").decode(encoding)


def coloured(text: str, origin: str) -> str:
    """Returns `text` coloured by where its tokens came from, which `origin` gives as a key of `COLOURS`.

    The colour is reset right after the text, in case the run is interrupted.
    """
    return f"\x1b[{COLOURS[origin]}m{printable(text)}\x1b[0m"


def note(text: str) -> None:
    """Prints a line of progress to stderr, so that stdout holds only results."""
    print(printable(text), file=sys.stderr, flush=True)
