"""Gemma 3's text model."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import gemma2
from mcsd_jax.models.families.base import Config, Family


def describe(config: Config) -> Architecture:
    # A Gemma 3 config may have `attn_logit_softcapping`, but transformers never applies it in this family.
    return gemma2.describe(config, norm_heads=True, softcap=None)


FAMILY = Family(describe, gemma2.NAMES, overflows_float16=True)
