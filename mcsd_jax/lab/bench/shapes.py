"""Models with random weights in well-known shapes, for timing without a download."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import PyTree

from mcsd_jax.core.sharding import Placement
from mcsd_jax.core.subset import Subset
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.loading.drafter_configs import OURS, design_of, usual_layers
from mcsd_jax.loading.drafters import DrafterFiles, beside
from mcsd_jax.loading.files import CheckpointError
from mcsd_jax.loading.load import Checkpoint, draft_placement, resolve_dtype
from mcsd_jax.loading.weights import check_fits, rounded_in_turn
from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import describe
from mcsd_jax.models.layout import Layout, layout
from mcsd_jax.models.transformer import Source, Transformer
from mcsd_jax.system.errors import InputError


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


# These sizes come from each model's published config.
SHAPES = {
    "tiny": _llama(3, 64, 128, 4, 2, 256),  # This one is only for trying a command out.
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
    # `transformers` has these sizes as its defaults.
    "smollm3-3b": {"model_type": "smollm3"},
    "mixtral-8x7b": {"model_type": "mixtral"},
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},
    "qwen3.5-35b-a3b": {"model_type": "qwen3_5_moe_text"},
    "qwen3-30b-a3b": _llama(48, 2048, 6144, 32, 4, 151936)
    | {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "num_experts": 128,
        "moe_intermediate_size": 768,
    },
    "gemma-4-e2b": _llama(35, 1536, 6144, 8, 1, 262144, tied=True)
    | {"model_type": "gemma4_text", "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
}
_BLOCKS = {"num_hidden_layers": 5, "mask_token_id": 0}
_DFLASH2 = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
# These are the usual sizes of published drafters. A drafter's layers are as wide as its target's.
DRAFTERS: dict[str, dict[str, Any]] = {
    "eagle3": {"draft_vocab_size": 32000},
    "dflash": {**_BLOCKS, "block_size": 16},
    "dflash2": {**_BLOCKS, "block_size": 8, **_DFLASH2},
    "dspark": {**_BLOCKS, "block_size": 7, "markov_rank": 256, "enable_confidence_head": True},
}


def shape_config(name: str) -> dict[str, Any]:
    """Returns the config of one of `SHAPES`, or of any checkpoint. No weights are fetched."""
    try:
        return SHAPES.get(name.lower()) or dict(Checkpoint.open(name).source.config)
    except InputError as error:
        raise InputError(
            f"{error}; the named architectures are {', '.join(SHAPES)}, and the drafters {', '.join(DRAFTERS)}"
        ) from None


def random_pair(
    target: str,
    draft: str | None,
    dtype: DTypeLike,
    mesh: Mesh | None,
    *,
    target_bits: int | None = None,
) -> tuple[Transformer, Transformer | TreeDrafter | None]:
    """Returns a target and a draft with random weights, placed on the mesh as a `Pipeline` places them."""
    design = None if draft is None else drafter_design(draft, describe(shape_config(target)))
    drafted = None
    if draft is not None and design is None:
        drafted = random_model(
            draft, dtype, draft_placement(layout(describe(shape_config(draft))), mesh)
        )
    model = random_model(target, dtype, Placement.on(mesh), bits=target_bits)
    return model, drafted if design is None else random_drafter(design, model)


def drafter_design(name: str, target: Architecture) -> Network | None:
    """Returns the architecture of a drafter, without weights, or None if `name` is an ordinary draft model.

    `name` is a checkpoint, or a key of `DRAFTERS`, which is then sized to fit the target.
    """
    if name.lower() not in DRAFTERS:
        found = None
        # A name that cannot be opened is treated as a draft model's here. `shape_config` raises for it later, with an
        # error that lists the valid names.
        with contextlib.suppress(CheckpointError):
            found = None if name.lower() in SHAPES else DrafterFiles.find(name)
        return None if found is None else found.design(target.shape, None, None)
    settings = DRAFTERS[name.lower()]
    depth = len(target.layers)
    config = (
        _llama(1, target.width, target.ff_width, target.heads, target.kv_heads, target.vocab_size)
        | settings
    )
    layers = (
        np.linspace(1, depth, 5).astype(int).tolist()
        if "block_size" in settings
        else usual_layers(depth)
    )
    config |= {"head_dim": target.head_dim, "architectures": [name], OURS: {"layers": layers}}
    config["draft_vocab_size"] = min(
        config.get("draft_vocab_size", target.vocab_size), target.vocab_size
    )
    return dataclasses.replace(design_of(config, **target.shape), source=Source(config, name=name))


def random_drafter(design: Network, target: Transformer) -> TreeDrafter:
    design = beside(design, target)
    covered = design.outputs or target.vocab_size
    subset = (
        Subset.of(np.arange(covered), target.vocab_size) if covered < target.vocab_size else None
    )
    weights = _random_weights(design.source.name, design.layout(), target.dtype, design.placement)
    return TreeDrafter(dataclasses.replace(design, weights=weights, subset=subset))


def random_model(
    name: str, dtype: DTypeLike, placement: Placement, *, bits: int | None = None
) -> Transformer:
    """Returns a model with random weights. Each device makes its own share of them."""
    source = Source(shape_config(name), name=name)
    architecture = describe(source.config)
    placement = placement.dividing(architecture.divisible_axes)
    dtype = resolve_dtype(dtype, architecture, "bfloat16", placement)
    weights = _random_weights(name, layout(architecture), dtype, placement, bits=bits)
    return Transformer(architecture, weights, source, placement)


def _random_weights(
    name: str, needed: Layout, dtype: jnp.dtype, placement: Placement, *, bits: int | None = None
) -> dict[str, PyTree]:
    check_fits(name, needed, dtype, placement, bits=bits)
    weights = (
        (path, _noise(index, each.shape, dtype, placement, each.axes_on(placement)))
        for index, (path, each) in enumerate(needed.items())
    )
    return rounded_in_turn(weights, needed, placement, bits)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _noise(
    seed: int,
    shape: tuple[int, ...],
    dtype: DTypeLike,
    placement: Placement,
    axes: tuple[str | None, ...],
) -> jax.Array:
    # The weights are the fractional part of an outer product of two random vectors, which looks random enough. A
    # true draw for each of billions of weights would take minutes on a CPU.
    row_key, column_key = jax.random.split(jax.random.key(seed))
    product = (
        jax.random.normal(row_key, (*shape[:-1], 1))
        * jax.random.normal(column_key, shape[-1:])
        * 1e3
    )
    return placement.constrain((0.1 * (product - jnp.round(product))).astype(dtype), *axes)
