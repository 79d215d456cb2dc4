"""Follows one answer through its grammar, along every path of the trees that are drafted for it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import llguidance
import numpy as np
from jaxtyping import UInt32

from mcsd_jax.text.grammars import Grammar


@dataclasses.dataclass
class _Node:
    """A text that obeys the grammar so far, with the continuations that have been tried.

    Attributes:
        is_thinking: whether the text is inside a thinking block, which the grammar does not cover.
        may_think: whether the next token may open one.
    """

    grammar: Grammar
    matcher: llguidance.LLMatcher
    is_thinking: bool = False
    may_think: bool = False
    children: dict[int, "_Node"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def allowed(self) -> UInt32[np.ndarray, "words"] | None:
        """A bit for each token that may follow, or None if the parser has run into one of its limits."""
        compiler, ends = self.grammar.compiler, set(self.grammar.eos_ids)
        words, parsers_ends = np.frombuffer(self.matcher.compute_bitmask(), np.uint32), compiler.vocabulary.eos_tokens
        if self.matcher.is_error():
            return None
        if self.is_thinking:
            return _with_bits(np.full_like(words, 2**32 - 1), dict.fromkeys(ends, False))
        changes = dict.fromkeys(ends.difference(parsers_ends), self.matcher.is_accepting())
        changes |= {token: False for token in parsers_ends if token not in ends}
        if self.may_think and compiler.thinking_marks:
            changes[compiler.thinking_marks[0]] = True
        return _with_bits(words.copy(), changes)

    def allows(self, token: int) -> bool:
        words = self.allowed
        return words is not None and 0 <= token < 32 * len(words) and bool(words[token // 32] >> token % 32 & 1)

    def after(self, token: int) -> "_Node | None":
        """Returns the text with one more token, or None if that token is illegal or ends the answer."""
        # An illegal token would break a matcher for good, so the mask is asked first.
        if token not in self.children and self.allows(token) and token not in self.grammar.eos_ids:
            opening, closing = self.grammar.compiler.thinking_marks or (None, None)
            if self.is_thinking or (self.may_think and token == opening):
                self.children[token] = _Node(self.grammar, self.matcher, is_thinking=token != closing)
            else:
                self.children[token] = _Node(self.grammar, self.matcher.deep_copy())
                self.children[token].matcher.consume_token(token)
        return self.children.get(token)


class Progress:
    """How far one answer has come through its grammar. It is the `Constraint` that a round's nodes ask.

    Args:
        may_think: whether the answer may begin with a thinking block. If the prompt leaves one open, the answer
            is inside it in any case. The grammar begins at the token that follows the block.
    """

    def __init__(self, grammar: Grammar, prompt: Sequence[int], *, may_think: bool) -> None:
        opening, _ = marks = grammar.compiler.thinking_marks or (None, None)
        # A template opens the block at the prompt's very end. An earlier mark is part of someone's message.
        is_open = [token for token in prompt[-3:] if token in marks][-1:] == [opening]
        self._root = _Node(grammar, grammar.matcher.deep_copy(), is_thinking=is_open, may_think=may_think)
        self.length = 0

    def allowed(self, path: tuple[int, ...]) -> UInt32[np.ndarray, "words"] | None:
        return None if (node := self._at(path)) is None else node.allowed

    def forced(self, path: tuple[int, ...]) -> Sequence[int]:
        node = self._at(path)
        if node is None or node.allowed is None or node.is_thinking or node.may_think:
            return []
        return node.matcher.compute_ff_tokens()

    def advance(self, tokens: Sequence[int]) -> int:
        """Takes the answer's new tokens, and returns how many of them come before one that breaks the grammar."""
        for count, token in enumerate(tokens):
            if not self._root.allows(token):
                return count
            self._root, self.length = self._root.after(token) or self._root, self.length + 1
        return len(tokens)

    def _at(self, path: tuple[int, ...]) -> _Node | None:
        node: _Node | None = self._root
        for token in path:
            node = node and node.after(token)
        return node


def _with_bits(words: UInt32[np.ndarray, "words"], bits: Mapping[int, bool]) -> UInt32[np.ndarray, "words"]:
    for token, is_set in bits.items():
        words[token // 32] = int(words[token // 32]) & ~(1 << token % 32) | is_set << token % 32
    return words
