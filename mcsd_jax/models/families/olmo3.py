"""OLMo 3: OLMo 2 with sliding layers. Its rotary scaling applies only to the full ones, as `spellings.py` arranges."""

from mcsd_jax.models.families import olmo2
from mcsd_jax.models.families.base import Family

FAMILY = Family(olmo2.with_attention, olmo2.NAMES)
