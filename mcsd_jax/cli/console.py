"""Reads a user's messages from the keyboard or a pipe, and prints answers as they are made."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mcsd_jax.system.errors import InputError
from mcsd_jax.text.terminal import coloured, note, printable

if TYPE_CHECKING:
    from mcsd_jax.engine.generation import Update


def read_messages() -> Iterator[str]:
    """Yields each message until the input ends. A message is a line, which goes on if it ends with a backslash."""
    if sys.stdin.isatty():
        _enable_editing()
    lines: list[str] = []
    has_ended = False
    while not has_ended:
        try:
            line = _read_line("... " if lines else ">>> ")
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            note("\n(Ctrl-D or /exit leaves)")
            lines = []
            continue
        has_ended = line is None
        if line is not None and line.endswith("\\"):
            lines.append(line.removesuffix("\\"))
            continue
        message = "\n".join(lines if line is None else [*lines, line])
        lines = []
        if message.strip():
            yield message


def _enable_editing() -> None:
    """Gives `input` the arrow keys and a history, and makes a pasted text of several lines one message."""
    # Windows has no such module, and its console edits lines itself.
    with contextlib.suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")


def _read_line(prompt: str) -> str | None:
    """Returns the next line, or None at the end of the input. Only a user at a keyboard is shown the prompt."""
    try:
        if not sys.stdin.isatty():
            return input().removesuffix("\r")
        if sys.stdout.isatty():
            return input(prompt)
        # stdout is redirected, and `input(prompt)` would write the prompt there, among the answers.
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    except EOFError:
        if sys.stdin.isatty():
            note("")
        return None
    except UnicodeDecodeError as error:
        raise InputError(f"the input is not valid {error.encoding}") from None


class AnswerPrinter:
    """Prints one answer: its content to stdout, and its thinking to stderr.

    Args:
        colour: prints the whole text to stdout instead, with each token coloured by whether it was a first draft
            candidate, a later one, or the target's own.
    """

    def __init__(self, *, colour: bool) -> None:
        self._colour = colour
        self._is_thinking = False

    def show(self, update: "Update") -> None:
        if self._colour:
            print(
                "".join(coloured(piece, origin.name) for piece, origin in update.pieces),
                end="",
                flush=True,
            )
            return
        if update.reply.thinking:
            thinking = printable(update.reply.thinking)
            dimmed = f"\x1b[2m{thinking}\x1b[0m" if sys.stderr.isatty() else thinking
            print(dimmed, end="", file=sys.stderr, flush=True)
            self._is_thinking = True
        if update.reply.content:
            self._end_thinking()
            print(printable(update.reply.content), end="", flush=True)

    def end(self) -> None:
        self._end_thinking()
        print(flush=True)

    def _end_thinking(self) -> None:
        if self._is_thinking:
            note("\n")
        self._is_thinking = False
