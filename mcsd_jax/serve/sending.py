"""Sends JSON of any size a little at a time, so that neither the event loop nor the engine waits for a large reply."""

import asyncio
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from starlette.types import Send

Item = TypeVar("Item")
Result = TypeVar("Result")

FIRST_BYTE_SECONDS = 1
KEEP_ALIVE_SECONDS = 5
_PIECE_CHARACTERS = 64 << 10
_CHARACTERS_AT_ONCE = 4 << 10
_ITEMS_AT_ONCE = 16
_WORK_SECONDS = 0.002
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclasses.dataclass(frozen=True)
class LazyList(Generic[Item]):
    """A JSON list of `write(item)` for each item.

    Entries are made as they are sent, so a long list takes little memory.
    """

    write: Callable[[Item], Any]
    items: Sequence[Item]


@dataclasses.dataclass(frozen=True)
class EncodedJson:
    """A value that is JSON already. Encoding a large value on another thread keeps that work off the event loop."""

    text: str


class Pacer:
    """Makes one request pause for as long as it has used the CPU.

    Python code on the event loop holds the GIL, so without pauses a large reply would stall the engine's thread.

    Args:
        pause_lock: a lock that all requests share. Their pauses then never overlap, so together the requests hold
            the GIL at most about half the time.
    """

    def __init__(self, pause_lock: asyncio.Lock) -> None:
        self._pause_lock = pause_lock
        self._worked = 0.0

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        if self._worked > _WORK_SECONDS:
            async with self._pause_lock:
                await asyncio.sleep(self._worked)
            self._worked = 0.0
        began = time.thread_time()
        result = work(*arguments)
        self._worked += time.thread_time() - began
        return result


class Sender:
    """Sends one reply with the status 200, as one JSON value or as a stream of events.

    Attributes:
        has_begun: whether the status has been sent.
    """

    def __init__(self, send: Send, pacer: Pacer, *, streams: bool) -> None:
        self._send = send
        self._pacer = pacer
        self._headers = _STREAM_HEADERS if streams else [(b"content-type", b"application/json")]
        self._event_lock = asyncio.Lock()
        self._has_written = False
        self.has_begun = False

    async def whole(self, value: object) -> None:
        rest = await self._write_full_pieces(_encoded(value))
        if not self.has_begun:
            self._headers = [*self._headers, (b"content-length", b"%d" % len(rest))]
        await self._write(rest, is_last=True)

    async def events(
        self, events: Sequence[Mapping[str, object] | str], *, is_last: bool = False
    ) -> None:
        """Sends server-sent events.

        A string is sent as it is, and a mapping as JSON, with any `type` as the event's name.
        """
        async with self._event_lock:
            rest = await self._write_full_pieces(_encoded_events(events))
            if rest or is_last:
                await self._write(rest, is_last=is_last)

    async def keep_alive(self) -> None:
        """Sends SSE comments to keep a quiet stream open, until cancelled.

        The first comment commits the reply to status 200, so it is delayed: an early failure can then send its own
        status.
        """
        await asyncio.sleep(FIRST_BYTE_SECONDS)
        while True:
            async with self._event_lock:
                if not self._has_written:
                    await self._write(": keep-alive\n\n")
                self._has_written = False
            await asyncio.sleep(KEEP_ALIVE_SECONDS)

    async def _write_full_pieces(self, texts: Iterator[str]) -> str:
        """Joins `texts` and sends them in pieces of at least `_PIECE_CHARACTERS`. Returns the unsent remainder."""
        piece = ""
        while text := await self._pacer.run(_next_texts, texts):
            piece += text
            if len(piece) >= _PIECE_CHARACTERS:
                await self._write(piece)
                piece = ""
        return piece

    async def _write(self, text: str, *, is_last: bool = False) -> None:
        if not self.has_begun:
            self.has_begun = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": self._headers}
            )
        self._has_written = True
        await self._send(
            {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        )


def _next_texts(texts: Iterator[str]) -> str:
    """Joins the next few thousand characters of `texts`, or all that is left, as one short unit of work."""
    joined = ""
    for text in texts:
        joined += text
        if len(joined) >= _CHARACTERS_AT_ONCE:
            break
    return joined


def _encoded_events(events: Sequence[Mapping[str, object] | str]) -> Iterator[str]:
    for event in events:
        if isinstance(event, str):
            yield f"data: {event}"
        else:
            yield f"event: {event['type']}\ndata: " if "type" in event else "data: "
            yield from _encoded(event)
        yield "\n\n"


def _encoded(value: object) -> Iterator[str]:
    """Yields a value's JSON in short strings, so that the caller can pause between them.

    A `LazyList` is found only inside dictionaries and lists of dictionaries.
    """
    if isinstance(value, EncodedJson):
        yield value.text
    elif isinstance(value, LazyList):
        yield "["
        for start in range(0, len(value.items), _ITEMS_AT_ONCE):
            written = list(map(value.write, value.items[start : start + _ITEMS_AT_ONCE]))
            separator = ", " if start else ""
            yield separator + json.dumps(written)[1:-1]
        yield "]"
    elif isinstance(value, dict) and value:
        for index, (name, each) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(name)}: "
            yield from _encoded(each)
        yield "}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, each in enumerate(value):
            yield ", " if index else "["
            yield from _encoded(each)
        yield "]"
    else:
        yield json.dumps(value)
