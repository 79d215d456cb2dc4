"""What some rounds added to each slot. It is packed on the device, so that the host waits for it only once."""

import concurrent.futures
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.core.arrays import take_by_row
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import Stats, TopLogprobs
from mcsd_jax.decode.state import State
from mcsd_jax.models.protocol import placement_of

_STATS = len(dataclasses.fields(Stats))
_COUNTS = 2 + 2 * _STATS


class NewTokens(NamedTuple):
    """What some rounds added to each slot, on the host.

    The fields are as in `Result`, but `lengths` and the per-token arrays cover only the new tokens.

    Attributes:
        stats, added: each row's `Stats` for its whole answer so far, and for these rounds alone.
    """

    lengths: Int[np.ndarray, "slots"]
    finish_reason: Int[np.ndarray, "slots"]
    stats: Stats
    added: Stats
    tokens: Int[np.ndarray, "slots ring"]
    origins: Int[np.ndarray, "slots ring"]
    logprobs: Float[np.ndarray, "slots ring"]
    sampling_logprobs: Float[np.ndarray, "slots ring"]
    top_logprobs: TopLogprobs | None


class Packed(NamedTuple):
    """`NewTokens` on the device, packed into one int32 array so that the host needs only one transfer.

    The `top_logprobs` stay apart, since they are far larger and are fetched only if a request asked for them.
    """

    words: Int[Array, "slots columns"]
    top_logprobs: TopLogprobs | None


def packed(decoder: Decoder, start: State, end: State) -> Packed:
    """Packs what the rounds from `start` to `end` added. The columns follow the order of `NewTokens`' fields."""
    steps = jnp.arange(decoder.max_new_tokens)
    places = (start.emitted[:, None] + steps) % len(steps)
    rings = end.origins, end.logprobs, end.sampling_logprobs, end.top_logprobs
    origins, logprobs, sampling_logprobs, top_logprobs = take_by_row(rings, places)
    added = jax.tree.map(jnp.subtract, end.stats, start.stats)
    columns = [
        jnp.stack(
            jax.tree.leaves((end.lengths - start.lengths, end.finish_reason, end.stats, added)),
            axis=1,
        ),
        take_by_row(end.tokens, start.lengths[:, None] + steps),
        origins,
        jax.lax.bitcast_convert_type(logprobs, jnp.int32),
        jax.lax.bitcast_convert_type(sampling_logprobs, jnp.int32),
    ]
    words = jnp.concatenate(columns, axis=1, dtype=jnp.int32)
    # The result is replicated, so that every host can read all of it.
    return placement_of(decoder.target).constrain(Packed(words, top_logprobs))


class Pending:
    """Rounds that have been launched, and may still be running."""

    def __init__(self, launch: concurrent.futures.Future[Packed]) -> None:
        self._launch = launch

    @classmethod
    def of(cls, launched: Packed) -> "Pending":
        launch: concurrent.futures.Future[Packed] = concurrent.futures.Future()
        launch.set_result(launched)
        return cls(launch)

    def has_finished(self) -> bool:
        return self._launch.done() and self._launch.result().words.is_ready()  # type: ignore[attr-defined]

    def fetch(self, *, with_top_logprobs: bool) -> NewTokens:
        """Waits for the rounds, and returns what they added."""
        launched = self._launch.result()
        words, top_logprobs = jax.device_get(
            launched if with_top_logprobs else (launched.words, None)
        )
        lengths, finish_reason, *counts = words[:, :_COUNTS].T
        tokens, origins, logprobs, sampling_logprobs = np.split(words[:, _COUNTS:], 4, axis=1)
        return NewTokens(
            lengths=lengths,
            finish_reason=finish_reason,
            stats=Stats(*counts[:_STATS]),
            added=Stats(*counts[_STATS:]),
            tokens=tokens,
            origins=origins,
            logprobs=logprobs.view(np.float32),
            sampling_logprobs=sampling_logprobs.view(np.float32),
            top_logprobs=top_logprobs,
        )
