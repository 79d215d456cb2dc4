"""Looks for stop strings in a text that arrives in pieces."""

import bisect
from collections.abc import Iterable


class StopFinder:
    """Finds stop strings in streamed text. It buffers only the text's end, while that could begin a stop string.

    Attributes:
        found: whether a stop string is complete. The text that is held then begins with it.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self.found = False
        self._stops = sorted(stops)
        self._first_letters = {stop[0] for stop in self._stops}
        self._held = ""
        self._places: list[int] = []

    @property
    def start(self) -> int | None:
        """The offset in the whole answer of the first buffered character, or None if nothing is buffered."""
        return self._places[0] if self._places else None

    def read(self, piece: str, places: Iterable[int]) -> str:
        """Reads more text, and returns the part that is now certain to come before any stop string.

        `places` gives each character's offset in the whole answer.
        """
        if not self._held and self._first_letters.isdisjoint(piece):
            return piece
        text = self._held + piece
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self.found = bool(starts)
        end = min(starts) if starts else self._possible_start(text)
        self._held = text[end:]
        self._places += places
        del self._places[:end]
        return text[:end]

    def release(self) -> str:
        """Empties the buffer and returns its text, once no more text can come to complete a stop string."""
        held = self._held
        self._held = ""
        self._places = []
        return held

    def _possible_start(self, text: str) -> int:
        for start, letter in enumerate(text):
            if letter in self._first_letters:
                # The stop strings are sorted, so only the first that sorts at or after this suffix can begin with it.
                index = bisect.bisect_left(self._stops, text[start:])
                if index < len(self._stops) and self._stops[index].startswith(text[start:]):
                    return start
        return len(text)
