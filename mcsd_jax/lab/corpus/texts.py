"""Whole texts with the target's states at each token, which is what a drafter that reads them is trained on."""

import dataclasses
import functools
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt16

from mcsd_jax.core.proposal import Proposal
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import Context
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.models.prefill import Seen
from mcsd_jax.models.protocol import Model, causal, feed, placement_of
from mcsd_jax.system.errors import InputError
from mcsd_jax.system.files import replacing
from mcsd_jax.system.hosts import to_host

VERSION = 1


class Text(NamedTuple):
    """A prompt and its answer.

    Attributes:
        start: where the answer starts.
        states: if they are kept, the `packed` states at every token but the last.
    """

    tokens: Int[np.ndarray, "length"]
    start: int
    states: UInt16[np.ndarray, "length-1 packed"] | None = None


def packed(states: tuple[Float[Array, "*tokens width"], ...], hidden: Array) -> UInt16[Array, "*tokens packed"]:
    """The bits of bfloat16, which NumPy's files do not know. A residual stream can overflow float16."""
    return jnp.concatenate([*states, hidden], axis=-1).astype(jnp.bfloat16).view(jnp.uint16)


def unpacked(bits: UInt16[Array, "*tokens packed"], layers: int) -> tuple[list[Array], Array]:
    *states, hidden = jnp.split(bits.view(jnp.bfloat16).astype(jnp.float32), layers + 1, axis=-1)
    return states, hidden


def text_bucket(length: int) -> int:
    """The next of 64, 96, 128, 192 and so on, since each width is compiled."""
    power = 1 << max(int(length) - 1, 63).bit_length()
    return 3 * power // 4 if 64 < length <= 3 * power // 4 else power


def states_of(
    target: Model, tokens: Int[Array, "batch width"], layers: tuple[int, ...]
) -> UInt16[Array, "batch width packed"]:
    output = feed(target, tokens, causal(*tokens.shape)[0], None, None, layers)
    return packed(output.states, output.hidden)


def with_states(target: Model, text: Text, layers: tuple[int, ...]) -> Text:
    length = len(text.tokens)
    padded = np.pad(text.tokens, (0, text_bucket(length) - length))[None]
    return text._replace(states=to_host(_read(target, padded, layers))[0, : length - 1])


@functools.partial(jax.jit, static_argnums=2)
def _read(target: Model, tokens: Array, layers: tuple[int, ...]) -> Array:
    return placement_of(target).run(functools.partial(states_of, layers=layers), target, tokens, batch=1)


@dataclasses.dataclass(frozen=True)
class TextFolder:
    """A file for each text, so that a step of training reads only its own. `layers` are those whose states it keeps."""

    path: Path
    layers: tuple[int, ...]

    def file(self, index: int) -> Path:
        return self.path / f"{index // 1000:04}" / f"{index % 1000:03}.npz"

    def read(self, index: int) -> Text:
        try:
            with self.file(index).open("rb") as file, np.load(file) as arrays:
                if arrays["version"] == VERSION:
                    return Text(arrays["tokens"], int(arrays["start"]), arrays.get("states"))
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError):
            raise InputError(f"{self.file(index)} is damaged; delete it, and it is made again") from None
        raise InputError(f"{self.file(index)} has a format newer than version {VERSION}; upgrade mcsd-jax")

    def write(self, index: int, text: Text) -> None:
        arrays: Any = {name: array for name, array in text._asdict().items() if array is not None}
        with replacing(self.file(index)) as file:
            np.savez(file, version=VERSION, **arrays)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Recorder(Drafter):
    """Proposes nothing, and keeps the states that it is shown. That saves reading each answer a second time."""

    layers: tuple[int, ...] = ()
    width: int = 0
    size = 1
    depth = 0

    def init(self, batch: int, capacity: int) -> UInt16[Array, "batch capacity packed"]:
        return jnp.zeros((batch, capacity, (len(self.layers) + 1) * self.width), jnp.uint16)

    def propose(self, state: Any, context: Context) -> tuple[Proposal, None]:
        return NoDrafter().propose(state, context)

    def observe(self, state: Array, seen: Seen) -> Array:
        real = jnp.arange(seen.positions.shape[1]) < seen.counts[:, None]
        places = jnp.arange(len(state))[:, None], jnp.where(real, seen.positions, state.shape[1])
        return state.at[places].set(packed(seen.states, seen.hidden), mode="drop")
