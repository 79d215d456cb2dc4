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

# A client could guess another's short sentence whole, and confirm the guess by a cache hit. So a shared prefix may stop
# at a sentence's end only if that is at least this many tokens after the previous place where it may stop.
_MIN_BREAK_GAP = 32
# So that long unpunctuated text can be shared too, a shared prefix may stop between words once a sentence has this many
# tokens, and anywhere once a word has.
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
        owner: who sent the text; on a server, one HTTP request. Texts with equal owners may share any prefix.
        breaks: the points, such as the ends of messages, up to which other owners may share the text. Each maps the
            number of tokens before it to their digest, in order.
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
        """Returns the `Sharing` of the text's first `length` tokens.

        The cut does not become a break (a point up to which other clients may share the text).
        """
        breaks = {place: digest for place, digest in self.breaks.items() if place <= length}
        return dataclasses.replace(
            self, breaks=breaks, forks=tuple(fork for fork in self.forks if fork < length)
        )


ONE_USER = Sharing()


class SharingRules:
    """Works out each text's `Sharing`, for one tokenizer and its chat template.

    That means finding the text's breaks (the points up to which other clients may reuse its KV cache) and its forks
    (the points where a chat's next turn may branch off).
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
        # Each request has its own owner, so the next turn may reuse this text only up to a break, such as a message's
        # end. Each fork therefore moves back to the break before it.
        if owner is not None:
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

        Many templates rewrite an earlier answer without its thinking, so the next prompt branches off where that
        answer starts. If a tool's result comes next, the rewritten answer is the latest one. If a user's message comes
        next, it may be an earlier answer, so the template is rendered with a dummy turn to find out.
        """
        text = np.array(task.tokens, np.int32)
        forks = {max(self._answer_starts(text), default=0)}
        if is_conversation(task.prompt):
            # The template may refuse the dummy turn after these messages, and then no branch point is added.
            with contextlib.suppress(InputError):
                messages: list[Message] = [*task.prompt, *_NEXT_TURN]
                next_turn = task.chat.encode(messages)
                forks.add(shared_length(text, np.array(next_turn)))
        return forks

    def _answer_starts(self, text: Text) -> set[int]:
        """Returns the token positions at which an assistant's turn starts.

        They are found from the tokens, so this also works if the client applied the chat template itself.
        """
        opening = self._answer_opening
        if not 0 < len(opening) <= len(text):
            return set()
        windows = np.lib.stride_tricks.sliding_window_view(text, len(opening))
        return set((np.flatnonzero((windows == opening).all(axis=1)) + len(opening)).tolist())

    @functools.cached_property
    def _answer_opening(self) -> Text:
        """The tokens that the chat template puts between a user's message and the assistant's reply, or none.

        They mark where each answer starts in a tokenised chat.
        """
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
