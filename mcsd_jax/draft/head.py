"""The acceptance head of SpecDec++ (Huang et al., arXiv 2405.19715)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Key

from mcsd_jax.core.arrays import standard_promotion
from mcsd_jax.models.protocol import Model, backbone
from mcsd_jax.models.scoring import hidden_width
from mcsd_jax.system.errors import InputError

# An acceptance head has two outputs, one for sampling and one for greedy decoding. These are their indices.
SAMPLED, GREEDY = 0, 1
_CONFIDENCE_FEATURES = 3
_JOINT_WIDTH = 64


@dataclasses.dataclass(frozen=True)
class HeadRecord:
    """Metadata on what an acceptance head was trained for.

    It is a static field of the head. All records compare equal, so that swapping in another head does not recompile.

    Attributes:
        architecture: the draft's shape, from `draft_shape`.
        tokenizer: a digest of the draft's vocabulary, if it is known.
        draft, target: the models' names.
        sampling: the sampling settings under which the head's non-greedy output was trained.
    """

    architecture: Mapping[str, Any] = dataclasses.field(compare=False)
    tokenizer: str | None = dataclasses.field(default=None, compare=False)
    draft: str | None = dataclasses.field(default=None, compare=False)
    target: str | None = dataclasses.field(default=None, compare=False)
    sampling: Mapping[str, float] = dataclasses.field(default_factory=dict, compare=False)


class Candidate(NamedTuple):
    """An acceptance head's inputs about a token that was just drawn, besides the draft's probability for it.

    Attributes:
        embedding: the token's embedding in the draft model.
        sharpness: how peaked the draft's distribution was, as the sum of its squared probabilities.
    """

    embedding: Float[Array, "*nodes embedding"]
    sharpness: Float[Array, "*nodes"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Head:
    """Predicts the chance that the target accepts a drafted token.

    SpecDec++'s head reads the draft's hidden state at that token, and so has to wait until the draft model has run on
    the token. A head with `joint` weights reads the parent's hidden state and the `Candidate` instead, and so can
    predict as soon as the token is drawn.

    Residual blocks feed two linear outputs (read-outs), one for sampling and one for greedy decoding. Each also sees
    the draft's probability for the token, which a short training run cannot recover from the hidden state.

    Attributes:
        blocks, block_biases: each block is `x + silu(x @ block + bias)`.
        readout, confidence_readout, bias: from the last block and from the probability to the two logits.
        input_scale: brings the hidden states to unit size.
        joint, joint_readout: a small layer over the last block and the candidate, and from it to the two logits.
    """

    blocks: Float[Array, "blocks width width"]
    block_biases: Float[Array, "blocks width"]
    readout: Float[Array, "width 2"]
    confidence_readout: Float[Array, "features 2"]
    bias: Float[Array, "2"]
    input_scale: Float[Array, "width"]
    record: HeadRecord = dataclasses.field(metadata={"static": True})
    joint: Float[Array, "inputs joint"] | None = None
    joint_readout: Float[Array, "joint 2"] | None = None

    @classmethod
    def init(
        cls, draft: Model, key: Key[Array, ""], *, blocks: int = 3, judges_drawn: bool = False
    ) -> "Head":
        """Returns an untrained acceptance head for `draft`. With `judges_drawn`, it has the `joint` layer too."""
        shape = draft_shape(draft)
        width = shape["width"]
        block_key, readout_key = jax.random.split(key)
        inputs = 0
        if judges_drawn:
            embedding = jax.eval_shape(embedding_of, draft, jnp.zeros((1, 1), jnp.int32))
            inputs = width + embedding.shape[-1]
        small = 0.1 * width**-0.5
        # The inputs made from the draft's probabilities predict acceptance best, so their weights start far larger than
        # those of the hidden state and the embedding.
        scale = jnp.pad(
            jnp.full((inputs, 1), small),
            ((0, 2 * _CONFIDENCE_FEATURES + 1), (0, 0)),
            constant_values=1.0,
        )
        joint = scale * jax.random.normal(
            jax.random.fold_in(key, 2), (len(scale), _JOINT_WIDTH), jnp.float32
        )
        return cls(
            blocks=small * jax.random.normal(block_key, (blocks, width, width), jnp.float32),
            block_biases=jnp.zeros((blocks, width), jnp.float32),
            readout=small * jax.random.normal(readout_key, (width, 2), jnp.float32),
            confidence_readout=jnp.zeros((_CONFIDENCE_FEATURES, 2), jnp.float32),
            bias=jnp.zeros(2, jnp.float32),
            input_scale=jnp.ones(width, jnp.float32),
            record=HeadRecord(shape),
            joint=joint if judges_drawn else None,
            joint_readout=jnp.zeros((_JOINT_WIDTH, 2), jnp.float32) if judges_drawn else None,
        )

    @property
    def judges_drawn(self) -> bool:
        """Whether the head can predict a token's acceptance once it is drawn, before the draft model runs on it."""
        return self.joint is not None

    @standard_promotion()
    def __call__(
        self,
        hidden: Float[Array, "*nodes width"],
        confidence: Float[Array, "*nodes"],
        greedy: Bool[Array, "*nodes"],
        candidate: Candidate | None = None,
    ) -> Float[Array, "*nodes"]:
        logits = self.logits(hidden, confidence, candidate)
        return jax.nn.sigmoid(jnp.where(greedy, logits[..., GREEDY], logits[..., SAMPLED]))

    @standard_promotion()
    def logits(
        self,
        hidden: Float[Array, "*nodes width"],
        confidence: Float[Array, "*nodes"],
        candidate: Candidate | None = None,
    ) -> Float[Array, "*nodes 2"]:
        """Returns two logits of acceptance for each token: one for sampling, and one for greedy decoding.

        `confidence` is the draft's probability for the token. `hidden` may broadcast over siblings. The `joint` layer
        is skipped unless `candidate` is given.
        """
        x = hidden.astype(jnp.float32) * self.input_scale
        features = confidence_features(confidence)
        for block, bias in zip(self.blocks, self.block_biases, strict=True):
            x += jax.nn.silu(x @ block + bias)
        logits = x @ self.readout + features @ self.confidence_readout + self.bias
        if self.joint is None or self.joint_readout is None or candidate is None:
            return logits
        embedding = candidate.embedding.astype(jnp.float32)
        embedding *= jax.lax.rsqrt(
            jnp.square(embedding).sum(-1, keepdims=True) / max(embedding.shape[-1], 1) + 1e-12
        )
        sharpness = jnp.broadcast_to(confidence_features(candidate.sharpness), features.shape)
        own = jnp.concatenate(
            [embedding, features, sharpness, jnp.ones_like(features[..., :1])], axis=-1
        )
        width = x.shape[-1]
        joint = jax.nn.silu(x @ self.joint[:width] + own @ self.joint[width:])
        return logits + joint @ self.joint_readout

    def check_fits(self, draft: Model) -> None:
        """Raises unless `draft` has the architecture that the head was made for. Its dtype and weights may differ."""
        shape = draft_shape(draft)
        expected = self.record.architecture
        for name in sorted(shape.keys() | expected.keys()):
            if shape.get(name) != expected.get(name):
                raise InputError(
                    f"head was trained for {self.record.draft or 'a draft'} with {name} {expected.get(name)}, but this "
                    f"draft has {shape.get(name)}; train a head for it with mcsd train-head"
                )


def embedding_of(
    draft: Model, tokens: Int[Array, "batch tokens"]
) -> Float[Array, "batch tokens embedding"]:
    return backbone(draft).embed(tokens)


def confidence_features(confidence: Float[Array, "*nodes"]) -> Float[Array, "*nodes features"]:
    q = confidence.clip(1e-5, 1 - 1e-4)
    return jnp.stack([q - 0.5, jnp.log(q) / 3, -jnp.log1p(-q) / 3], axis=-1)


def draft_shape(draft: Model) -> dict[str, Any]:
    """Returns the sizes that identify a draft's architecture. A user's own model has only width and vocabulary."""
    architecture = getattr(draft, "architecture", None)
    if architecture is not None:
        names = ("family", "width", "heads", "kv_heads", "head_dim", "ff_width", "vocab_size")
        return {name: getattr(architecture, name) for name in names} | {
            "layers": len(architecture.layers)
        }
    return {"width": hidden_width(draft), "vocab_size": draft.vocab_size}
