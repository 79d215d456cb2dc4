"""Texts and the target's hidden states along them, as arrays."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt16

from mcsd_jax.core.arrays import padded_size
from mcsd_jax.core.processors import Prefix
from mcsd_jax.models.protocol import Model, causal, feed, placement_of
from mcsd_jax.models.scoring import text_prefixes
from mcsd_jax.system.hosts import to_host


class Text(NamedTuple):
    """The tokens of a prompt and its answer, and the position at which the answer starts."""

    tokens: Int[np.ndarray, "length"]
    start: int


class Answers(NamedTuple):
    """A padded batch of texts, from which the target's logits follow with only its output layer.

    Attributes:
        sequences: each prompt and its answer, then -1.
        starts, lengths: where each answer starts, and how long it is.
        hidden: the target's last hidden state that predicts each token of the answer.
        indices: each text's index in the corpus.
    """

    sequences: Int[Array, "batch width"]
    starts: Int[Array, "batch"]
    lengths: Int[Array, "batch"]
    hidden: Float[Array, "batch new hidden"]
    indices: Int[Array, "batch"]

    @property
    def mask(self) -> Bool[Array, "batch new"]:
        return jnp.arange(self.hidden.shape[1]) < self.lengths[:, None]

    def logits(self, target: Model) -> Float[Array, "batch new vocab"]:
        return target.logits(self.hidden.astype(jnp.float32)).astype(jnp.float32)

    def prefixes(self) -> Prefix:
        """Returns the text before each token of the answers."""
        return text_prefixes(self.sequences, self._positions, self.starts)

    def before_each_token(
        self, states: Float[Array, "batch width hidden"]
    ) -> Float[Array, "batch new hidden"]:
        """Picks, from a model's states over `sequences`, those that predict the answers' tokens."""
        return jnp.take_along_axis(states, self._positions[..., None] - 1, axis=1, mode="clip")

    @property
    def _positions(self) -> Int[Array, "batch new"]:
        return self.starts[:, None] + jnp.arange(self.hidden.shape[1])


def stack_padded(arrays: list[np.ndarray], length: int, fill: int = 0) -> np.ndarray:
    """Pads the first axis of each array to `length`, and stacks them."""
    return np.stack(
        [np.pad(a, [(0, length - len(a)), (0, 0)][: a.ndim], constant_values=fill) for a in arrays]
    )


def text_bucket(length: int) -> int:
    """Rounds up to 64, 96, 128, 192 and so on, since each width is compiled separately."""
    return padded_size(length, 64, halves_from=64)


def as_float16(states: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    limit = float(jnp.finfo(jnp.float16).max)
    return states.clip(-limit, limit).astype(jnp.float16)


def states_of(
    target: Model, tokens: Int[Array, "batch width"], layers: tuple[int, ...]
) -> tuple[Float[Array, "batch width hidden"], UInt16[Array, "batch width packed"]]:
    """Runs the target over whole texts, and returns its last hidden states and its packed states.

    Packed states are the inputs of `layers` and the last hidden state, side by side. They are the bits of bfloat16,
    since a residual stream can overflow float16, and NumPy's files have no type for bfloat16.
    """
    output = feed(target, tokens, causal(*tokens.shape)[0], None, None, layers)
    packed = (
        jnp.concatenate([*output.states, output.hidden], axis=-1)
        .astype(jnp.bfloat16)
        .view(jnp.uint16)
    )
    return as_float16(output.hidden), packed


def unpacked(bits: UInt16[Array, "*tokens packed"], layers: int) -> tuple[list[Array], Array]:
    """Splits packed states into each layer's input and the last hidden state, in float32."""
    *states, hidden = jnp.split(bits.view(jnp.bfloat16).astype(jnp.float32), layers + 1, axis=-1)
    return states, hidden


def teacher_force(
    target: Model, text: Text, layers: tuple[int, ...]
) -> tuple[Float[np.ndarray, "answer hidden"], UInt16[np.ndarray, "length-1 packed"]]:
    """Returns the hidden states that predict a text's answer, and the packed states at all but its last token."""
    last = len(text.tokens) - 1
    hidden, packed = to_host(
        _teacher_force(target, stack_padded([text.tokens], text_bucket(last + 1)), layers)
    )
    return hidden[0, text.start - 1 : last], packed[0, :last]


@functools.partial(jax.jit, static_argnums=2)
def _teacher_force(
    target: Model, tokens: Int[Array, "1 width"], layers: tuple[int, ...]
) -> tuple[Array, Array]:
    return placement_of(target).run(
        functools.partial(states_of, layers=layers), target, tokens, batch=1
    )
