"""OLMo 3: OLMo 2 with sliding layers, and with rotary settings for each kind of layer."""

from mcsd_jax.models.architecture import Architecture
from mcsd_jax.models.families import olmo2
from mcsd_jax.models.families.base import Config, Family
from mcsd_jax.system.errors import InputError


def describe(config: Config) -> Architecture:
    if "full_attention" not in config.rope_parameters:  # Older releases would stretch the sliding layers too.
        raise InputError("OLMo 3 needs transformers 5.15 or later; run `pip install -U transformers`")
    return olmo2.with_attention(config)


FAMILY = Family(describe, olmo2.NAMES)
