"""One answer's tokens as text and as a reply, up to its first stop string."""

import collections
from collections.abc import Sequence

from mcsd_jax.text.markup import CHANNELS, HEADER_END, HEADER_START, MESSAGE_ENDS
from mcsd_jax.text.parsers import parser_for
from mcsd_jax.text.reply import Content, Opening, Part, Reply, ReplyFormat
from mcsd_jax.text.stops import StopFinder
from mcsd_jax.text.transcript import Spelling, Transcript


class AnswerText:
    """Detokenises an answer a token at a time, and splits it into thinking, content and tool calls.

    A stop string is sought in the content alone, so one inside the thinking or a tool call does not end the answer. The
    exception is a stop string that contains an added token or a tag such as `</think>`, which is sought in the whole
    text.
    """

    def __init__(
        self,
        spelling: Spelling,
        prompt: Sequence[int],
        format: ReplyFormat,
        opening: Opening,
        stop: Sequence[str] = (),
        *,
        skip_special: bool = True,
    ) -> None:
        in_content = [each for each in stop if _is_for_content(each, format, spelling)]
        anywhere = [each for each in stop if each not in in_content]
        self._transcript = Transcript(spelling, prompt, anywhere, skip_special=skip_special)
        self._finder = StopFinder(in_content) if in_content else None
        self._parser = parser_for(format, opening)
        self._spelling = spelling
        self._markers = format.markers if skip_special else []
        self._has_headers = format.thinking is CHANNELS
        self._is_in_header = False
        self._hidden: collections.deque[tuple[str, int]] = collections.deque()
        self._untaken: collections.deque[tuple[str, int]] = collections.deque()
        # This maps each character that the parser has read to its offset in the visible text. The offsets differ, since
        # the parser also reads special tokens, such as `<think>`, that the visible text leaves out.
        self._places: list[int] = []
        self._parsed = 0
        self._taken = 0
        self._parts: list[Part] = []
        self._parts_taken = 0
        self._cut: int | None = None
        self._is_closed = False

    @property
    def tokens(self) -> int:
        """How many tokens have been added. Those after the one that completes a stop string are ignored."""
        return self._transcript.tokens

    @property
    def text(self) -> str:
        return self._transcript.text[: self._cut]

    @property
    def reply(self) -> Reply:
        return Reply.of(self._parts)

    @property
    def stopped(self) -> bool:
        return self._transcript.stopped or self._cut is not None

    def add(self, token: int, *, is_end: bool = False) -> None:
        if self.stopped:
            return
        shown_as = self._hide(token) if self._markers else None
        self._transcript.add(token, is_end=is_end, shown_as=shown_as)
        self._parse()

    def close(self) -> None:
        """Ends the answer, and releases any text that was held back as the possible start of a tag or a stop string."""
        if self._cut is None and not self._is_closed:
            self._transcript.close()
            self._parse(ended=True)
            self._release_content()
        self._is_closed = True

    def take(self) -> tuple[list[tuple[str, int]], Reply]:
        """Returns what is new since the last `take`.

        That is the pieces of raw text, each with the index of its last token, and a `Reply` with the newly parsed
        thinking, content and tool calls.
        """
        pieces = []
        settled = self._settled()
        while self._taken < settled:
            piece, token = self._untaken.popleft()
            if rest := piece[settled - self._taken :]:
                piece = piece[: settled - self._taken]
                self._untaken.appendleft((rest, token))
            self._taken += len(piece)
            pieces.append((piece, token))
        new = Reply.of(self._parts[self._parts_taken :])
        self._parts_taken = len(self._parts)
        return pieces, new

    def _hide(self, token: int) -> str | None:
        """Saves a special token such as `<think>` for the parser, which needs it though the visible text omits it.

        Returns the text to show in the token's place, or None for the token's usual text.

        The plain words in gpt-oss's message headers are hidden too, or the text would show `assistantfinal`.
        """
        name = self._spelling.of(token, False).decode(errors="replace")
        is_marker = not self._spelling.of(token, True) and any(
            name in marker for marker in self._markers
        )
        if not is_marker and not self._is_in_header:
            return None
        self._hidden.append((name, self.tokens))
        if not self._has_headers:
            return None
        self._is_in_header = not is_marker or name not in (HEADER_END, *MESSAGE_ENDS)
        return "\n\n" if is_marker and HEADER_START.startswith(name) else ""

    def _settled(self) -> int:
        """Returns how much of the text is sure to come before any stop string."""
        if self._cut is not None:
            return self._cut
        if self._finder is None or self._is_closed:
            return self._parsed
        if self._finder.start is not None:
            return self._finder.start
        return (
            self._places[self._parser.settled]
            if self._parser.settled < len(self._places)
            else self._parsed
        )

    def _parse(self, *, ended: bool = False) -> None:
        text = ""
        for piece, token in self._transcript.take():
            text += self._hidden_before(token) + piece
            self._untaken.append((piece, token))
            self._places += range(self._parsed, self._parsed + len(piece))
            self._parsed += len(piece)
        if not self._transcript.holds_text:
            text += self._hidden_before(self.tokens)
        for part in self._parser.read(text, ended=ended):
            if self._cut is None:
                self._add_part(part)

    def _hidden_before(self, token: int) -> str:
        """Takes the saved special tokens that come before the index `token`, and returns their text for the parser."""
        text = ""
        while self._hidden and self._hidden[0][1] < token:
            text += self._hidden.popleft()[0]
        self._places += [self._parsed] * len(text)
        return text

    def _add_part(self, part: Part) -> None:
        if self._finder is None or not isinstance(part, Content):
            self._release_content()
            self._parts.append(part)
            return
        certain = self._finder.read(
            part.text, self._places[part.start : part.start + len(part.text)]
        )
        self._parts.append(Content(certain, part.start))
        if self._finder.found:
            self._cut = self._finder.start

    def _release_content(self) -> None:
        """Passes on the content that was held back because it might have begun a stop string."""
        if self._finder and self._cut is None and (held := self._finder.release()):
            self._parts.append(Content(held, self._parser.settled))


def _is_for_content(stop: str, format: ReplyFormat, spelling: Spelling) -> bool:
    """Whether a stop string is sought only in the content, and not in the thinking and the tool calls too."""
    if format.thinking is None and format.calls is None:
        return False  # The whole text is content.
    return not spelling.added_tokens_in(stop) and not any(
        each in stop for each in format.delimiters
    )
