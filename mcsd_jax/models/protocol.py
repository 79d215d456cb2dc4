"""What a model must offer to serve as target or draft."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.system.errors import InputTypeError


class Output(NamedTuple):
    """What a call of a model gives.

    Attributes:
        hidden: the last hidden states, for `model.logits`.
        entries: what these tokens would add to the cache: `KeyValues`, or those of each of its groups.
        states: for each layer that was asked for, the residual stream that enters it. After the last comes one more.
    """

    hidden: Float[Array, "batch tokens width"]
    entries: Any
    states: tuple[Float[Array, "batch tokens width"], ...] = ()


@runtime_checkable
class Model(Protocol):
    """Any pytree with these members. It never sees a tree, only tokens with positions and a mask.

    A sharded model also has a `placement`. One whose layers a drafter may read also has `with_states`, which takes
    the arguments of `__call__` and then the layers, and returns an `Output`. A loaded drafter also needs
    `embed`, from tokens to embeddings, and `depth`, the number of layers. `check_model` tests an implementation.
    """

    @property
    def vocab_size(self) -> int:
        """The length of a row of logits."""

    @property
    def context_length(self) -> int:
        """The most tokens that a sequence may have."""

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer."""

    def __call__(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        mask: Bool[Array, "batch tokens tokens"],
        cache: Cache | None,
    ) -> tuple[Float[Array, "batch tokens width"], KeyValues]:
        """Hidden states, and the keys and values of these tokens.

        Token `i` sees the cache, which is read-only, and token `j` where `mask[:, i, j]` is set. `attend` does that.
        """

    def logits(self, hidden: Float[Array, "batch tokens width"]) -> Float[Array, "batch tokens vocab"]:
        """The scores of the next token."""

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache with at least `capacity` slots per row, as `Cache.empty` makes.

        Layers of several kinds may have a group each, in a tuple or a dict. A call's entries then come in one alike.
        """


def require_model(model: Any, name: str) -> None:
    """Raise unless `model` has every member of the protocol."""
    members = ("vocab_size", "context_length", "eos_ids", "__call__", "logits", "init_cache")
    if missing := [member for member in members if not hasattr(model, member)]:
        raise InputTypeError(
            f"{name} must be a model, as load_model returns or mcsd.Model describes; "
            f"this {type(model).__name__} has no {', '.join(missing)}"
        )


def placement_of(model: Model) -> Placement:
    return getattr(model, "placement", Placement())


def devices_of(model: Model) -> list[Any]:
    """Where a model's calls run. For use outside a trace."""
    placement = placement_of(model)
    held = (leaf.devices() for leaf in jax.tree.leaves(model) if isinstance(leaf, jax.Array) and placement.mesh is None)
    return list(next(held, None) or placement.devices)


def platform_of(model: Model) -> Platform:
    return Platform.of(devices_of(model)[0])


def causal(batch: int, width: int) -> tuple[Int[Array, "batch width"], Bool[Array, "batch width width"]]:
    """The positions and mask of ordinary text."""
    positions = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), (batch, width))
    return positions, positions[:, :, None] >= positions[:, None, :]


def feed(
    model: Model,
    tokens: Int[Array, "batch tokens"],
    positions: Int[Array, "batch tokens"],
    mask: Bool[Array, "batch tokens tokens"] | None,
    cache: Any,
    layers: Sequence[int] = (),
    live: Bool[Array, "batch tokens"] | None = None,
) -> Output:
    """Call any model, and get the states that enter `layers` too. Layers that nothing then reads cost nothing.

    A `mask` of None means ordinary text, in which each token sees those before it. Tokens that are not `live` get
    results that mean nothing, so no live token may see one.
    """
    if mask is None and not getattr(model, "is_recurrent", False):
        mask = causal(*tokens.shape)[1]
    # In range, since a look-up out of range gives NaN even for padding.
    arguments = tokens.clip(0, model.vocab_size - 1), positions.clip(0, model.context_length - 1), mask, cache
    if layers and not hasattr(model, "with_states"):
        raise InputTypeError(f"the drafter reads layers {tuple(layers)}, but {type(model).__name__} has no with_states")
    own: Any = model
    if getattr(model, "skips_padding", False):
        output = own.with_states(*arguments, tuple(layers), live)
    else:
        output = own.with_states(*arguments, tuple(layers)) if layers else Output(*own(*arguments))
    chex.assert_equal_shape_prefix([tokens, output.hidden, *output.states], 2, custom_message="the model's states")
    return output
