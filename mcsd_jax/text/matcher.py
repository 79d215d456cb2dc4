"""The states of one answer's parser, which runs in a process of its own and on a budget of CPU time."""

import copy
import dataclasses
import itertools
import math
import threading
import time
import weakref
from collections.abc import Iterable

import jax

from mcsd_jax.text.grammar_pool import FULL_LIMITS, GrammarPool, Source
from mcsd_jax.text.parser_process import ParserProcess, ProcessEndedError, RefusedError

_SECONDS_PER_MASK = 0.002
_SECONDS_PER_VOCABULARY_ENTRY = 1e-7
_RESERVE_SECONDS = 0.1
_RESERVE_MASKS = 8
_WARY_RESERVE_SECONDS = 0.02
_WARY_RESERVE_MASKS = 4
_WARY_SECONDS = 60
_MASKS_PER_MEMORY_CHECK = 64


@dataclasses.dataclass(frozen=True, eq=False)
class _State:
    """The grammar parser's state after `length` tokens.

    The child process keeps the corresponding `LLMatcher` under the key `number`, for as long as this object lives.
    """

    number: int
    length: int
    mask: bytes
    is_accepting: bool
    forced: list[int]


class _Parser:
    """Runs llguidance for one answer in a child process, which starts when the first mask is needed.

    The whole batch waits for each mask, so CPU time is rationed as by a token bucket. Each mask adds an allowance to
    the parser's credit, up to a small maximum, and a parser whose credit runs out fails for good. For a minute after
    any parser fails, the maximum is lower for all, so that many costly grammars cannot add up to a long delay.
    """

    def __init__(self, pool: GrammarPool, source: Source) -> None:
        self._pool = pool
        self._source = source
        self._process: ParserProcess | None = None
        self._states: weakref.WeakValueDictionary[int, _State] = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._allowance = _SECONDS_PER_MASK + _SECONDS_PER_VOCABULARY_ENTRY * pool.vocab_size
        if jax.process_count() > 1:  # Hosts must not disagree about a mask that is near the limit.
            self._allowance = FULL_LIMITS.seconds
        self._credit = math.inf
        self.empty_mask = bytes(4 * -(-pool.vocab_size // 32))

    def state(self, tokens: tuple[int, ...], earlier: _State | None) -> _State | None:
        """Returns the state after `tokens`, or None if the parser fails.

        `earlier` is the state after some prefix of `tokens`, from which parsing resumes.
        """
        with self._lock:
            if self._credit < 0:
                return None
            try:
                return self._step(tokens, earlier)
            except RefusedError:
                return None
            except ProcessEndedError:
                self._credit = -1
                self._pool.last_overrun = time.monotonic()
                return None
            except BaseException:  # After an interruption, the next mask starts a new process.
                self._process = None
                self._states.clear()
                raise

    def _reserve(self) -> float:
        """Returns the cap on the parser's credit of CPU seconds, which is lower just after any parser has overrun."""
        if time.monotonic() < self._pool.last_overrun + _WARY_SECONDS:
            return _WARY_RESERVE_SECONDS + _WARY_RESERVE_MASKS * self._allowance
        return _RESERVE_SECONDS + _RESERVE_MASKS * self._allowance

    def _step(self, tokens: tuple[int, ...], earlier: _State | None) -> _State:
        if self._process is None:
            self._process = self._pool.copy(self._source)
        process = self._process
        number = next(self._numbers)
        in_use = list(self._states)
        origin = None
        start = 0
        if earlier and earlier.number in in_use:
            origin = earlier.number
            start = earlier.length
        self._credit = min(self._credit + self._allowance, self._reserve())
        limits = FULL_LIMITS._replace(seconds=self._credit)
        if number % _MASKS_PER_MEMORY_CHECK == 0 and process.is_larger_than(limits.megabytes):
            raise ProcessEndedError
        used_before = process.cpu_seconds
        try:
            mask, is_accepting, forced = process.run(
                limits, "step", number, origin, tokens[start:], in_use
            )
        finally:
            self._credit -= process.cpu_seconds - used_before
        if self._credit < 0:
            raise ProcessEndedError
        state = _State(number, len(tokens), mask, is_accepting, forced)
        self._states[number] = state
        return state


class Matcher:
    """A stand-in for `llguidance.LLMatcher` that parses in a child process. It has the methods that decoding needs."""

    def __init__(self, pool: GrammarPool, source: Source) -> None:
        self._parser = _Parser(pool, source)
        self._tokens: tuple[int, ...] = ()
        self._last_state: _State | None = None
        self._has_failed = False

    def deep_copy(self) -> "Matcher":
        return copy.copy(self)

    def consume_token(self, token: int) -> None:
        """Adds a token. It is sent to the child process only when a mask or another result is next needed."""
        self._tokens += (token,)

    def consume_tokens(self, tokens: Iterable[int]) -> bool:
        """Adds tokens, and returns whether the text still obeys the grammar."""
        self._tokens += tuple(tokens)
        return not self.is_error()

    def compute_bitmask(self) -> bytes:
        state = self._state()
        return state.mask if state else self._parser.empty_mask

    def compute_ff_tokens(self) -> list[int]:
        """Returns the fast-forward tokens: those that the grammar forces to come next."""
        state = self._state()
        return state.forced if state else []

    def is_accepting(self) -> bool:
        state = self._state()
        return state is not None and state.is_accepting

    def is_error(self) -> bool:
        """Whether the text breaks the grammar, or the parser has run into a limit."""
        return self._state() is None

    def _state(self) -> _State | None:
        is_known = self._last_state is not None and self._last_state.length == len(self._tokens)
        if not is_known and not self._has_failed:
            self._last_state = self._parser.state(self._tokens, self._last_state)
            self._has_failed = self._last_state is None
        return self._last_state
