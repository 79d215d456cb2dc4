"""Decides whether an automatic plan also uses look-up drafts. Nothing is timed for this, so it delays no start."""

from mcsd_jax.decode.plan import Plan
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.models.protocol import Model, platform_of
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.planning.auto import tail_rows
from mcsd_jax.verify import INVARIANT_RULE

# With look-up, every round passes over the vocabulary for each node, even if it has no guess. That takes under about 3%
# of a step, if the model has this many bytes of weights for each token of its vocabulary.
_MIN_BYTES_PER_TOKEN = 12_000
# A guess is proposed only if its chance of acceptance is at least this, since one more token costs a CPU up to about
# this share of a step.
_MIN_CHANCE = 0.2


def lookup_pays(target: Model) -> bool:
    """Returns whether a round with no guess costs the target about a plain step, and a guess only a little more."""
    if not isinstance(target, Transformer):
        return False
    if not Billing.of(target, platform_of(target)).rewards_pruning:
        return False
    weights = target.weights
    # In a mixture of experts, each guess would read the weights of further experts.
    has_experts = any("router" in path for path in weights)
    return not has_experts and bytes_of(weights) >= _MIN_BYTES_PER_TOKEN * target.vocab_size


def lookup_plan(slots: int) -> Plan:
    """Returns the look-up plan for a pipeline with no draft model.

    In a full batch, a guess costs as much as a whole further row. So only the last few running rows get guesses.
    """
    return Plan(
        verifier=INVARIANT_RULE,
        lookup=True,
        node_threshold=_MIN_CHANCE,
        tail_rows=tail_rows(slots) if slots > 1 else None,
    )
