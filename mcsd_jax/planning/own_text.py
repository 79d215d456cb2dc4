"""Decides whether an automatic plan also uses look-up drafts. Nothing is timed for this, so it delays no start."""

from mcsd_jax.decode.plan import Plan
from mcsd_jax.kernels.billing import Billing
from mcsd_jax.kernels.quantized import bytes_of
from mcsd_jax.models.protocol import Model, platform_of
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.planning.auto import tail_rows
from mcsd_jax.verify import INVARIANT_RULE

# Prompt look-up is used only if the model has this many bytes of weights for each token of its vocabulary. Its rounds
# pass over the vocabulary for each tree node, even when no match is found, and at this size that takes under about 3%
# of a step.
_MIN_BYTES_PER_TOKEN = 12_000
# Prompt look-up drafts a token only if its chance of acceptance is at least this, since verifying one more token costs
# a CPU up to about this share of a step.
_MIN_CHANCE = 0.2


def lookup_pays(target: Model) -> bool:
    """Returns whether prompt look-up is nearly free for this target, so that a plan may use it by default.

    That needs a round with no drafted token to cost about a plain step, and each drafted token only a little more.
    """
    if not isinstance(target, Transformer):
        return False
    if not Billing.of(target, platform_of(target)).rewards_pruning:
        return False
    weights = target.weights
    # In a mixture of experts, each drafted token would read the weights of further experts, so it is not cheap.
    has_experts = any("router" in path for path in weights)
    return not has_experts and bytes_of(weights) >= _MIN_BYTES_PER_TOKEN * target.vocab_size


def lookup_plan(slots: int) -> Plan:
    """Returns the plan that drafts by prompt look-up, for a pipeline with no draft model.

    In a full batch, a drafted token costs as much as a further row. So drafting starts only when few rows are left.
    """
    return Plan(
        verifier=INVARIANT_RULE,
        lookup=True,
        node_threshold=_MIN_CHANCE,
        tail_rows=tail_rows(slots) if slots > 1 else None,
    )
