"""The Python driver: the same round, one call at a time, for streaming and for stopping rows from the host."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import RUNNING, FinishReason, Result
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.models.protocol import placement_of
from mcsd_jax.sharding import to_host


def decode_by_rounds(decoder: Decoder, rows: Rows, should_stop: Callable[[Result], Any]) -> Iterator[Result]:
    """The result so far, on the host, after each round. `should_stop` marks rows that are to end there."""
    placement, batch = placement_of(decoder.target), len(rows.prompts)
    # Flattened once, or walking the models would add to every round.
    leaves, structure = jax.tree.flatten(placement.with_auto_axes(decoder))
    with placement.auto_context():
        state = _start(structure, leaves, rows)
    stopped = np.zeros(batch, bool)
    while True:
        with placement.auto_context():
            state, on_device = _round(structure, leaves, state, stopped)
            result = to_host(on_device)
        yield result
        stopped = np.asarray(should_stop(result), bool)
        if not ((result.finish_reason == RUNNING) & ~stopped).any():
            return


@functools.partial(jax.jit, static_argnums=0)
def _start(structure: Any, leaves: list[Array], rows: Rows) -> State:
    return jax.tree.unflatten(structure, leaves).start(rows)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _round(structure: Any, leaves: list[Array], state: State, stopped: Bool[Array, "batch"]) -> tuple[State, Result]:
    decoder: Decoder = jax.tree.unflatten(structure, leaves)
    ends = state.active & jnp.pad(stopped, (0, len(state.active) - len(stopped)))
    state = decoder.round(
        dataclasses.replace(state, finish_reason=jnp.where(ends, int(FinishReason.STOP), state.finish_reason))
    )
    return state, decoder.result(state, len(stopped))
