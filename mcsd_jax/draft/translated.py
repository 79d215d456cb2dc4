"""A draft model with another tokenizer, made to read and to score the target's token ids."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.protocol import Backbone, Model, Output, backbone, feed
from mcsd_jax.models.source import Source

AnyDraft = TypeVar("AnyDraft")

NO_COLUMN = np.iinfo(np.int32).max


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TranslatedDraft(Backbone):
    """A draft model with another tokenizer, wrapped to read and score the target's ids. `translate_draft` makes one.

    It works wherever a draft model does. Each of the target's tokens is mapped to exactly one of the draft's, so
    positions, trees and caches need no translation.

    Attributes:
        model: the draft, over its own vocabulary.
        inputs: for each of the target's tokens, the id that the draft reads in its place.
        columns: for each of the target's tokens, the draft's id with the same spelling, or else `NO_COLUMN`.
        vocabulary: a digest of the target's vocabulary.
    """

    model: Model
    inputs: Int[Array, "vocab"]
    columns: Int[Array, "vocab"]
    vocabulary: str = dataclasses.field(metadata={"static": True})

    eos_ids = ()  # Only the target's end tokens end an answer.

    @property
    def vocab_size(self) -> int:
        return len(self.columns)

    @property
    def context_length(self) -> int:
        return self.model.context_length

    @property
    def placement(self) -> Placement:  # type: ignore[override]
        return backbone(self.model).placement

    @property
    def source(self) -> Source:  # type: ignore[override]
        """The draft's name and config, without its tokenizer's location, since this model uses the target's ids."""
        return dataclasses.replace(backbone(self.model).source, location=None)

    @property
    def keeps_zero_states(self) -> bool:
        return backbone(self.model).keeps_zero_states

    def __call__(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        mask: Bool[Array, "batch tokens tokens"],
        cache: PyTree,
    ) -> tuple[Float[Array, "batch tokens width"], PyTree]:
        output = feed(self, tokens, positions, mask, cache)
        return output.hidden, output.entries

    def forward(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        mask: Bool[Array, "batch tokens tokens"] | None,
        cache: PyTree,
        layers: tuple[int, ...],
        live: Bool[Array, "batch tokens"] | None,
    ) -> Output:
        return feed(self.model, self.inputs[tokens], positions, mask, cache, layers, live)

    def embed(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens width"]:
        return backbone(self.model).embed(self.inputs[tokens])

    def logits(
        self, hidden: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch tokens vocab"]:
        """Returns logits over the target's vocabulary. A token that the draft lacks gets -inf, so is never drawn."""
        return jnp.take(
            self.model.logits(hidden), self.columns, axis=-1, mode="fill", fill_value=-np.inf
        )

    def init_cache(self, batch: int, capacity: int) -> PyTree:
        return self.model.init_cache(batch, capacity)


def untranslated(draft: AnyDraft) -> AnyDraft | Model:
    """Returns the model inside a `TranslatedDraft` (one adapted to another tokenizer), and any other draft as it is."""
    return draft.model if isinstance(draft, TranslatedDraft) else draft


def with_model_changed(draft: AnyDraft, change: Callable[..., AnyDraft]) -> AnyDraft:
    """Returns `change(draft)`. For a `TranslatedDraft`, it changes the inner model and keeps the mapping of ids."""
    if isinstance(draft, TranslatedDraft):
        return dataclasses.replace(draft, model=change(draft.model))  # type: ignore[arg-type,return-value]
    return change(draft)
