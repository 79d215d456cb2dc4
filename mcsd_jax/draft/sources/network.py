"""The base class of drafters that read the target's hidden states and run a few transformer layers on them."""

import abc
import dataclasses
from typing import Self, cast

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mcsd_jax.core.sampling import fit_vocabulary
from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.subset import Subset
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.kernels.quantized import static
from mcsd_jax.models.architecture import Architecture, States
from mcsd_jax.models.arrangement import Arrangement
from mcsd_jax.models.cache.full import Cache
from mcsd_jax.models.layers.attention import Attention
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.layers.modules import Linear, Norm, Weights
from mcsd_jax.models.layers.rotary import Angles
from mcsd_jax.models.layout import Piece, Weight, layout
from mcsd_jax.models.protocol import Model
from mcsd_jax.models.scoring import shape_of
from mcsd_jax.models.shrink import quantized_weights
from mcsd_jax.models.source import Source
from mcsd_jax.system.errors import InputError


def stored_as(name: str, *shape: int, axis: str | None = None) -> Weight:
    """Describes a weight that is one tensor of a checkpoint. If a mesh may split its first axis, `axis` names it."""
    return Weight(shape, (axis, *[None] * (len(shape) - 1)), (Piece(name, shape),))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network(Expander):
    """The layers and weights of a drafter that reads the target's hidden states, such as EAGLE-3 or DFlash.

    Loading code calls an instance whose `weights` are still empty a "design".

    Attributes:
        weights: the arrays, under the paths that `layout` gives.
        subset: the tokens that the drafter can propose, or None for the whole vocabulary.
        architecture: the architecture of the drafter's own layers.
        layers: the target's layers whose inputs the drafter reads.
        target_width: the width of the target's hidden states.
        outputs: the number of rows in the drafter's output layer, or None if it borrows the target's.
        own_embedding: whether the drafter has an embedding, rather than borrowing the target's.
    """

    weights: Weights = dataclasses.field(default_factory=dict, repr=False)
    subset: Subset | None = dataclasses.field(default=None, repr=False)
    architecture: Architecture = static(repr=False)
    layers: tuple[int, ...] = static(default=())
    target_width: int = static()
    outputs: int | None = static(default=None)
    own_embedding: bool = static(default=False)
    placement: Placement = static(default=Placement())
    source: Source = static(default=Source({}))

    rewinds = True

    @abc.abstractmethod
    def own_layout(self) -> dict[str, Weight]:
        """Describes the weights that a subclass has beyond ordinary transformer layers, or has in another shape."""

    def layout(self) -> dict[str, Weight]:
        """Describes every weight, by path: its shape, logical axes and checkpoint tensors, as `models.layout` does."""
        width = self.architecture.width
        vocab = self.architecture.vocab_size
        weights = {
            path: each
            for path, each in layout(self.architecture).items()
            if path.startswith("blocks.")
        }
        weights["final_norm.weight"] = stored_as("norm.weight", width)
        weights["fc.weight"] = stored_as("fc.weight", width, len(self.layers) * self.target_width)
        if self.outputs is not None:
            weights["output.weight"] = stored_as(
                "lm_head.weight", self.outputs, width, axis="vocab"
            )
        if self.own_embedding:
            weights["embedding.weight"] = stored_as("embed_tokens.weight", vocab, width)
        return weights | self.own_layout()

    def check_fits(self, target: Model) -> None:
        """Raises if the drafter was loaded for a target of another shape."""
        theirs = target.architecture.shape if hasattr(target, "architecture") else shape_of(target)
        covers = self.subset is None or len(self.subset.columns) == theirs["vocab_size"]
        if (
            theirs["width"] != self.target_width
            or theirs["depth"] < max(self.layers, default=0)
            or not covers
        ):
            raise InputError(
                f"{self.source.name} was loaded for a target of another shape; load it for this one"
            )

    def placed(self, placement: Placement) -> Self:
        axes = self.architecture.divisible_axes | {
            "vocab": self.outputs or self.architecture.vocab_size
        }
        return dataclasses.replace(self, placement=placement.dividing(axes))

    def quantized(self, bits: int) -> Self:
        return dataclasses.replace(
            self, weights=quantized_weights(self.weights, self.layout(), self.placement, bits)
        )

    @property
    def dtype(self) -> jnp.dtype:
        return self.weights["fc.weight"].dtype

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return Arrangement.of(self.architecture, only_window=False).empty(
            batch, capacity, self.dtype, self.placement
        )

    def linear(self, path: str) -> Linear:
        return Linear(self.weights, path)

    def norm(self, path: str) -> Norm:
        return Norm(self.weights, path, self.architecture)

    def blocks(self) -> list[Block]:
        return [
            Block(self.weights, f"blocks.{number}", self.architecture, layer, self.placement)
            for number, layer in enumerate(self.architecture.layers)
        ]

    def embedded(self, target: Model, tokens: Int[Array, "batch tokens"]) -> States:
        rows = (
            self.linear("embedding").rows(tokens)
            if self.own_embedding
            else target_embeddings(target, tokens)
        )
        return self.placement.constrain(rows, "batch")

    def logits(self, target: Model, hidden: States) -> Float[Array, "batch tokens covered"]:
        if self.outputs is None:
            logits = output_layer(target, hidden)
            return logits if self.subset is None else logits[..., self.subset.ids]
        logits = self.placement.constrain(self.linear("output")(hidden), "batch", None, "vocab")
        logits = self.placement.constrain(logits, "batch")
        return fit_vocabulary(logits, target.vocab_size) if self.subset is None else logits


def attention_input(block: Block, x: States) -> States:
    return block.attention_norm(x)  # type: ignore[attr-defined]  # a block gets its modules when it is built


def attention_of(block: Block) -> Attention:
    """Returns the block's token-mixing layer, cast to `Attention`, since no drafter has any other kind."""
    return cast(Attention, block.layer.mixer)


def angles_of(block: Block, positions: Int[Array, "batch tokens"]) -> Angles | None:
    rotary = block.layer.mixer.rotary
    return None if rotary is None else rotary.angles(positions)


def target_embeddings(target: Model, tokens: Int[Array, "batch tokens"]) -> States:
    """Returns the target's embeddings of `tokens`, unscaled. `Network.check_fits` has ensured that it has `embed`."""
    return target.embed(tokens)  # type: ignore[attr-defined]


def embedding_scale(target: Model) -> float:
    """Returns the factor by which the target multiplies its embeddings: the square root of the width, for Gemma."""
    return target.architecture.embedding_scale if hasattr(target, "architecture") else 1.0


def output_layer(target: Model, hidden: States) -> Float[Array, "batch tokens vocab"]:
    """Returns the target's logits before any soft cap."""
    return getattr(target, "uncapped_logits", target.logits)(hidden)
