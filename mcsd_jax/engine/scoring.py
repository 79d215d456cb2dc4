"""Scores given endings. Scoring is a prefill that records log-probabilities, so it reuses shared prefixes too."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.sampling import log_probability
from mcsd_jax.engine.admission import Admission
from mcsd_jax.engine.precompile import Stage
from mcsd_jax.engine.prefiller import Layout, Prefiller
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.sharing import ONE_USER, Sharing
from mcsd_jax.models.prefill import Observer, Seen
from mcsd_jax.models.protocol import Model
from mcsd_jax.system.hosts import to_host

# The scorer's prefix cache holds this many texts. Few are enough, since texts are scored in sorted order.
_CACHED_TEXTS = 4


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely the target finds a continuation (the "ending") of a context.

    Attributes:
        tokens: the ending's tokens. If one token spans the join of context and ending, it is the first of them.
        logprobs: the log-probability of each, with no temperature or filter.
        greedy: whether greedy decoding of the context gives exactly these tokens.
        top_logprobs: if asked for, the likeliest ids in the place of each token, best first, with their `logprobs`.
    """

    tokens: list[int]
    logprobs: list[float]
    greedy: bool
    top_logprobs: list[dict[int, float]] | None = None

    @property
    def total(self) -> float:
        """The log-probability of the whole ending."""
        return sum(self.logprobs)


class _Record(NamedTuple):
    """For each position, what the target predicts of the token that follows it."""

    logprobs: Float[Array, "batch capacity"]
    is_likeliest: Bool[Array, "batch capacity"]
    top_ids: Int[Array, "batch capacity top"] | None
    top_logprobs: Float[Array, "batch capacity top"] | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recorder(Observer):
    """Watches a prefill, and records the log-probability of each token, with the `top` likeliest alternatives."""

    top: int
    rewinds = True

    def init(self, batch: int, capacity: int) -> _Record:
        shape = batch, capacity
        top = (
            jnp.zeros((*shape, self.top), dtype) if self.top else None
            for dtype in (jnp.int32, jnp.float32)
        )
        return _Record(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, bool), *top)

    def observe(self, state: _Record, seen: Seen) -> _Record:
        logits = seen.target.logits(seen.hidden).astype(jnp.float32)
        following = jnp.take_along_axis(seen.text.tokens, seen.positions + 1, axis=1, mode="clip")
        new = _Record(
            log_probability(logits, following), logits.argmax(-1) == following, None, None
        )
        if self.top:
            best, ids = jax.lax.top_k(logits, self.top)
            new = new._replace(
                top_ids=ids, top_logprobs=best - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
            )
        is_real = jnp.arange(seen.positions.shape[1]) < seen.counts[:, None]
        places = (
            jnp.arange(len(logits))[:, None],
            jnp.where(is_real, seen.positions, state.logprobs.shape[1]),
        )
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), state, new)


class Scorer:
    """Scores texts a few chunks at a time, so that its caller can decode in between.

    Args:
        max_prefill_rows: the most texts that it may prefill side by side.
        most_bytes: the memory that the caches of shared contexts may take on each device.
        max_top: the most `top_logprobs` that a text may ask for.
    """

    def __init__(
        self, target: Model, max_prefill_rows: int, most_bytes: int, max_top: int = 0
    ) -> None:
        prefiller = Prefiller(target, _Recorder(max_top), max_prefill_rows)
        self._admission = Admission(prefiller, PrefixCache(most_bytes), _CACHED_TEXTS)
        self._texts: dict[int, tuple[list[int], int, int]] = {}

    def __len__(self) -> int:
        return len(self._texts)

    def add(
        self,
        id: int,
        text: list[int],
        start: int,
        top_logprobs: int = 0,
        sharing: Sharing = ONE_USER,
    ) -> None:
        """Queues a text, to score its tokens from index `start` on, each with `top_logprobs` likeliest alternatives."""
        self._texts[id] = text, start, top_logprobs
        self._admission.add(id, text, sharing)

    def cancel(self, id: int) -> None:
        self._texts.pop(id, None)
        self._admission.remove(id)

    def step(self) -> Iterator[tuple[int, Score]]:
        """Prefills a few chunks, and yields the id and the score of each text that is finished."""
        self._admission.advance(self._admission.prefiller.chunks_per_step)
        while self._admission.ready:
            id, ready = self._admission.ready.popitem(last=False)
            yield id, _score(to_host(ready.caches.draft), *self._texts.pop(id))

    def stages(self, capacities: Sequence[int]) -> list[Stage]:
        """Returns the steps in which a server compiles scoring for these KV cache capacities.

        After the first, any text can be scored. A later one only adds speed.
        """
        prefiller = self._admission.prefiller

        def compile(layouts: frozenset[Layout]) -> None:
            dry = prefiller.dry()
            for layout in sorted(layouts):
                dry.warm_up(layout, {each.capacity for each in layouts})
            prefiller.compiled = layouts

        first = frozenset([prefiller.layout_within(capacities[-1], 1)])
        stages = [Stage("scoring prompts", functools.partial(compile, first))]
        if (every := prefiller.layouts_within(capacities)) != first:
            stages.append(Stage("scoring short prompts", functools.partial(compile, every)))
        return stages


def score_texts(
    target: Model, texts: Sequence[tuple[list[int], int]], most_bytes: int
) -> Iterator[tuple[int, Score]]:
    """Scores texts, each given as its tokens and the index of the first token to score.

    Yields each text's index in `texts` with its `Score`, in no fixed order.
    """
    scorer = Scorer(target, len(texts), most_bytes)
    for number in sorted(range(len(texts)), key=texts.__getitem__):
        scorer.add(number, *texts[number])
    while len(scorer):
        yield from scorer.step()


def _score(record: _Record, text: list[int], start: int, top: int) -> Score:
    ending = jax.tree.map(lambda array: array[0, start - 1 : len(text) - 1], record)
    tokens = text[start:]
    logprobs = ending.logprobs.tolist()
    greedy = bool(ending.is_likeliest.all())
    if not top:
        return Score(tokens, logprobs, greedy)
    pairs = zip(
        ending.top_ids[:, :top].tolist(), ending.top_logprobs[:, :top].tolist(), strict=True
    )
    tops = [dict(zip(*pair, strict=True)) for pair in pairs]
    # Clients test whether a token was the likeliest by comparing its log-probability with the top one for equality. The
    # two are rounded differently, so a token that is in the top list takes its value from that list.
    logprobs = [
        each.get(token, own) for each, token, own in zip(tops, tokens, logprobs, strict=True)
    ]
    return Score(tokens, logprobs, greedy, tops)
