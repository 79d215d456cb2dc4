"""Acceptance rules. A new one is a file here and a line in `VERIFIERS`."""

from mcsd_jax.core.proposal import Drawing
from mcsd_jax.system.errors import InputError
from mcsd_jax.verify import coupled, naive, traversal, univer, with_replacement, without_replacement
from mcsd_jax.verify.base import Verdict, Verifier

__all__ = [
    "INVARIANT_RULE",
    "VERIFIERS",
    "Verdict",
    "Verifier",
    "find_verifier",
    "is_drafter_invariant",
]

# Under this verifier a seed gives the same tokens whatever is drafted. Automatic plans use it, so that the choice of
# tree, which depends on timings, never changes the output.
INVARIANT_RULE = "coupled"

VERIFIERS = {
    rule.name: rule
    for rule in (
        Verifier(Drawing.WITHOUT_REPLACEMENT, without_replacement.judge, "without_replacement"),
        Verifier(Drawing.WITH_REPLACEMENT, with_replacement.judge, "with_replacement"),
        Verifier(Drawing.WITH_REPLACEMENT, naive.judge, "naive"),
        Verifier(Drawing.WITHOUT_REPLACEMENT, naive.judge, "naive_without_replacement"),
        Verifier(Drawing.WITHOUT_REPLACEMENT, traversal.judge, "traversal"),
        Verifier(Drawing.PICKS_THEN_ONE, univer.judge, "univer"),
        Verifier(Drawing.COUPLED, coupled.judge, INVARIANT_RULE),
    )
}


def find_verifier(verifier: str | Verifier) -> Verifier:
    if isinstance(verifier, Verifier):
        return verifier
    if not isinstance(verifier, str) or verifier not in VERIFIERS:
        raise InputError(
            f"verifier must be one of {', '.join(VERIFIERS)}, or a Verifier; got {verifier!r}"
        )
    return VERIFIERS[verifier]


def is_drafter_invariant(verifier: str | Verifier) -> bool:
    """Returns whether the rule guarantees that a seed gives the same tokens with every drafter and every tree.

    Such a rule never reads the draft's distribution `q`, and the tree may then depend on anything, even on timings.
    """
    return find_verifier(verifier) == VERIFIERS[INVARIANT_RULE]
