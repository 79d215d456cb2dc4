"""What the drafters that read the target's hidden states share: a few layers, between the target's own tables."""

import abc
import dataclasses
from typing import Any, Self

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
from mcsd_jax.models.layers.block import Block
from mcsd_jax.models.layers.modules import Linear, Norm
from mcsd_jax.models.layout import Piece, Weight, layout
from mcsd_jax.models.protocol import Model
from mcsd_jax.models.scoring import shape_of
from mcsd_jax.models.shrink import quantized_weights
from mcsd_jax.models.transformer import Source
from mcsd_jax.system.errors import InputError


def stored_as(name: str, *shape: int, axis: str | None = None) -> Weight:
    """A weight that a checkpoint keeps whole. `axis` names its first, if a mesh may split that."""
    return Weight(shape, (axis, *[None] * (len(shape) - 1)), (Piece(name, shape),))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Network(Expander):
    """Without its `weights` it is a design, whose `layout` says which it needs.

    Attributes:
        architecture: that of its own layers.
        layers, target_width: the target's states that it reads.
        outputs: the rows of its own output layer, or None if it borrows the target's.
        own_embedding: false if it borrows the target's.
    """

    weights: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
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
        """The weights that it adds to those of ordinary layers, or has in another shape."""

    def layout(self) -> dict[str, Weight]:
        """Every weight by its path, as `models.layout` gives a model's."""
        width, vocab = self.architecture.width, self.architecture.vocab_size
        weights = {path: each for path, each in layout(self.architecture).items() if path.startswith("blocks.")}
        weights["final_norm.weight"] = stored_as("norm.weight", width)
        weights["fc.weight"] = stored_as("fc.weight", width, len(self.layers) * self.target_width)
        if self.outputs is not None:
            weights["output.weight"] = stored_as("lm_head.weight", self.outputs, width, axis="vocab")
        if self.own_embedding:
            weights["embedding.weight"] = stored_as("embed_tokens.weight", vocab, width)
        return weights | self.own_layout()

    def check_fits(self, target: Any) -> None:
        """Raise if it was loaded for a target of another shape."""
        theirs = target.architecture.shape if hasattr(target, "architecture") else shape_of(target)
        covers = self.subset is None or len(self.subset.columns) == theirs["vocab_size"]
        if theirs["width"] != self.target_width or theirs["depth"] < max(self.layers, default=0) or not covers:
            raise InputError(f"{self.source.name} was loaded for a target of another shape; load it for this one")

    def placed(self, placement: Placement) -> Self:
        axes = self.architecture.divisible_axes | {"vocab": self.outputs or self.architecture.vocab_size}
        return dataclasses.replace(self, placement=placement.dividing(axes))

    def quantized(self, bits: int) -> Self:
        return dataclasses.replace(self, weights=quantized_weights(self.weights, self.layout(), self.placement, bits))

    @property
    def dtype(self) -> jnp.dtype:
        return self.weights["fc.weight"].dtype

    def empty_cache(self, batch: int, capacity: int) -> Cache:
        return Arrangement.of(self.architecture, lean=False).empty(batch, capacity, self.dtype, self.placement)

    def linear(self, path: str) -> Linear:
        return Linear(self.weights, path)

    def norm(self, path: str) -> Norm:
        return Norm(self.weights, path, self.architecture)

    def blocks(self) -> list[Any]:
        return [
            Block(self.weights, f"blocks.{number}", self.architecture, layer, self.placement)
            for number, layer in enumerate(self.architecture.layers)
        ]

    def embedded(self, target: Any, tokens: Int[Array, "batch tokens"]) -> States:
        rows = self.linear("embedding").rows(tokens) if self.own_embedding else target.embed(tokens)
        return self.placement.constrain(rows, "batch")

    def logits(self, target: Model, hidden: States) -> Float[Array, "batch tokens covered"]:
        if self.outputs is None:
            return output_layer(target, hidden)
        logits = self.placement.constrain(self.linear("output")(hidden), "batch", None, "vocab")
        logits = self.placement.constrain(logits, "batch")
        return fit_vocabulary(logits, target.vocab_size) if self.subset is None else logits


def output_layer(target: Model, hidden: States) -> Float[Array, "batch tokens vocab"]:
    """The target's logits before any cap on their size."""
    return getattr(target, "uncapped_logits", target.logits)(hidden)
