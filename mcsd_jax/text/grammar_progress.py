"""Follows one answer through its grammar, along every path of the trees that are drafted for it."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from mcsd_jax.text.grammar_phases import InGrammar, Mask, Phase, first_phases, with_bits
from mcsd_jax.text.grammars import Grammar
from mcsd_jax.text.reply import Opening, ReplyFormat


@dataclasses.dataclass
class _Node:
    """A node in a trie of an answer's possible continuations, all of which obey the grammar so far.

    Attributes:
        phases: each `Phase` (marker, thinking or grammar) that the text may be in. There can be several: `<` may begin
            the grammar's own text, or the marker `<think>`.
        tokens_owed: how many more tokens `min_new_tokens` asks for.
    """

    phases: Sequence[Phase]
    eos_ids: tuple[int, ...]
    tokens_owed: int
    children: dict[int, "_Node"] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def allowed(self) -> Mask | None:
        """The bitmask of legal next tokens, or None if llguidance has exceeded a limit, such as on CPU time."""
        phase_masks = [phase.allowed for phase in self.phases]
        masks = [mask for mask in phase_masks if mask is not None]
        if len(masks) < len(self.phases):
            return None
        words = functools.reduce(np.bitwise_or, masks)
        if self.tokens_owed <= 0:
            return words
        without_ends = with_bits(words, self.eos_ids, False)
        # If the grammar allows nothing but an end token, the answer may end before `min_new_tokens`.
        return without_ends if without_ends.any() else words

    def allows(self, token: int) -> bool:
        return _has_bit(self.allowed, token)

    def after(self, token: int) -> "_Node | None":
        """Returns the child node for `token`, or None if that token is illegal or ends the answer."""
        # An illegal token would put llguidance's matcher in a permanent error state, so the mask is checked first.
        if token not in self.children and self.allows(token) and token not in self.eos_ids:
            phases = [
                new
                for phase in self.phases
                if _has_bit(phase.allowed, token)
                for new in phase.after(token)
            ]
            self.children[token] = _Node(phases, self.eos_ids, self.tokens_owed - 1)
        return self.children.get(token)


class Progress:
    """Tracks one answer's position in its grammar, and gives the legal tokens at each node of a draft tree.

    It implements `Constraint`. The grammar applies only after any thinking: `format` gives the thinking's tags, and
    `opening` says whether the prompt has already opened or closed it.
    """

    def __init__(
        self, grammar: Grammar, format: ReplyFormat, opening: Opening, *, min_tokens: int = 0
    ) -> None:
        self._root = _Node(first_phases(grammar, format, opening), grammar.eos_ids, min_tokens)
        self.length = 0

    def allowed(self, path: tuple[int, ...]) -> Mask | None:
        node = self._at(path)
        return None if node is None else node.allowed

    def allows(self, path: tuple[int, ...], token: int) -> bool:
        node = self._at(path)
        return node is not None and node.allows(token)

    def forced(self, path: tuple[int, ...]) -> Sequence[int]:
        node = self._at(path)
        if (
            node is None
            or node.allowed is None
            or len(node.phases) > 1
            or not isinstance(node.phases[0], InGrammar)
        ):
            return []
        return node.phases[0].matcher.compute_ff_tokens()

    def advance(self, tokens: Sequence[int]) -> int:
        """Takes the answer's new tokens, and returns how many of them come before one that breaks the grammar."""
        for count, token in enumerate(tokens):
            if not self._root.allows(token):
                return count
            self._root = self._root.after(token) or self._root
            self.length += 1
        return len(tokens)

    def _at(self, path: tuple[int, ...]) -> _Node | None:
        node: _Node | None = self._root
        for token in path:
            node = node and node.after(token)
        return node


def _has_bit(words: Mask | None, token: int) -> bool:
    return (
        words is not None
        and 0 <= token < 32 * len(words)
        and bool(words[token // 32] >> token % 32 & 1)
    )
