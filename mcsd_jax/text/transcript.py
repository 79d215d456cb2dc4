"""Detokenises an answer one token at a time, up to its first stop string."""

import codecs
import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence

from mcsd_jax.loading.tokenizers import Tokenizer
from mcsd_jax.text.stops import StopFinder

# These tables undo GPT-2's byte-level encoding, in which a token's string shows each printable byte as itself, and the
# other bytes as characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_VISIBLE)))
}


class Spelling:
    """Looks up the bytes that each token adds to a text, as `of(token, skip_special)`.

    The tokenizer's own `decode` is not enough. It drops the first token's leading space, and one invalid byte makes
    it lose the valid characters beside that byte.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self.of = functools.cache(self._of)

    def of_many(self, tokens: Iterable[int]) -> dict[int, bytes]:
        """Returns each token's bytes, special tokens included, quickly enough for a whole vocabulary."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return {token: self._of(token, False) for token in tokens}
        # The backend is called directly, since `transformers`' `decode` spends most of its time checking arguments.
        decode = functools.partial(
            self._tokenizer.backend_tokenizer.decode, skip_special_tokens=False
        )
        prefix = decode(self._before)
        return {
            token: self._bytes(token, decode([*self._before, token]).removeprefix(prefix))
            for token in tokens
        }

    def added_tokens_in(self, text: str) -> frozenset[str]:
        """Returns the added tokens that occur in `text`, as strings, apart from those that are only white space."""
        return frozenset(
            name for first in set(text) for name in self._added.get(first, ()) if name in text
        )

    @functools.cached_property
    def _added(self) -> dict[str, list[str]]:
        """The added tokens, indexed by first character for a quick search, since some tokenizers have thousands."""
        added = collections.defaultdict(list)
        for name in filter(str.strip, self._tokenizer.get_added_vocab()):
            added[name[0]].append(name)
        return added

    def _of(self, token: int, skip_special: bool) -> bytes:
        decode = functools.partial(
            self._tokenizer.decode,
            skip_special_tokens=skip_special,
            clean_up_tokenization_spaces=False,
        )
        return self._bytes(token, decode([*self._before, token]).removeprefix(decode(self._before)))

    def _bytes(self, token: int, text: str) -> bytes:
        """Returns the bytes of a token that decodes to `text`."""
        if "\ufffd" in text:  # The token holds only part of a character.
            name = self._tokenizer.convert_ids_to_tokens(token)
            if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTES.keys():
                return bytes(_BYTES[letter] for letter in name)
        return text.encode()


class Transcript:
    """Detokenises an answer a token at a time, and cuts its text at the first stop string.

    Attributes:
        tokens: how many tokens have been added. Those after the one that completes a stop string are ignored.
    """

    def __init__(
        self,
        spelling: Spelling,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        *,
        skip_special: bool = True,
    ) -> None:
        self.tokens = 0
        self._spelling = spelling
        self._skip_special = skip_special
        # A stop string such as `<|im_end|>` must match even though the text leaves that special token out. So stop
        # strings are grouped by the added tokens in them, and each group's finder is shown those tokens.
        by_tokens = collections.defaultdict(list)
        for each in stop:
            by_tokens[spelling.added_tokens_in(each)].append(each)
        self._finders = {names: StopFinder(strings) for names, strings in by_tokens.items()}
        self._pieces: list[str] = []
        self._untaken: collections.deque[tuple[str, int]] = collections.deque()
        self._length = 0
        self._taken = 0
        self._cut: int | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # The prompt may end in the middle of a character, which the answer then completes.
        self._decoder.decode(b"".join(spelling.of(token, False) for token in prompt[-3:]))

    @property
    def text(self) -> str:
        return "".join(self._pieces)[: self._cut]

    @property
    def stopped(self) -> bool:
        return self._cut is not None

    @property
    def holds_text(self) -> bool:
        """Whether there is text that `take` has not yielded."""
        return bool(self._untaken)

    def add(self, token: int, *, is_end: bool = False, shown_as: str | None = None) -> None:
        """Adds the next token. An end token is treated as a special token, and never completes a stop string.

        Args:
            shown_as: text to append in place of the token's own text.
        """
        if self.stopped:
            return
        self.tokens += 1
        spelt = (
            b"" if is_end and self._skip_special else self._spelling.of(token, self._skip_special)
        )
        is_hidden = not spelt or shown_as is not None
        piece = self._decoder.decode(spelt if shown_as is None else shown_as.encode())
        if self._finders and not is_end:
            self._seek_stops(
                piece, self._spelling.of(token, False).decode(errors="replace") if is_hidden else ""
            )
        self._append(piece)

    def close(self) -> None:
        """Ends the answer, and releases any text that was held back. An incomplete character becomes U+FFFD."""
        self._finders = {}
        if self.tokens:
            self._append(self._decoder.decode(b"", final=True))

    def take(self) -> Iterator[tuple[str, int]]:
        """Yields each new piece of text with the index of its last token. Text that may begin a stop string waits."""
        held = [finder.start for finder in self._finders.values() if finder.start is not None]
        settled = min(held, default=self._length) if self._cut is None else self._cut
        while self._taken < settled:
            piece, token = self._untaken.popleft()
            rest = piece[settled - self._taken :]
            piece = piece[: settled - self._taken]
            if rest:
                self._untaken.appendleft((rest, token))
            self._taken += len(piece)
            yield piece, token

    def _seek_stops(self, piece: str, hidden: str) -> None:
        for names, finder in self._finders.items():
            if hidden in names:
                finder.read(hidden, [self._length] * len(hidden))
            else:
                finder.read(piece, range(self._length, self._length + len(piece)))
            if finder.found and finder.start is not None:
                self._cut = finder.start if self._cut is None else min(self._cut, finder.start)

    def _append(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            self._untaken.append((piece, self.tokens - 1))
            self._length += len(piece)
