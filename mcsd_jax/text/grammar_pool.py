"""Compiles each grammar once, in a process of its own, and keeps the processes of the grammars that were used last."""

import contextlib
import dataclasses
import hashlib
import math
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import cachetools

from mcsd_jax.text.parser_process import (
    Limits,
    ParserProcess,
    ProcessEndedError,
    RefusedError,
    check_wanted,
)

QUICK_LIMITS = Limits(seconds=0.1, megabytes=64)
FULL_LIMITS = Limits(seconds=2, megabytes=256)
_TOKENIZER_LIMITS = Limits(seconds=120, megabytes=4096)
_MAX_PINNED = 128
_MAX_PINNED_BYTES = 2 << 30
_REFUSAL_SECONDS = 60
_POLL_SECONDS = 0.05


class Source(NamedTuple):
    """A grammar as llguidance reads it. Its `kind` is "schema", "regex" or "grammar"."""

    kind: str
    text: str


@dataclasses.dataclass
class _Tier:
    """The resources for one of the pool's two kinds of grammar: quick to compile, or costly.

    It holds the time and memory limits of a compilation, a semaphore that bounds how many run at once, and a cache of
    the child processes that hold compiled grammars.
    """

    limits: Limits
    turns: threading.Semaphore
    compiled: cachetools.LRUCache[bytes, ParserProcess]


class GrammarPool:
    """Compiles grammars for one tokenizer, each in a child process, and caches them. Any thread may use it.

    A grammar is first tried under small limits on time and memory. One that needs more counts as costly. Costly
    grammars compile one at a time, so they never hold up an ordinary grammar and never take more than one core.

    Attributes:
        eos_tokens: the tokens that llguidance allows once a text is complete.
        last_overrun: the `time.monotonic` at which computing some answer's token masks last exceeded its time or memory
            limit. For a while after that, every answer has a smaller time budget.
    """

    def __init__(self, tokenizer: str, vocab_size: int, eos_ids: list[int] | None) -> None:
        self.vocab_size = vocab_size
        self.last_overrun = -math.inf
        self._load_arguments = tokenizer, vocab_size, eos_ids
        self._quick = _Tier(QUICK_LIMITS, threading.Semaphore(2), cachetools.LRUCache(32))
        self._costly = _Tier(FULL_LIMITS, threading.Semaphore(1), cachetools.LRUCache(8))
        self._pinned: weakref.WeakValueDictionary[bytes, ParserProcess] = (
            weakref.WeakValueDictionary()
        )
        self._refusals: cachetools.TTLCache[bytes, str] = cachetools.TTLCache(256, _REFUSAL_SECONDS)
        self._turns: weakref.WeakValueDictionary[bytes, threading.Semaphore] = (
            weakref.WeakValueDictionary()
        )
        self._tables_lock = threading.Lock()
        self._loading_lock = threading.Lock()
        self._load()

    def compiled(self, source: Source, *, quick_only: bool = False) -> ParserProcess:
        """Returns a child process that has compiled the grammar.

        Raises `RefusedError` if the grammar is invalid, or compiling it exceeds the limit on time or memory.
        """
        digest = _digest(source)
        with self._tables_lock:
            turn = self._turns.setdefault(digest, threading.Semaphore())
        with _taking(turn):  # Callers with equal grammars wait for the first one's result.
            if process := self._known(digest):
                return process
            try:
                for tier in [self._quick] if quick_only else [self._quick, self._costly]:
                    with contextlib.suppress(ProcessEndedError), _taking(tier.turns):
                        return self._compile(source, tier)
                raise RefusedError(
                    f"compiling it takes over {tier.limits.seconds} s or {tier.limits.megabytes} MB, or it is nested "
                    "too deeply; make it smaller, or lower its counts of items and repeats"
                )
            except RefusedError as error:
                if not quick_only:
                    with self._tables_lock:
                        self._refusals[digest] = str(error)
                raise

    def pinned(self, source: Source) -> ParserProcess | None:
        """Returns the process of a grammar that was slow to compile, and keeps it usable while the caller holds it.

        Otherwise the LRU cache could evict the grammar while its request waits, and the whole batch would stall while
        the engine compiled it again. Returns None for a quick grammar, or if too many are held in this way.
        """
        digest = _digest(source)
        with self._tables_lock:
            if process := self._costly.compiled.get(digest):
                held = sum(each.added_bytes for each in self._pinned.values())
                if len(self._pinned) < _MAX_PINNED and held < _MAX_PINNED_BYTES:
                    self._pinned[digest] = process
            return self._pinned.get(digest)

    def copy(self, source: Source) -> ParserProcess:
        """Returns a new process for one answer, under a grammar that `compiled` has accepted.

        The engine's whole batch waits for this. So if the grammar was evicted, it is compiled again at once, without
        queueing behind other grammars.
        """
        return (self._known(_digest(source)) or self._compile(source, self._costly)).copy()

    def _known(self, digest: bytes) -> ParserProcess | None:
        with self._tables_lock:
            if refusal := self._refusals.get(digest):
                raise RefusedError(refusal)
            found = [
                table.get(digest)
                for table in (self._quick.compiled, self._costly.compiled, self._pinned)
            ]
        return next((process for process in found if process and not process.has_ended), None)

    def _compile(self, source: Source, tier: _Tier) -> ParserProcess:
        with self._loading_lock:
            if self._loaded.has_ended:
                self._load()
            loaded = self._loaded
        process = loaded.copy()
        if tier is self._costly:
            process.lower_priority()
        process.prepare(tier.limits, "compile", *source)
        is_quick = process.cpu_seconds <= QUICK_LIMITS.seconds
        with self._tables_lock:
            (self._quick if is_quick else tier).compiled[_digest(source)] = process
        return process

    def _load(self) -> None:
        try:
            loaded = ParserProcess.start()
            self.eos_tokens: list[int] = loaded.prepare(
                _TOKENIZER_LIMITS, "load", *self._load_arguments
            )
        except ProcessEndedError:
            raise RuntimeError(
                f"constraints need a child process, and {sys.executable} could not run one"
            ) from None
        self._loaded = loaded


def _digest(source: Source) -> bytes:
    return hashlib.sha256(f"{source.kind} {source.text}".encode()).digest()


@contextlib.contextmanager
def _taking(turn: threading.Semaphore) -> Iterator[None]:
    """Holds a semaphore for the block. Raises `AbandonedError` if the request is cancelled during the wait."""
    check_wanted()
    while not turn.acquire(timeout=_POLL_SECONDS):
        check_wanted()
    try:
        yield
    finally:
        turn.release()
