"""OLMo 3: OLMo 2 with sliding layers, and with rotary settings for each kind of layer."""

from mcsd_jax.models.families import olmo2
from mcsd_jax.models.families.base import Family

FAMILY = Family(olmo2.with_attention, olmo2.NAMES)
