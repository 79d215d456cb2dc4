"""Ministral 3 and Devstral 2: Mistral, with queries that are scaled up beyond the pre-training context length."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families.base import (
    LLAMA_NAMES,
    Config,
    Family,
    partial_rotary,
    rotary_attention,
    rotary_model,
)
from mcsd_jax.models.layers.attention import QueryGrowth
from mcsd_jax.system.errors import InputError


def describe(config: Config) -> Architecture:
    rope = config.rope_parameters
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise InputError("the config sets partial_rotary_factor, which this family does not follow")
    growth = None
    if rate := rope.get("llama_4_scaling_beta"):
        period = rope.get("original_max_position_embeddings")
        if not isinstance(period, int) or period < 1:
            raise InputError(
                f"llama_4_scaling_beta needs a positive original_max_position_embeddings, got {period!r}"
            )
        growth = QueryGrowth(rate, period)
    rotary = partial_rotary(config, llama_4_scaling_beta=None)
    return rotary_model(
        config, rotary_attention(config, rotary, window=config.sliding_window, query_growth=growth)
    )


FAMILY = Family(describe, LLAMA_NAMES)
