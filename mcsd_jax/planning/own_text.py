"""Where an automatic plan also drafts from a request's own text. This takes no timing, so it delays no start."""

from mcsd_jax.decode.plan import COUPLED, Plan
from mcsd_jax.decode.score import skips_padding
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.models.protocol import Model, platform_of
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.planning.auto import tail_rows

# Even a round with no guess passes over the vocabulary for each node. With this many bytes of weights for each token of
# the vocabulary, that takes under about 3% of a step.
_MIN_BYTES_PER_TOKEN = 12_000
_MIN_CHANCE = 0.2  # A further token costs a CPU up to about this share of a step.


def lookup_pays(target: Model) -> bool:
    """Returns whether a round with no guess costs the target about a plain step, and a guess only a little more."""
    if not isinstance(target, Transformer) or not skips_padding(target, platform_of(target)):
        return False
    weights = target.weights
    # Each guess would make it read further experts.
    has_experts = any("router" in path for path in weights)
    return not has_experts and bytes_of(weights) >= _MIN_BYTES_PER_TOKEN * target.vocab_size


def lookup_plan(slots: int) -> Plan:
    """Returns the plan with no draft model. In a full batch a guess costs as much as a row, so only a tail guesses."""
    return Plan(
        verifier=COUPLED,
        lookup=True,
        node_threshold=_MIN_CHANCE,
        tail_rows=tail_rows(slots) if slots > 1 else None,
    )
