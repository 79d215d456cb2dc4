"""The tree that `generate` takes when it is given none. It measures nothing, so it goes by the kind of drafter."""

import dataclasses

from mcsd_jax.core.proposal import Drawing
from mcsd_jax.core.tree import MAX_DEPTH, DynamicTree, Tree
from mcsd_jax.decode.arguments import DEFAULT_STOP_THRESHOLD
from mcsd_jax.decode.plan import Plan
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.kernels.platforms import Platform
from mcsd_jax.verify import find_verifier

# These trees suit an accelerator, where scoring a few dozen nodes costs little more than scoring one. An EAGLE-like
# drafter gets a deeper tree than a draft model, since each level costs it only about one layer.
_FOR_DRAFT_MODEL = DynamicTree(size=32, depth=5, beam=4)
_FOR_STEPPING_DRAFTER = DynamicTree(size=32, depth=8, beam=4)
_MIN_BLOCK_NODES = 32
_BLOCK_BEAM = 4
_FIXED = Tree.parse("4x2x2")

# These trees suit a CPU, where every further node makes the target's call slower.
_SMALL = DynamicTree(size=4, depth=3)
_SMALL_FIXED = Tree.chain(3)


def with_default_tree(plan: Plan, drafter: Drafter, platform: Platform) -> Plan:
    """Returns `plan` with a tree that suits the drafter, the platform and the plan's verifier."""
    expander = drafter.expander if isinstance(drafter, TreeDrafter) else None
    # Under the UniVer verifier, a node's last child is sampled, and the others are the draft's most likely tokens. A
    # dynamic tree would usually prune the sampled one, so the default is a fixed tree. Scoring without tree attention
    # needs one too.
    is_fixed = (
        not plan.tree_attention or find_verifier(plan.verifier).drawing is Drawing.PICKS_THEN_ONE
    )
    if expander is not None and expander.one_pass and expander.most_depth:
        return _as_deep_as_block(plan, min(expander.most_depth, MAX_DEPTH), platform, is_fixed)
    tree: Tree | DynamicTree
    if is_fixed:
        tree = _FIXED if platform.cheap_nodes or not plan.tree_attention else _SMALL_FIXED
    elif platform.cheap_nodes:
        tree = _FOR_DRAFT_MODEL if expander is None or expander.models else _FOR_STEPPING_DRAFTER
    else:
        tree = _SMALL
    return dataclasses.replace(plan, tree=str(tree))


def _as_deep_as_block(plan: Plan, depth: int, platform: Platform, is_fixed: bool) -> Plan:
    """Returns `plan` with a tree of `depth` levels, for a drafter such as DFlash that drafts them all in one pass."""
    if platform.cheap_nodes and not is_fixed:
        tree = DynamicTree(
            size=max(_MIN_BLOCK_NODES, 2 * (depth + 1)), depth=depth, beam=_BLOCK_BEAM
        )
        return dataclasses.replace(plan, tree=str(tree))
    # On a CPU every node slows the target's call, so drafting stops as soon as a rejection is likely.
    stops_early = plan.tree_attention and not platform.cheap_nodes
    stop_threshold = DEFAULT_STOP_THRESHOLD if stops_early else None
    return dataclasses.replace(plan, tree=str(Tree.chain(depth)), stop_threshold=stop_threshold)
