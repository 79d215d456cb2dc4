"""GLM-4.5 and its successors: grouped-query attention, with the experts of DeepSeek-V3."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import deepseek_v3
from mcsd_jax.models.families.base import Config, Family, partial_rotary, rotary_attention


def describe(config: Config) -> Architecture:
    own = {"window": None, "qkv_bias": config.attention_bias, "norm_heads": config.use_qk_norm}
    return deepseek_v3.with_experts(config, rotary_attention(config, partial_rotary(config), **own))


FAMILY = Family(describe, deepseek_v3.NAMES, multi_token_head=True)
