"""Limited resources of the server, such as the places in its queue, and what each request holds of them."""

import contextlib
from collections.abc import Iterator

from mcsd_jax.serve.errors import ApiError


class Capacity:
    """A counting semaphore that never waits, for a limited resource such as the places in the server's queue.

    Only the event loop may use it.

    A request that finds too little left gets status 429 with `message`.
    """

    def __init__(self, total: int, message: str) -> None:
        self.total = total
        self.free = total
        self.message = message

    @contextlib.contextmanager
    def share(self, count: int) -> Iterator["Share"]:
        share = Share(self)
        share.resize(count)
        try:
            yield share
        finally:
            share.resize(0)


class Share:
    """The units of a limited resource (a `Capacity`) that one request holds."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._count = 0

    def resize(self, count: int) -> None:
        if count - self._count > self._capacity.free:
            raise ApiError(429, self._capacity.message, "rate_limit_exceeded")
        self._capacity.free -= count - self._count
        self._count = count

    def shrink(self) -> None:
        """Gives back one unit, as when one of a request's answers ends. The last is held until the request ends."""
        if self._count > 1:
            self.resize(self._count - 1)
