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
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.tree import DynamicTree, Tree, parse_tree
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.ending import PADDING
from mcsd_jax.decode.plan import OWN, Plan, shapes_itself
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.head import Head
from mcsd_jax.draft.lookup import LookupDrafter
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.draft.shapes.base import Shape
from mcsd_jax.draft.shapes.dynamic import DynamicShape
from mcsd_jax.draft.shapes.fixed import FixedShape
from mcsd_jax.draft.sources.base import Expander
from mcsd_jax.draft.sources.network import Network
from mcsd_jax.draft.sources.token_model import TokenModel
from mcsd_jax.models.protocol import Model, placement_of, require_model
from mcsd_jax.models.shrink import keep_tokens, quantize
from mcsd_jax.system.errors import InputError, InputTypeError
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
    stop_sequences: Any = None,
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
    if (tail_rows := plan.tail_rows if drafter.depth else None) and trace:
        raise InputError("a trace holds trees of one size; leave it out, or use a plan without tail_rows")
    verifier, stops = find_verifier(plan.verifier), _checked_stops(stop_sequences, target.vocab_size)
    return Decoder(target, drafter, ends, verifier, max_new_tokens, bool(trace), leaves, top, tail_rows, stops)


def check_plan(plan: Plan, draft: Any, head: Head | None, give: str) -> None:
    """Raise unless there is all that it needs. `give` says how the user would supply it."""
    if plan.tree is not None and draft is None:
        raise InputError(f"the tree {plan.tree} needs a draft model; {give} one, or leave the tree out")
    if plan.use_head and head is None:
        raise InputError(f"the plan uses an acceptance head; {give} one with head=")


def cheaper(draft: Any, bits: int | None, vocabulary: int | None = None) -> Any:
    """A draft model or a loaded drafter, as cheap as a plan asks."""
    if bits is not None:
        network = getattr(draft, "expander", None)
        draft = TreeDrafter(network.quantized(bits)) if isinstance(network, Network) else quantize(draft, bits=bits)
    return draft if vocabulary is None else keep_tokens(draft, vocabulary)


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
    samples: int = 1,
) -> Rows:
    """The parts of a call that each row has its own of. With `samples`, some may be given for each of those."""
    tokens, lengths = checked_tokens(tokens, lengths, decoder.target.vocab_size, decoder.target.context_length)

    def batch_of(given: Any) -> int:
        """Whether it has an entry for each prompt, or for each of their samples."""
        return len(tokens) * (samples if np.shape(given)[:1] == (samples * len(tokens),) else 1)

    def checked(sampling: Any, name: str) -> Sampling:
        if not isinstance(sampling, Sampling):
            raise InputTypeError(f"{name} must be a mcsd.Sampling, such as Sampling(temperature=0.7); got {sampling!r}")
        given = (value for value in vars(sampling).values() if isinstance(value, list | tuple) or np.ndim(value))
        batch = len(tokens) * (samples if samples * len(tokens) in map(len, given) else 1)
        return sampling.for_batch(batch, name).for_model(decoder.target.vocab_size, decoder.eos_ids, name)

    sampling = checked(Sampling() if sampling is None else sampling, "sampling")
    draft_sampling = sampling if draft_sampling is None else checked(draft_sampling, "draft_sampling")
    if key is None:
        if not all(is_concrete(each.temperature) and np.all(each.greedy) for each in (sampling, draft_sampling)):
            raise InputTypeError("key is needed for sampling; pass key=jax.random.key(0), or set the temperature to 0")
        key = jax.random.key(0)
    threshold = as_array(
        DEFAULT_STOP_THRESHOLD if stop_threshold is None else stop_threshold, "stop_threshold", np.float32
    )
    if is_concrete(threshold) and not all(0 <= value <= 1 for value in np.ravel(threshold)):
        raise InputError(f"stop_threshold must be between 0 and 1, got {stop_threshold}")
    limits = as_array(decoder.max_new_tokens if budgets is None else budgets, "budgets", np.int32)
    if is_concrete(limits) and not all(0 <= limit <= decoder.max_new_tokens for limit in np.ravel(limits)):
        raise InputError(f"budgets must be between 0 and max_new_tokens ({decoder.max_new_tokens}), got {budgets}")
    key = _checked_key(key)
    if key.shape not in ((), (batch_of(key),)):
        raise InputError(f"key must be one key or one per row ({samples * len(tokens)}), got shape {key.shape}")
    return Rows(
        prompts=tokens,
        lengths=lengths,
        budgets=per_row(limits, batch_of(limits), "budgets"),
        keys=key,
        sampling=sampling,
        draft_sampling=draft_sampling,
        stop_threshold=per_row(threshold, batch_of(threshold), "stop_threshold"),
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


def _checked_stops(given: Any, vocab_size: int) -> AnyArray | None:
    """As one array, with any padding on the left."""
    if given is None or (isinstance(given, list | tuple) and not given):
        return None
    if isinstance(given, list | tuple) and all(isinstance(each, list | tuple) for each in given):
        given = [[PADDING] * (max(map(len, given)) - len(each)) + list(each) for each in given]
    elif np.ndim(given) != 2:
        raise InputError(f"stop_sequences must be lists of token ids, like [[198, 198]]; got {given!r:.80}")
    stops = as_array(given, "stop_sequences", np.int32)
    for stop in np.asarray(stops) if is_concrete(stops) else ():
        if not len(ids := stop[np.cumsum(stop != PADDING) > 0]) or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError(f"each stop sequence must hold ids from 0 to {vocab_size - 1}, got {ids.tolist()}")
    return stops


def _checked_key(key: Any) -> AnyArray:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == np.uint32 and key.shape[-1:] in ((2,), (4,)):  # an old-style key
        key = jax.random.wrap_key_data(key, impl="threefry2x32" if key.shape[-1] == 2 else "rbg")
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise InputTypeError(f"key must be a JAX random key, such as jax.random.key(0); got {key!r}")
    return key
