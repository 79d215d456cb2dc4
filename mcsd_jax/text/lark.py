"""Builds a grammar in llguidance's Lark, a rule at a time."""

import json
from collections.abc import Iterable, Mapping

from mcsd_jax.text.markup import split_at_tokens

ANY_TEXT = "/(?s:.*)/"
# This matches anything, like `ANY_TEXT`, but is for use inside a negation (`~`). llguidance sees at once that its
# complement is empty. For `ANY_TEXT` it has to search, and with a large `maxLength` that search exceeds its limits.
ANY_BYTES = r"(~/[^\s\S]/)"


class Rules:
    """Collects the named rules of one grammar. `added` maps the tokenizer's added tokens to their ids."""

    def __init__(self, added: Mapping[str, int]) -> None:
        self._added = added
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str) -> str:
        """Returns the name of a rule with this body."""
        return self._named("rule", body)

    def lexeme(self, body: str) -> str:
        """Returns the name of a terminal with this body, which llguidance matches as one regex."""
        return self._named("LEXEME", body)

    def markup(self, text: str) -> str:
        """Returns the Lark expression for exactly this text. An added token in it must be written as that token."""
        return _sequence(split_at_tokens(text, self._added))

    def text_before(self, text: str, marker: str) -> str:
        """Returns the Lark expression for the terminal `text` followed by `marker`, such as a closing tag.

        llguidance's lexer is greedy and never backtracks, so `text` would swallow the marker's first characters. They
        are therefore made part of the same terminal, unless the marker begins with an added token.
        """
        first, *rest = split_at_tokens(marker, self._added)
        if isinstance(first, str):
            return f"{self.lexeme(f'({text}) {quoted(first)}')} {_sequence(rest)}"
        return f"{self.lexeme(text)} {_sequence([first, *rest])}"

    def grammar(self, start: str) -> str:
        return "\n".join(
            [f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())]
        )

    def _named(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(text: str, markers: Iterable[str]) -> str:
    """Returns a Lark terminal for the strings that match the terminal `text` and contain none of `markers`."""
    return " & ".join(
        [f"({text})", *(f"~({ANY_BYTES} {quoted(marker)} {ANY_BYTES})" for marker in markers)]
    )


def _sequence(parts: Iterable[str | int]) -> str:
    return " ".join(f"<[{part}]>" if isinstance(part, int) else quoted(part) for part in parts)
