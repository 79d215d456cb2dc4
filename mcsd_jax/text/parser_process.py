"""A child process that runs llguidance, under limits on its time and memory.

llguidance cannot be interrupted, and some grammars overflow its stack, fill the memory or never finish. In a process of
its own, such a grammar ends only that process.
"""

import contextlib
import contextvars
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_PROGRAM = Path(__file__).with_name("parser_child.py")
_POLL_SECONDS = 0.01
_NICENESS = 15

# To be able to cancel a request's grammar work, a thread sets this variable to an event. Once that event is set, the
# thread's waits for a child process raise `AbandonedError`.
ABANDONED: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "abandoned", default=None
)


class Limits(NamedTuple):
    """Limits on a child process: the CPU time of one command, and the growth of its memory since it started."""

    seconds: float
    megabytes: int


class RefusedError(Exception):
    """llguidance has refused a command's input, for the reason in the message. The process goes on."""


class ProcessEndedError(Exception):
    """The process has crashed, or has been ended for passing a limit."""


class AbandonedError(Exception):
    """The request was cancelled while it waited for work on its grammar."""


def check_wanted() -> None:
    """Raises `AbandonedError` if the request that this thread is working for has been cancelled."""
    abandoned = ABANDONED.get()
    if abandoned is not None and abandoned.is_set():
        raise AbandonedError


class ParserProcess:
    """A handle to a child process that runs llguidance, through the methods of `parser_child.Parser`.

    The process ends when this object is dropped.

    Attributes:
        cpu_seconds: the CPU time that the process had used when it last replied.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._history: list[tuple[Limits, str, tuple[Any, ...]]] = []
        self.cpu_seconds = 0.0
        try:
            self._process = psutil.Process(connection.recv())
            self._first_bytes = self._process.memory_info().rss
        except (EOFError, OSError, psutil.Error):
            raise ProcessEndedError from None

    @classmethod
    def start(cls) -> "ParserProcess":
        connection, theirs = _socket_pair()
        is_shared = hasattr(theirs, "share")  # Windows cannot pass a socket as standard input.
        # On Windows a virtual environment's Python is a launcher, and the socket must go to the interpreter itself.
        python = getattr(sys, "_base_executable", sys.executable) if is_shared else sys.executable
        search_path = os.pathsep.join(filter(None, map(str, sys.path)))
        with theirs:
            child = subprocess.Popen(
                [python, "-P", _PROGRAM],
                stdin=subprocess.PIPE if is_shared else theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # A crash may quote a request.
                env=os.environ | {"PYTHONPATH": search_path, "TOKENIZERS_PARALLELISM": "false"},
            )
            shared = theirs.share(child.pid) if is_shared else None  # type: ignore[attr-defined]
        threading.Thread(
            target=child.communicate, args=(shared,), name="parser reaper", daemon=True
        ).start()
        return cls(connection)

    @property
    def has_ended(self) -> bool:
        # An idle process sends nothing, so there is something to read only if it has closed its end.
        with self._lock:
            return self._connection.closed or self._connection.poll()

    def copy(self) -> "ParserProcess":
        """Returns a fork of the process, with the tokenizer and any grammar that `prepare` has loaded into it."""
        if not hasattr(os, "fork"):
            copy = ParserProcess.start()
            for limits, command, arguments in self._history:
                copy.prepare(limits, command, *arguments)
            return copy
        connection, theirs = _socket_pair()
        with theirs, self._exchange():
            self._connection.send(("fork", (), 0))
            reduction.send_handle(self._connection, theirs.fileno(), self._process.pid)
        return ParserProcess(connection)

    def prepare(self, limits: Limits, command: str, *arguments: Any) -> Any:
        """Like `run`, for a command whose effect copies of the process must inherit, such as loading a grammar.

        On a system without `fork`, the command is recorded, and `copy` replays it.
        """
        result = self.run(limits, command, *arguments)
        if not hasattr(os, "fork"):
            self._history.append((limits, command, arguments))
            self._first_bytes = self._process.memory_info().rss
        return result

    def run(self, limits: Limits, command: str, *arguments: Any) -> Any:
        with self._exchange():
            self._connection.send((command, arguments, limits.seconds))
            while not self._connection.poll(_POLL_SECONDS):
                check_wanted()
                self._check(limits)
            result, refusal, self.cpu_seconds = self._connection.recv()
        if refusal is not None:
            raise RefusedError(" ".join(refusal.split()))
        return result

    def lower_priority(self) -> None:
        """Lowers the process's priority, since the model's threads would all wait if one of them lost its core."""
        with contextlib.suppress(psutil.Error):
            self._process.nice(getattr(psutil, "BELOW_NORMAL_PRIORITY_CLASS", _NICENESS))

    @property
    def added_bytes(self) -> int:
        """How much the process's resident memory has grown since it started, or 0 if the process has ended."""
        try:
            return self._process.memory_info().rss - self._first_bytes
        except psutil.Error:
            return 0

    def is_larger_than(self, megabytes: int) -> bool:
        return self.added_bytes > megabytes << 20

    def _check(self, limits: Limits) -> None:
        times = self._process.cpu_times()
        seconds = times.user + times.system - self.cpu_seconds
        if seconds > limits.seconds or self.is_larger_than(limits.megabytes):
            raise ProcessEndedError

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """Locks the connection for one command and its reply.

        If that is interrupted, later replies would be matched with the wrong commands, so the process is killed.
        """
        with self._lock:
            try:
                yield
            except BaseException as error:
                with contextlib.suppress(psutil.Error):
                    self._process.kill()
                self._connection.close()
                if isinstance(error, EOFError | OSError | psutil.Error):
                    raise ProcessEndedError from None
                raise


def _socket_pair() -> tuple[Connection, socket.socket]:
    """Returns our end of a new connection, and the end for a child."""
    ours, theirs = socket.socketpair()
    for end in ours, theirs:
        end.setblocking(True)  # A program may have given all sockets a timeout.
    return Connection(ours.detach()), theirs
