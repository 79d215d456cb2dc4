"""The log-probabilities of given endings. Scoring is a prefill that records them, so it shares contexts as one does."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mcsd_jax.core.sampling import log_probability
from mcsd_jax.engine.admission import Admission
from mcsd_jax.engine.prefiller import Prefiller
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.models.prefill import Observer, Seen
from mcsd_jax.models.protocol import Model
from mcsd_jax.system.hosts import to_host

_CACHED_TEXTS = 4  # The texts are scored in sorted order, so only the latest few can share a beginning with the next.


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely the target finds an ending, after its context.

    Attributes:
        tokens: the ending's tokens. If one token spans the join of context and ending, it is the first of them.
        logprobs: the log-probability of each, with no temperature or filter.
        greedy: whether greedy decoding of the context gives exactly these tokens.
    """

    tokens: list[int]
    logprobs: list[float]
    greedy: bool

    @property
    def total(self) -> float:
        """The log-probability of the whole ending."""
        return sum(self.logprobs)


class _Record(NamedTuple):
    """For each position, the log-probability of the token that follows it, and whether that token is the likeliest."""

    logprobs: Float[Array, "batch capacity"]
    is_likeliest: Bool[Array, "batch capacity"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recorder(Observer):
    rewinds = True

    def init(self, batch: int, capacity: int) -> _Record:
        return _Record(jnp.zeros((batch, capacity), jnp.float32), jnp.zeros((batch, capacity), bool))

    def observe(self, state: _Record, seen: Seen) -> _Record:
        logits = seen.target.logits(seen.hidden).astype(jnp.float32)
        following = jnp.take_along_axis(seen.text.tokens, seen.positions + 1, axis=1, mode="clip")
        new = _Record(log_probability(logits, following), logits.argmax(-1) == following)
        is_real = jnp.arange(seen.positions.shape[1]) < seen.counts[:, None]
        places = jnp.arange(len(logits))[:, None], jnp.where(is_real, seen.positions, state.logprobs.shape[1])
        return jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), state, new)


def score_texts(
    target: Model, texts: Sequence[list[int]], starts: Sequence[int], most_bytes: int
) -> Iterator[tuple[int, Score]]:
    """Yields each text's index with the score of its tokens from `starts` on, in no fixed order.

    Args:
        most_bytes: the memory that the caches of shared contexts may take on each device.
    """
    admission = Admission(Prefiller(target, _Recorder(), len(texts)), PrefixCache(most_bytes), _CACHED_TEXTS)
    for index in sorted(range(len(texts)), key=texts.__getitem__):
        admission.add(index, texts[index])
    for _ in texts:
        while not admission.advance(1):
            pass
        index, caches, _ = admission.ready.popleft()
        ending = np.s_[0, starts[index] - 1 : len(texts[index]) - 1]
        logprobs, is_likeliest = (array[ending] for array in to_host(caches.draft))
        yield index, Score(texts[index][starts[index] :], logprobs.tolist(), bool(is_likeliest.all()))
