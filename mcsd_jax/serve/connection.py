"""HTTP connections that drop a silent client, which uvicorn alone would keep for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

SILENCE_SECONDS = 30
_SHUTDOWN_SECONDS = 5


class Connection(H11Protocol):
    """Drops a client that takes `SILENCE_SECONDS` to send a request's headers, or to read one piece of a reply.

    Once the server is shutting down, the client may keep it waiting for only `_SHUTDOWN_SECONDS` in all.
    """

    _headers_timer: asyncio.TimerHandle | None = None
    _reading_timer: asyncio.TimerHandle | None = None
    _shutdown_seconds_left: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # With this limit, any unsent byte calls `pause_writing`, which starts the timer for a slow reader. Otherwise a
        # client that never reads a reply's last bytes could keep the connection from closing.
        transport.set_write_buffer_limits(high=0)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in self._headers_timer, self._reading_timer:
            if timer is not None:
                timer.cancel()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading_timer is not None:
            if self._shutdown_seconds_left is not None:
                self._shutdown_seconds_left = self._reading_timer.when() - self.loop.time()
            self._reading_timer.cancel()
            self._reading_timer = None

    def shutdown(self) -> None:
        self._shutdown_seconds_left = _SHUTDOWN_SECONDS
        if self._reading_timer is not None:
            self._reading_timer.cancel()
            self._await_reading()
        super().shutdown()

    def _await_reading(self) -> None:
        seconds = (
            SILENCE_SECONDS if self._shutdown_seconds_left is None else self._shutdown_seconds_left
        )
        self._reading_timer = self.loop.call_later(seconds, self.transport.abort)

    def _await_headers(self) -> None:
        if self._headers_timer is not None:
            self._headers_timer.cancel()
        self._headers_timer = self.loop.call_later(SILENCE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
