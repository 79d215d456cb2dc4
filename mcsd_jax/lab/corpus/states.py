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
    """A padded batch of prompts and answers, with the target's last hidden states.

    The target's logits can be computed from those by its output layer alone.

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
        """True at the tokens of each answer, and false at the padding after them."""
        return jnp.arange(self.hidden.shape[1]) < self.lengths[:, None]

    def logits(self, target: Model) -> Float[Array, "batch new vocab"]:
        return target.logits(self.hidden.astype(jnp.float32)).astype(jnp.float32)

    def prefixes(self) -> Prefix:
        """Returns, for each token of the answers, the text before it, as the `Prefix` that a logits processor reads."""
        return text_prefixes(self.sequences, self._positions, self.starts)

    def before_each_token(
        self, states: Float[Array, "batch width hidden"]
    ) -> Float[Array, "batch new hidden"]:
        """Given a model's hidden states over `sequences`, returns for each token of the answers the state one position
        earlier, which is the one that predicts it.
        """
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
    """Rounds a text's length up to 64, 96, 128, 192 and so on.

    Each padded length needs its own compilation, so there should be few.
    """
    return padded_size(length, 64, halves_from=64)


def as_float16(states: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Converts hidden states to float16 for storage. Values are clipped, so that none becomes infinite."""
    limit = float(jnp.finfo(jnp.float16).max)
    return states.clip(-limit, limit).astype(jnp.float16)


def states_of(
    target: Model, tokens: Int[Array, "batch width"], layers: tuple[int, ...]
) -> tuple[Float[Array, "batch width hidden"], UInt16[Array, "batch width packed"]]:
    """Runs the target over whole texts, and returns its last hidden states and its packed states.

    Packed states are the inputs of each of the `layers` and the last hidden state, concatenated along the last
    axis. They are bfloat16, since a residual stream can overflow float16. They are viewed as uint16, since NumPy's
    files cannot store bfloat16.
    """
    output = feed(target, tokens, causal(*tokens.shape)[0], None, None, layers)
    packed = (
        jnp.concatenate([*output.states, output.hidden], axis=-1)
        .astype(jnp.bfloat16)
        .view(jnp.uint16)
    )
    return as_float16(output.hidden), packed


def unpacked(
    bits: UInt16[Array | np.ndarray, "*tokens packed"], layers: int
) -> tuple[list[Array], Array]:
    """Splits the packed states from `states_of` into a list of each layer's input, and the last hidden state, all in
    float32.
    """
    *states, hidden = jnp.split(bits.view(jnp.bfloat16).astype(jnp.float32), layers + 1, axis=-1)
    return states, hidden


def teacher_force(
    target: Model, text: Text, layers: tuple[int, ...]
) -> tuple[Float[np.ndarray, "answer hidden"], UInt16[np.ndarray, "length-1 packed"]]:
    """Runs the target over a known text.

    Returns the last hidden state that predicts each token of the answer, and the packed states (see `states_of`) at
    every token but the last.
    """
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
