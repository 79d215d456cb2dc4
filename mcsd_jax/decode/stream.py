"""The Python driver: the same round, one call at a time, so that the host can stream, stop rows and grow caches."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from mcsd_jax.core.sharding import to_host
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.result import RUNNING, FinishReason, Result
from mcsd_jax.decode.state import Rows, State
from mcsd_jax.models.protocol import placement_of, platform_of


def decode_by_rounds(
    decoder: Decoder, rows: Rows, stopped: Bool[np.ndarray, "batch"] | None = None
) -> Iterator[Result]:
    """The result so far, on the host, after each round. Between rounds, the caller may mark rows in `stopped`."""
    placement = placement_of(decoder.target)
    # Flattened once, or walking the models would add to every round.
    leaves, structure = jax.tree.flatten(placement.with_auto_axes(decoder))
    room, *larger = platform_of(decoder.target).cache_rooms(decoder.max_new_tokens)
    with placement.auto_context():
        state = _start(structure, leaves, rows, room)
    stopped = np.zeros(len(rows.prompts), bool) if stopped is None else stopped
    while True:
        with placement.auto_context():
            state, on_device = _round(structure, leaves, state, stopped)
            result = to_host(on_device)
        yield result
        if not ((result.finish_reason == RUNNING) & ~stopped).any():
            return
        while larger and result.lengths.max() > room:
            room, *larger = larger
            with placement.auto_context():
                state = _grow(structure, leaves, state, room)


def compile_rounds(decoder: Decoder, rows: Rows) -> list[jax.stages.Compiled]:
    """The two programs that `decode_by_rounds` runs until its caches first grow."""
    placement = placement_of(decoder.target)
    leaves, structure = jax.tree.flatten(placement.with_auto_axes(decoder))
    idle = dataclasses.replace(rows, budgets=0 * rows.budgets)  # so that no prompt is read
    first = structure, leaves, idle, platform_of(decoder.target).cache_rooms(decoder.max_new_tokens)[0]
    with placement.auto_context():
        start = _start.lower(*first).compile()
        # From a real state: its shapes alone do not say which arrays are committed to a device.
        return [start, _round.lower(structure, leaves, _start(*first), np.zeros(len(rows.prompts), bool)).compile()]


@functools.partial(jax.jit, static_argnums=(0, 3))
def _start(structure: Any, leaves: list[Array], rows: Rows, room: int) -> State:
    return jax.tree.unflatten(structure, leaves).start(rows, room)


@functools.partial(jax.jit, static_argnums=(0, 3))
def _grow(structure: Any, leaves: list[Array], state: State, room: int) -> State:
    return jax.tree.unflatten(structure, leaves).grow(state, room)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _round(structure: Any, leaves: list[Array], state: State, stopped: Bool[Array, "batch"]) -> tuple[State, Result]:
    decoder: Decoder = jax.tree.unflatten(structure, leaves)
    ends = state.active & jnp.pad(stopped, (0, len(state.active) - len(stopped)))
    state = decoder.round(
        dataclasses.replace(state, finish_reason=jnp.where(ends, int(FinishReason.STOP), state.finish_reason))
    )
    return state, decoder.result(state, len(stopped))
