"""The protocol that a target or draft model must follow, and `feed`, through which the package calls any model."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.kernels.hardware import Device
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.models.cache.full import Cache, KeyValues
from mcsd_jax.models.source import Source
from mcsd_jax.system.errors import InputTypeError

_MEMBERS = ("vocab_size", "context_length", "eos_ids", "__call__", "logits", "init_cache")


class Output(NamedTuple):
    """What a call of a model gives.

    Attributes:
        hidden: the last hidden states, for `model.logits`.
        entries: what these tokens would add to the KV cache: `KeyValues`, or one set for each kind of layer's cache.
        states: the residual stream at the input of each requested layer. The index one past the last layer gives that
            last layer's output.
    """

    hidden: Float[Array, "batch tokens width"]
    entries: PyTree
    states: tuple[Float[Array, "batch tokens width"], ...] = ()


@runtime_checkable
class Model(Protocol):
    """A target or draft model: any pytree with these members. It sees a tree only as tokens, positions and a mask.

    Some members are optional. A sharded model has a `placement`. A target whose layers a drafter reads has
    `with_states`, which takes the arguments of `__call__` and then the layers' numbers, and returns an `Output`. For a
    drafter that is loaded from a checkpoint, the target also needs `embed`, from tokens to embeddings, and `depth`, the
    number of layers. `check_model` tests an implementation.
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
        """Returns the hidden states, and the keys and values of these tokens.

        Token `i` attends to the cache, which is read-only, and to token `j` where `mask[:, i, j]` is set. `attend`
        implements such attention.
        """

    def logits(
        self, hidden: Float[Array, "batch tokens width"]
    ) -> Float[Array, "batch tokens vocab"]:
        """Returns the scores of the next token."""

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """Returns an empty KV cache with room for at least `capacity` tokens in each row, as `Cache.empty` does.

        Layers of several kinds may have a cache each, in a tuple or a dict. A call then returns its keys and values
        in the same structure.
        """


class Backbone:
    """A `Model` with all the optional members. `Transformer` is one, and `backbone()` wraps a user's model as one."""

    placement: Placement
    source: Source

    @property
    def some_weights(self) -> PyTree:
        """A few of the weights, from which to read the model's device. Flattening the whole model can take
        milliseconds.
        """
        return self

    @property
    def keeps_zero_states(self) -> bool:
        """Whether a token whose hidden state is all zeros stays so through every layer, which lets kernels skip
        padding.

        That fails for a model with layer norms, recurrent layers, or biases on its layers' outputs.
        """
        return False

    def forward(
        self,
        tokens: Int[Array, "batch tokens"],
        positions: Int[Array, "batch tokens"],
        mask: Bool[Array, "batch tokens tokens"] | None,
        cache: PyTree,
        layers: tuple[int, ...],
        live: Bool[Array, "batch tokens"] | None,
    ) -> Output:
        """Runs the layers. The arguments are those of `feed`."""
        raise NotImplementedError

    def embed(self, tokens: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens width"]:
        raise NotImplementedError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _UserModel(Backbone):
    """Wraps a user's own model, adding defaults for the optional members that it lacks."""

    model: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "model"), name)

    def __call__(self, *arguments: Any) -> tuple[Array, KeyValues]:
        return self.model(*arguments)

    @property
    def placement(self) -> Placement:  # type: ignore[override]
        return getattr(self.model, "placement", Placement())

    @property
    def source(self) -> Source:  # type: ignore[override]
        source = getattr(self.model, "source", None)
        return source if isinstance(source, Source) else Source({}, name=type(self.model).__name__)

    def forward(
        self,
        tokens: Array,
        positions: Array,
        mask: Array | None,
        cache: PyTree,
        layers: tuple[int, ...],
        live: object,
    ) -> Output:
        if mask is None:
            _, mask = causal(*tokens.shape)
        arguments = tokens, positions, mask, cache
        if not layers:
            return Output(*self.model(*arguments))
        if not hasattr(self.model, "with_states"):
            raise InputTypeError(
                f"the drafter reads layers {layers}, but {self.source.name} has no with_states"
            )
        return self.model.with_states(*arguments, layers)

    def embed(self, tokens: Array) -> Array:
        """Returns the tokens' embeddings, or an array of width 0 if the model has no `embed`."""
        if hasattr(self.model, "embed"):
            return self.model.embed(tokens)
        return jnp.zeros((*tokens.shape, 0))


def backbone(model: object) -> Backbone:
    return model if isinstance(model, Backbone) else _UserModel(model)


def require_model(model: object, name: str) -> None:
    """Raises unless `model` has every member of the protocol."""
    if missing := [member for member in _MEMBERS if not hasattr(model, member)]:
        raise InputTypeError(
            f"{name} must be a model, as load_model returns or mcsd.Model describes; "
            f"this {type(model).__name__} has no {', '.join(missing)}"
        )


def placement_of(model: object) -> Placement:
    return backbone(model).placement


def devices_of(model: Model) -> list[Device]:
    """Returns the devices on which a model's calls run. It cannot be used inside a trace."""
    placement = placement_of(model)
    leaves = jax.tree.leaves(backbone(model).some_weights) if placement.mesh is None else []
    held = (leaf.devices() for leaf in leaves if isinstance(leaf, jax.Array))
    return list(next(held, None) or placement.devices)


def platform_of(model: Model) -> Platform:
    return Platform.of(devices_of(model)[0])


def causal(
    batch: int, width: int
) -> tuple[Int[Array, "batch width"], Bool[Array, "batch width width"]]:
    """Returns the positions 0 to `width - 1` for each row, and the causal attention mask."""
    positions = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), (batch, width))
    return positions, positions[:, :, None] >= positions[:, None, :]


def feed(
    model: Model,
    tokens: Int[Array, "batch tokens"],
    positions: Int[Array, "batch tokens"],
    mask: Bool[Array, "batch tokens tokens"] | None,
    cache: PyTree,
    layers: Sequence[int] = (),
    live: Bool[Array, "batch tokens"] | None = None,
) -> Output:
    """Runs any model on some tokens. The `Output` also has the residual stream at the input of each of `layers`.

    Under `jit`, layers whose results the caller never reads are optimised away.

    Args:
        mask: None means ordinary text, in which each token sees those before it.
        live: true for real tokens. The results for padding are meaningless, so `mask` must hide it from real tokens.
    """
    # JAX gives NaN for an out-of-range look-up, even at padding, so we clip the ids and the positions.
    tokens = tokens.clip(0, model.vocab_size - 1)
    positions = positions.clip(0, model.context_length - 1)
    output = backbone(model).forward(tokens, positions, mask, cache, tuple(layers), live)
    chex.assert_equal_shape_prefix(
        [tokens, output.hidden, *output.states], 2, custom_message="the model's states"
    )
    return output
