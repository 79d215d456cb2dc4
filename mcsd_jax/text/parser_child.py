"""The program of a process that runs llguidance for `parser_process.py`.

It is run as a script, and imports nothing of the package, so it starts quickly and has one thread, which lets it fork.
"""

import contextlib
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection

import llguidance

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_MAX_FORCED_TOKENS = 128  # No tree is deeper.


class Parser:
    """The llguidance state in a child process: a tokenizer, a grammar and its matchers.

    Each method is a command that the parent can send, and raises `ValueError` for input that llguidance refuses.
    """

    def load(self, tokenizer: str, vocab_size: int, eos_ids: list[int] | None) -> list[int]:
        """Reads a tokenizer's JSON, and returns the tokens that llguidance takes for end tokens."""
        self._vocabulary = llguidance.LLTokenizer(tokenizer, n_vocab=vocab_size, eos_token=eos_ids)
        return self._vocabulary.eos_tokens

    def compile(self, kind: str, text: str) -> None:
        builders: dict[str, Callable[[str], str]] = {
            "schema": llguidance.LLMatcher.grammar_from_json_schema,
            "regex": llguidance.LLMatcher.grammar_from_regex,
            "grammar": llguidance.LLMatcher.grammar_from_lark,
        }
        self._start = llguidance.LLMatcher(
            self._vocabulary, builders[kind](text), log_level=0, limits=_LIMITS
        )
        self._states: dict[int, llguidance.LLMatcher] = {}
        self._start.compute_bitmask()  # Some faults show only in the first mask.
        if self._start.is_error():
            raise ValueError(self._start.get_error())

    def step(
        self, number: int, origin: int | None, tokens: list[int], in_use: Sequence[int]
    ) -> tuple[bytes, bool, list[int]]:
        """Feeds `tokens` to a copy of the matcher `origin`, or of the initial one, and stores it as `number`.

        Stored matchers whose numbers are not `in_use` are dropped.

        Returns:
            The mask of the next token, whether the text is complete, and the tokens that have to follow.
        """
        # llguidance's `rollback` would be cheaper than a copy, but it can leave a stale mask in its cache.
        matcher = (self._start if origin is None else self._states[origin]).deep_copy()
        self._states = {each: self._states[each] for each in in_use if each in self._states} | {
            number: matcher
        }
        for token in tokens:
            matcher.consume_token(token)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return mask, matcher.is_accepting(), matcher.compute_ff_tokens()[:_MAX_FORCED_TOKENS]


def serve(connection: Connection) -> None:
    """Answers commands until the connection closes. A reply has a result, an error, and the CPU time used so far."""
    parser = Parser()
    outcome: tuple[object, str | None]
    connection.send(os.getpid())
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            command, arguments, seconds = connection.recv()
            if command == "fork":
                connection = _forked(connection)
                continue
            try:
                with _cpu_timer(seconds + 1):
                    outcome = getattr(parser, command)(*arguments), None
            except ValueError as error:
                outcome = None, str(error)
            connection.send((*outcome, time.process_time()))


@contextlib.contextmanager
def _cpu_timer(seconds: float) -> Iterator[None]:
    """Kills this process if the block takes too much CPU time.

    The parent normally enforces the limit. This is for when the parent has itself been killed.
    """
    if not hasattr(signal, "setitimer"):
        yield
        return
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _forked(connection: Connection) -> Connection:
    """Forks this process, and returns the connection that each side is to serve from now on.

    The original keeps `connection`. The fork uses a new socket, whose handle arrives over `connection`.
    """
    copys_connection = Connection(reduction.recv_handle(connection))
    if os.fork():
        copys_connection.close()
        return connection
    connection.close()
    copys_connection.send(os.getpid())
    return copys_connection


def main() -> None:
    # Signals are ignored, since a service manager sends SIGTERM to every process, and the server still needs this one
    # to finish its running answers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if hasattr(socket, "fromshare"):  # Windows cannot pass a socket as standard input.
        serve(Connection(socket.fromshare(sys.stdin.buffer.read()).detach()))
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps each copy that ends.
    serve(Connection(sys.stdin.fileno()))
    with contextlib.suppress(ChildProcessError):
        os.wait()  # This lasts until every copy has ended, so that none is left as an orphan.
    os._exit(0)


if __name__ == "__main__":
    main()
