"""The phases of a constrained answer: the marker that opens its thinking, the free thinking, and the grammar.

Markers are followed byte by byte, so it does not matter whether `</think>` is one token or several.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import UInt32

from mcsd_jax.text.grammars import Grammar, GrammarCompiler
from mcsd_jax.text.markup import split_at_tokens
from mcsd_jax.text.matcher import Matcher
from mcsd_jax.text.reply import Constrained, Opening, ReplyFormat
from mcsd_jax.text.template import template_of
from mcsd_jax.text.transcript import Spelling

Mask = UInt32[np.ndarray, "words"]  # This has a bit for each token.


def with_bits(words: Mask, tokens: Iterable[int], value: bool) -> Mask:
    """Returns a copy of a token bitmask, with these tokens allowed if `value` is true and forbidden otherwise."""
    words = words.copy()
    for token in tokens:
        index, bit = divmod(token, 32)
        cleared = int(words[index]) & ~(1 << bit)
        words[index] = cleared | (value << bit)
    return words


def _mask_size(compiler: GrammarCompiler) -> int:
    """Returns how many 32-bit words a token bitmask needs. llguidance's own masks may be one word longer."""
    return -(-compiler.vocabulary.vocab_size // 32)


class _Vocabulary:
    """Finds the tokens that can begin or finish a marker such as `</think>`, and caches these slow searches.

    Markers are printable ASCII, which appears unchanged in the vocabulary's token strings. So a search filters by those
    strings, and has to decode only a few tokens.
    """

    def __init__(self, compiler: GrammarCompiler) -> None:
        self.nothing: Mask = np.zeros(_mask_size(compiler), np.uint32)
        self.starting = functools.cache(self._starting)
        self.overrunning = functools.cache(self._overrunning)
        self._spelling = Spelling(compiler.tokenizer)
        self._ids = compiler.tokenizer.get_vocab()

    def spelt(self, token: int) -> bytes:
        return self._spelling.of(token, False)

    def _starting(self, text: bytes, may_add_space: bool) -> list[int]:
        """Returns the tokens that spell the start of `text`, or all of it."""
        first = (text[:1].decode(), f"<0x{text[0]:02X}>")
        spelt = {
            token: self.spelt(token) for name, token in self._ids.items() if name.startswith(first)
        }
        whole = {token for token, own in spelt.items() if may_add_space and own.rstrip() == text}
        return [
            token
            for token, own in spelt.items()
            if token in whole or (own and text.startswith(own))
        ]

    def _overrunning(self, begun: bytes, closer: bytes) -> list[int]:
        """Returns the tokens that would finish `closer`, such as `</think>`, and go on with more text.

        They must be banned, since the grammar would never check that text. `begun` is the part of `closer` that is
        already written.
        """
        last = closer[-1:].decode()
        tokens = (token for name, token in self._ids.items() if last in name[:-1])
        return [
            token for token in tokens if (begun + self.spelt(token)).partition(closer)[2].strip()
        ]


_vocabulary = functools.lru_cache(maxsize=4)(_Vocabulary)


@dataclasses.dataclass(frozen=True)
class InGrammar:
    """The phase of a constrained answer, after any thinking, in which llguidance decides which tokens are legal.

    Like the other `Phase` classes, it has `allowed`, the bitmask of legal next tokens, and `after(token)`, the phases
    that the answer may be in after that token.
    """

    grammar: Grammar
    matcher: Matcher

    @functools.cached_property
    def allowed(self) -> Mask | None:
        words = np.frombuffer(self.matcher.compute_bitmask(), np.uint32)[
            : _mask_size(self.grammar.compiler)
        ]
        if self.matcher.is_error():
            return None
        ends = set(self.grammar.eos_ids)
        matchers_ends = set(self.grammar.compiler.vocabulary.eos_tokens)
        words = with_bits(words, ends - matchers_ends, self.matcher.is_accepting())
        return with_bits(words, matchers_ends - ends, False)

    def after(self, token: int) -> Sequence["Phase"]:
        matcher = self.matcher.deep_copy()
        matcher.consume_token(token)
        return [InGrammar(self.grammar, matcher)]


@dataclasses.dataclass(frozen=True)
class _InMarker:
    """The phase of a constrained answer in which a fixed marker, such as `<think>`, is being written.

    `parts` is what remains of the marker, as ids of added tokens and as bytes. `then` holds the phases that follow.
    """

    grammar: Grammar
    parts: tuple[int | bytes, ...]
    then: Sequence["Phase"]

    @functools.cached_property
    def allowed(self) -> Mask:
        vocabulary = _vocabulary(self.grammar.compiler)
        first = self.parts[0]
        tokens = (
            [first] if isinstance(first, int) else vocabulary.starting(first, len(self.parts) == 1)
        )
        return with_bits(vocabulary.nothing, set(tokens).difference(self.grammar.eos_ids), True)

    def after(self, token: int) -> Sequence["Phase"]:
        first, *rest = self.parts
        if isinstance(first, bytes) and (
            left := first[len(_vocabulary(self.grammar.compiler).spelt(token)) :]
        ):
            rest.insert(0, left)
        return [_InMarker(self.grammar, tuple(rest), self.then)] if rest else self.then


@dataclasses.dataclass(frozen=True)
class _InThinking:
    """The phase of a constrained answer in which the model thinks freely, until `closer`, such as `</think>`.

    `begun` is the start of `closer` that has just been written, such as `</th`.
    """

    grammar: Grammar
    closer: bytes
    then: Sequence["Phase"]
    begun: bytes = b""

    @functools.cached_property
    def allowed(self) -> Mask:
        vocabulary = _vocabulary(self.grammar.compiler)
        banned = [*self.grammar.eos_ids, *vocabulary.overrunning(self.begun, self.closer)]
        return with_bits(~vocabulary.nothing, banned, False)

    def after(self, token: int) -> Sequence["Phase"]:
        text = self.begun + _vocabulary(self.grammar.compiler).spelt(token)
        if self.closer in text:
            return self.then
        begun = next(
            text[start:] for start in range(len(text) + 1) if self.closer.startswith(text[start:])
        )
        return [self if begun == self.begun else dataclasses.replace(self, begun=begun)]


Phase = InGrammar | _InMarker | _InThinking


def first_phases(grammar: Grammar, format: ReplyFormat, opening: Opening) -> Sequence[Phase]:
    """Returns the states in which an answer may begin: inside its thinking, inside a marker, or inside the grammar."""

    def marker(text: str, then: Sequence[Phase]) -> Sequence[Phase]:
        parts = split_at_tokens(text, template_of(grammar.compiler.tokenizer).added_tokens)
        spelt = tuple(part if isinstance(part, int) else part.encode() for part in parts)
        return [_InMarker(grammar, spelt, then)] if spelt else then

    answer: Sequence[Phase] = [InGrammar(grammar, grammar.matcher)]
    markup = format.thinking
    if markup is None or opening is Opening.IN_CONTENT:
        return answer
    # gpt-oss must write a header, `content_opener`, before its content. A grammar for tool calls includes that header,
    # but a user's own grammar does not, so it is put in front here.
    if format.constrained is Constrained.CONTENT:
        answer = marker(markup.content_opener, answer)
    thinking = [_InThinking(grammar, markup.closer.encode(), marker(markup.bridge, answer))]
    if opening is Opening.IN_THINKING:
        return thinking
    return (
        [*marker(markup.opener, thinking), *answer]
        if opening is Opening.BEFORE_THINKING
        else answer
    )
