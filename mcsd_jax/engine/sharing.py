"""Which of a text's beginnings may save another request's prefill.

Reuse shows in `cached_tokens` and in timing. If any shared beginning were reused, a client could guess the next token
of another's text, see whether one more token was saved, and so spell the text out. So texts of different owners share
a beginning only up to a *break* that both have. Breaks lie at the ends of messages and sentences, and not at fixed
positions, so no padding can move one into the middle of a secret.

A cached text's own end is no exception. Otherwise a client could leave one text in the cache for each guess, and see
which of them another's request goes on from.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from mcsd_jax.core.prompts import Message, is_conversation
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.engine.task import Task
from mcsd_jax.system.errors import InputError
from mcsd_jax.text.chat import Chat
from mcsd_jax.text.transcript import Spelling

Text = Int[np.ndarray, "length"]

# Another client could guess a short sentence whole, and confirm it by a cache hit. So sharing may end at a sentence's
# end only this many tokens after the last such point.
_MIN_BREAK_GAP = 32
# A sentence of more tokens may break between words, and a word of more tokens anywhere.
_MAX_UNBROKEN = 64
_FULL_STOPS = (b".", b"!", b"?")
# These marks end a sentence even with no space after them.
_SENTENCE_ENDS = tuple(each.encode() for each in "\n\u3002\uff01\uff1f")
_NEXT_TURN = ({"role": "assistant", "content": "a"}, {"role": "user", "content": "b"})


def shared_length(first: Text, second: Text) -> int:
    """Returns the length of the prefix that two texts have in common."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Says which other texts may reuse one text's KV cache, and up to where.

    Attributes:
        key: the request's `prompt_cache_key`. Texts with different keys share nothing.
        owner: texts with equal owners share any beginning.
        breaks: for each break, in order, the number of tokens before it and their digest.
        forks: the lengths at which a chat's next turn is expected to part from the text. Caches that cannot be cut
            short are kept at each of them.
    """

    key: str | None = None
    owner: Hashable = None
    breaks: Mapping[int, bytes] = dataclasses.field(default_factory=dict)
    forks: tuple[int, ...] = ()

    def usable(self, other: "Sharing", shared: int) -> int:
        """Returns how many tokens one text may take from the other, if their first `shared` tokens are equal."""
        if self.key != other.key:
            return 0
        if self.owner == other.owner:
            return shared
        return max(
            (length for length in self.breaks if length <= shared and length in other.breaks),
            default=0,
        )

    def cut(self, length: int) -> "Sharing":
        """Returns the `Sharing` of the text's first `length` tokens. The cut itself does not count as a break."""
        breaks = {place: digest for place, digest in self.breaks.items() if place <= length}
        return dataclasses.replace(
            self, breaks=breaks, forks=tuple(fork for fork in self.forks if fork < length)
        )


ONE_USER = Sharing()


class SharingRules:
    """Finds where other clients may stop sharing a text (its breaks), and where a chat's next turn may branch off (its
    forks).

    It serves one tokenizer and its chat template.
    """

    def __init__(self, resolver: Resolver, spelling: Spelling) -> None:
        self._tokenizer = resolver.tokenizer
        self._end_tokens = frozenset(resolver.eos_ids)
        self._spelling = spelling
        self._latest: tuple[Task, Sharing] | None = None

    def for_prompt(self, task: Task, owner: Hashable, *, needs_forks: bool) -> Sharing:
        key = task.request.prompt_cache_key
        if self._latest is not None:  # The samples of one prompt come one after another.
            earlier, sharing = self._latest
            if (
                earlier.tokens is task.tokens
                and earlier.request is task.request
                and sharing.owner == owner
            ):
                return sharing
        breaks = {} if owner is None else self._breaks(task.tokens, len(task.tokens))
        forks = self._forks(task) if needs_forks else set()
        if owner is not None:  # The next turn will have another owner, which can use only a break.
            forks = {max((place for place in breaks if place <= fork), default=0) for fork in forks}
        sharing = Sharing(key, owner, breaks, tuple(sorted(forks - {0})))
        self._latest = task, sharing
        return sharing

    def with_answer(self, sharing: Sharing, text: Sequence[int], prompt_length: int) -> Sharing:
        """Returns the `Sharing` of a prompt followed by its answer, given that of the prompt."""
        if sharing.owner is None:
            return sharing
        return dataclasses.replace(sharing, breaks=self._breaks(text, prompt_length))

    def _breaks(self, tokens: Sequence[int], prompt_length: int) -> dict[int, bytes]:
        text = np.array(tokens, np.int32)
        places = {
            *self._breaks_inside(tokens, self._answer_starts(text)),
            prompt_length,
            len(tokens),
        }
        digest = hashlib.sha256()
        breaks = {}
        for start, end in itertools.pairwise([0, *sorted(places)]):
            digest.update(text[start:end].tobytes())
            breaks[end] = digest.digest()
        return breaks

    def _breaks_inside(
        self, tokens: Sequence[int], answer_starts: Collection[int]
    ) -> Iterator[int]:
        """Yields the points inside a text up to which it may be shared, such as the ends of messages and sentences.

        They depend only on the tokens before them, so texts that begin alike have the same ones.
        """
        pieces = [self._spelling.of(token, False) for token in tokens]
        last_break = 0
        sentence_start = 0
        word_start = 0
        for place, (before, after) in enumerate(itertools.pairwise(pieces), 1):
            ends_word = after[:1].isspace() or before[-1:].isspace()
            ends_sentence = before.endswith(_SENTENCE_ENDS) or (
                ends_word and before.endswith(_FULL_STOPS)
            )
            if (
                tokens[place - 1] in self._end_tokens
                or tokens[place] in self._end_tokens
                or place in answer_starts
            ):
                is_break = True
            elif ends_sentence:
                is_break = place - last_break >= _MIN_BREAK_GAP
            else:
                is_break = place - (sentence_start if ends_word else word_start) >= _MAX_UNBROKEN
            if is_break:
                yield place
                last_break = place
            if is_break or ends_sentence:
                sentence_start = place
            if is_break or ends_sentence or ends_word:
                word_start = place

    def _forks(self, task: Task) -> set[int]:
        """Returns the lengths at which a chat's next prompt is expected to branch off from this one.

        Many templates rewrite an earlier answer without its thinking, so the next prompt differs from where that
        answer starts. After a tool's reply that is the latest answer. After the user's next message it may be an
        earlier one, which only rendering the template shows.
        """
        text = np.array(task.tokens, np.int32)
        forks = {max(self._answer_starts(text), default=0)}
        if is_conversation(task.prompt):
            # The template may allow no such turn after these messages.
            with contextlib.suppress(InputError):
                messages: list[Message] = [*task.prompt, *_NEXT_TURN]
                next_turn = task.chat.encode(messages)
                forks.add(shared_length(text, np.array(next_turn)))
        return forks

    def _answer_starts(self, text: Text) -> set[int]:
        """Returns the places where an assistant's turn starts, also in a text that the client has templated."""
        opening = self._answer_opening
        if not 0 < len(opening) <= len(text):
            return set()
        windows = np.lib.stride_tricks.sliding_window_view(text, len(opening))
        return set((np.flatnonzero((windows == opening).all(axis=1)) + len(opening)).tolist())

    @functools.cached_property
    def _answer_opening(self) -> Text:
        """The tokens that the template puts between a user's message and an earlier answer, if there are any."""
        chat = Chat(self._tokenizer)
        nothing = np.zeros(0, np.int32)
        try:
            first, second = (
                np.array(chat.encode([{"role": "user", "content": each}])) for each in "xy"
            )
            next_turn = np.array(chat.encode([{"role": "user", "content": "x"}, *_NEXT_TURN]))
        except InputError:
            return nothing
        message_end = len(first) - shared_length(first[::-1], second[::-1])
        opening = first[message_end : shared_length(first, next_turn)]
        # If the template opens an answer with mere white space, every word would look like the start of an answer.
        return (
            opening
            if any(self._spelling.of(token, False).strip() for token in opening.tolist())
            else nothing
        )
