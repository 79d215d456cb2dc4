"""From the arguments of `generate` to a checked decoder and rows."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mcsd_jax.core.arrays import (
    AnyArray,
    as_array,
    checked_tokens,
    is_concrete,
    per_row,
    standard_promotion,
    whole_number,
)
from mcsd_jax.core.errors import InputError, InputTypeError
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.tree import DynamicTree, Tree, parse_tree
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan, shapes_itself
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.dynamic import DynamicShape
from mcsd_jax.draft.expander import Expander
from mcsd_jax.draft.fixed import FixedShape
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.head import Head
from mcsd_jax.draft.lookup import LookupDrafter
from mcsd_jax.draft.network import Network
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.draft.shape import Shape
from mcsd_jax.draft.token_model import TokenModel
from mcsd_jax.models.protocol import Model, placement_of, require_model
from mcsd_jax.verify import find_verifier

DEFAULT_STOP_THRESHOLD = 0.7  # as in the code of SpecDec++
_MOST_NEW_TOKENS, _MOST_TOP_LOGPROBS = 2**24, 1024


def make_decoder(
    target: Model,
    draft: Model | Drafter | None,
    plan: Plan,
    *,
    max_new_tokens: int,
    eos_ids: Sequence[int] | None = None,
    head: Head | None = None,
    trace: bool = False,
    top_logprobs: int = 0,
) -> Decoder:
    """The parts of a call that every row shares. `draft` is as cheap already as the plan asks."""
    require_model(target, "target")
    drafter, leaves = NoDrafter() if plan.tree is None or draft is None else _drafter(target, draft, plan, head), None
    if not plan.tree_attention and (drafter.depth or plan.lookup):
        if (
            plan.lookup
            or plan.tree == OWN
            or drafter.adaptive
            or not isinstance(tree := parse_tree(plan.tree or ""), Tree)
        ):
            raise InputError(
                "scoring without tree attention needs a fixed tree, with no head, stop_threshold or lookup"
            )
        leaves = tuple(sorted(set(range(tree.size)) - set(tree.parents)))
    if plan.lookup:
        drafter = LookupDrafter(drafter)
    ends = as_array(target.eos_ids if eos_ids is None else eos_ids, "eos_ids", np.int32).reshape(-1)
    if eos_ids is not None and is_concrete(ends) and not all(0 <= end < target.vocab_size for end in np.asarray(ends)):
        raise InputError(f"eos_ids must lie in the vocabulary (0 to {target.vocab_size - 1}), got {eos_ids}")
    max_new_tokens = whole_number(max_new_tokens, "max_new_tokens", least=1, most=_MOST_NEW_TOKENS)
    top = whole_number(top_logprobs or 0, "top_logprobs", least=0, most=min(_MOST_TOP_LOGPROBS, target.vocab_size))
    return Decoder(target, drafter, ends, find_verifier(plan.verifier), max_new_tokens, bool(trace), leaves, top)


@standard_promotion()
def make_rows(
    decoder: Decoder,
    tokens: Any,
    *,
    lengths: Any = None,
    key: Any = None,
    sampling: Sampling | None = None,
    draft_sampling: Sampling | None = None,
    stop_threshold: Any = None,
    budgets: Any = None,
) -> Rows:
    """The parts of a call that each row has its own of."""
    tokens, lengths = checked_tokens(tokens, lengths, decoder.target.vocab_size, decoder.target.context_length)
    batch = len(tokens)
    sampling = _checked_sampling(Sampling() if sampling is None else sampling, decoder, batch, "sampling")
    if draft_sampling is None:
        draft_sampling = sampling
    else:
        draft_sampling = _checked_sampling(draft_sampling, decoder, batch, "draft_sampling")
    if key is None:
        if not all(is_concrete(each.temperature) and np.all(each.greedy) for each in (sampling, draft_sampling)):
            raise InputTypeError("key is needed for sampling; pass key=jax.random.key(0), or set the temperature to 0")
        key = jax.random.key(0)
    threshold = as_array(
        DEFAULT_STOP_THRESHOLD if stop_threshold is None else stop_threshold, "stop_threshold", np.float32
    )
    if is_concrete(threshold) and not all(0 <= value <= 1 for value in np.ravel(threshold)):
        raise InputError(f"stop_threshold must be between 0 and 1, got {stop_threshold}")
    return Rows(
        prompts=tokens,
        lengths=lengths,
        budgets=per_row(
            as_array(decoder.max_new_tokens if budgets is None else budgets, "budgets", np.int32), batch, "budgets"
        ),
        keys=_checked_key(key, batch),
        sampling=sampling,
        draft_sampling=draft_sampling,
        stop_threshold=per_row(threshold, batch, "stop_threshold"),
    )


def require_draft(draft: Any, head: Head | None) -> None:
    """Raise unless it is a model or a drafter, and one that `head` fits."""
    if not isinstance(draft, Drafter):
        require_model(draft, "draft")
    elif any(isinstance(leaf, Drafter | Expander) for leaf in jax.tree.leaves(draft)):
        raise InputTypeError("a drafter must be a pytree; use jax.tree_util.register_dataclass, or register_static")
    if head is not None:
        if not isinstance(head, Head):
            raise InputTypeError(f"head must be what load_head returns, got {type(head).__name__}")
        if isinstance(draft, Drafter):
            raise InputError("a head is trained for a draft model; leave it out beside a Drafter")
        head.check_fits(draft)


def _drafter(target: Model, draft: Model | Drafter, plan: Plan, head: Head | None) -> Drafter:
    require_draft(draft, head)
    if shapes_itself(draft) != (plan.tree == OWN):
        raise InputError(f"tree must be {OWN!r} for a drafter that shapes its own, and for no other; got {plan.tree}")
    if shapes_itself(draft):
        return draft  # type: ignore[return-value]
    source: Any = draft.expander if isinstance(draft, TreeDrafter) else TokenModel(draft)  # type: ignore[arg-type]
    if isinstance(source, Network):
        source.check_fits(target)
    if placement_of(getattr(source, "model", source)).mesh not in (None, placement_of(target).mesh):
        raise InputError("draft is on a mesh that the target is not on; load both with the same mesh=")
    if not (tree := parse_tree(plan.tree or "")).depth:
        return NoDrafter()
    shape: Shape = (
        DynamicShape(head, plan.min_depth, tree)
        if isinstance(tree, DynamicTree)
        else FixedShape(head, plan.min_depth, tree, head is not None or plan.stop_threshold is not None)
    )
    return TreeDrafter(source, shape)


def _checked_sampling(sampling: Sampling, decoder: Decoder, batch: int, name: str) -> Sampling:
    if not isinstance(sampling, Sampling):
        raise InputTypeError(f"{name} must be a mcsd.Sampling, such as Sampling(temperature=0.7); got {sampling!r}")
    return sampling.for_batch(batch, name).for_model(decoder.target.vocab_size, decoder.eos_ids, name)


def _checked_key(key: Any, batch: int) -> AnyArray:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == np.uint32 and key.shape[-1:] in ((2,), (4,)):  # an old-style key
        key = jax.random.wrap_key_data(key, impl="threefry2x32" if key.shape[-1] == 2 else "rbg")
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise InputTypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}")
    if key.shape not in ((), (batch,)):
        raise InputError(f"key must be one key or one per row ({batch}), got shape {key.shape}")
    return key
