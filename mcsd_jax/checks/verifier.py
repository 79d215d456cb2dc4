"""Checks that a rule keeps the target's distribution."""

import itertools
from collections.abc import Sequence

import numpy as np

from mcsd_jax.checks.enumeration import after, bias, every_proposal, random_table
from mcsd_jax.core.tree import Tree
from mcsd_jax.system.errors import InputError
from mcsd_jax.verify import Verifier, find_verifier

ROUNDING = 2e-6
# These are the trees that `check_verifier` tries. The first two are tiny, so that a counter-example is easy to read.
# The rest have one size, so that they share a compiled program.
TREES = ("1", "2", "[-1,0,0,1,1,3]", "[-1,0,0,0,0,4]", "[-1,0,1,2,2,2]", "[-1,0,0,1,2,2]")
_MAX_NODES = 8
_KINDS = ("dense", "zeros", "one-hot")


def check_verifier(
    rule: Verifier | str, *, trees: Sequence[Tree | str] = TREES, seed: int = 0
) -> None:
    """Raises `ValueError`, with a small counter-example, unless the rule's output has just the target's distribution.

    Every draft and every outcome of the rule's random tests is enumerated, over a vocabulary of 3 tokens. The
    distributions include zeros, one-hot ones and a draft that equals the target. Some children are the most likely
    tokens rather than samples, as from a greedy draft or prompt look-up.

    Args:
        trees: the shapes to try, each of up to 8 nodes. For a rule that is meant only for chains, give only chains.
        seed: chooses the random distributions.
    """
    rule = find_verifier(rule)
    random = np.random.default_rng(seed)
    parsed = [Tree.parse(tree) for tree in trees]
    if not parsed or max(tree.size for tree in parsed) > _MAX_NODES:
        raise InputError(
            f"trees must be one or more, of up to {_MAX_NODES} nodes, which is the limit"
        )
    # Under a rule such as `coupled`, the target samples first, so `p` is one-hot, and every child is a top-ranked token
    # rather than a random draw.
    shares_noise = rule.drawing.shares_noise
    every_picks = (3,) if shares_noise else (0, 1, 3)
    p_kinds = ("one-hot",) if shares_noise else _KINDS
    for tree, picks, p_kind, q_kind in itertools.product(
        parsed, every_picks, p_kinds, (*_KINDS, "equal")
    ):
        p = random_table(random, p_kind)
        q = p if q_kind == "equal" else random_table(random, q_kind)
        proposals, chances = every_proposal(tree, q, rule.drawing, picks=picks)
        found = bias(rule.judge, proposals, chances, p)
        if abs(found.error) > ROUNDING:
            children = (
                f"up to {picks} top picks at each node and then draws"
                if picks
                else "all children drawn"
            )
            raise InputError(
                f"{rule.name} is not exact: {found}. The tree is {tree}, with {children} "
                f"({rule.drawing.name.lower()}), and its root has p = {after(p, ()).round(3)} "
                f"and q = {after(q, ()).round(3)}"
            )
