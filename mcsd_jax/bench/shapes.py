"""Models with random weights in well-known shapes, for timing without a download."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from mcsd_jax.checkpoints.load import Checkpoint, check_fits, draft_placement, resolve_dtype
from mcsd_jax.core.errors import InputError
from mcsd_jax.core.sharding import Placement
from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import Weight, layout
from mcsd_jax.models.transformer import Source, Transformer


def _llama(
    layers: int, width: int, ff: int, heads: int, kv_heads: int, vocab: int, *, tied: bool = False
) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": ff,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    }


# Sizes from each model's published config.
SHAPES = {
    "llama-68m": _llama(2, 768, 3072, 12, 12, 32000),
    "llama-2-7b": _llama(32, 4096, 11008, 32, 32, 32000),
    "llama-2-13b": _llama(40, 5120, 13824, 40, 40, 32000),
    "llama-2-70b": _llama(80, 8192, 28672, 64, 8, 32000),
    "llama-3-8b": _llama(32, 4096, 14336, 32, 8, 128256),
    "llama-3-70b": _llama(80, 8192, 28672, 64, 8, 128256),
    "llama-3.2-1b": _llama(16, 2048, 8192, 32, 8, 128256, tied=True),
    "llama-3.2-3b": _llama(28, 3072, 8192, 24, 8, 128256, tied=True),
    "smollm2-135m": _llama(30, 576, 1536, 9, 3, 49152, tied=True),
    "smollm2-360m": _llama(32, 960, 2560, 15, 5, 49152, tied=True),
    "smollm2-1.7b": _llama(24, 2048, 8192, 32, 32, 49152, tied=True),
}


def shape_config(name: str) -> dict[str, Any]:
    """The config of one of `SHAPES`, or of any checkpoint, of which only the config is fetched."""
    try:
        return SHAPES.get(name.lower()) or dict(Checkpoint.open(name).source.config)
    except InputError as error:
        raise InputError(f"{error}; the named architectures are {', '.join(SHAPES)}") from None


def random_pair(
    target: str, draft: str | None, dtype: Any, mesh: Mesh | None
) -> tuple[Transformer, Transformer | None]:
    """Placed on the mesh as a `Pipeline` places them."""
    drafter = (
        None if draft is None else random_model(draft, dtype, draft_placement(describe(shape_config(draft)), mesh))
    )
    return random_model(target, dtype, Placement.on(mesh)), drafter


def random_model(name: str, dtype: Any, placement: Placement) -> Transformer:
    """Each device makes its own share of the weights."""
    source = Source(shape_config(name), name=name)
    architecture = describe(source.config)
    placement = placement.dividing(architecture.divisible_axes)
    dtype = resolve_dtype(dtype, architecture, "bfloat16", placement)
    check_fits(name, architecture, dtype, placement)

    def make(index: int, weight: Weight) -> jax.Array:
        return _noise(index, weight.shape, dtype, placement, weight.axes)

    weights = {path: make(index, weight) for index, (path, weight) in enumerate(layout(architecture).items())}
    return Transformer(architecture, weights, source, placement)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _noise(
    seed: int, shape: tuple[int, ...], dtype: Any, placement: Placement, axes: tuple[str | None, ...]
) -> jax.Array:
    # A scrambled outer product: a true draw for each of billions of weights would take a CPU minutes.
    row_key, column_key = jax.random.split(jax.random.key(seed))
    product = jax.random.normal(row_key, (*shape[:-1], 1)) * jax.random.normal(column_key, shape[-1:]) * 1e3
    return placement.constrain((0.1 * (product - jnp.round(product))).astype(dtype), *axes)
