"""From the arguments of `generate` to a checked decoder and rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Key

from mcsd_jax.core.arrays import (
    AnyArray,
    ArrayInput,
    as_array,
    checked_tokens,
    in_vocabulary,
    is_concrete,
    per_row,
    standard_promotion,
    whole_number,
)
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.tree import DynamicTree, Tree
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.ending import PADDING
from mcsd_jax.decode.plan import OWN, Plan
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.growing import TreeDrafter
from mcsd_jax.draft.head_function import AnyHead, HeadLike, as_head
from mcsd_jax.draft.lookup import LookupDrafter
from mcsd_jax.draft.plain import NoDrafter
from mcsd_jax.draft.shapes.dynamic import DynamicShape
from mcsd_jax.draft.shapes.fixed import FixedShape
from mcsd_jax.models.protocol import Model, placement_of, require_model
from mcsd_jax.system.errors import InputError, InputTypeError
from mcsd_jax.verify import find_verifier

DEFAULT_STOP_THRESHOLD = 0.7  # This is the value in the code of SpecDec++.
_MAX_NEW_TOKENS = 2**24
_MAX_TOP_LOGPROBS = 1024


def make_decoder(
    target: Model,
    draft: Model | Drafter | None,
    plan: Plan,
    *,
    max_new_tokens: int,
    head: HeadLike | None = None,
    trace: bool = False,
    top_logprobs: int = 0,
    stop_sequences: ArrayInput | None = None,
) -> Decoder:
    """Checks the arguments that all rows share, and returns the decoder that follows `plan`.

    The caller must already have quantised `draft` and reduced its vocabulary, if the plan asks for that.
    """
    require_model(target, "target")
    head = as_head(head)
    drafter: Drafter = NoDrafter()
    if plan.tree is not None and draft is not None:
        drafter = _shaped(as_drafter(draft, head), target, plan, head)
    leaves = None
    if not plan.tree_attention and (drafter.depth or plan.lookup):
        leaves = _leaves(drafter, plan)
    if plan.lookup:
        drafter = LookupDrafter(drafter)
    tail_rows = plan.tail_rows if drafter.depth else None
    if tail_rows and trace:
        raise InputError(
            "a trace holds trees of one size; leave it out, or use a plan without tail_rows"
        )
    return Decoder(
        target=target,
        drafter=drafter,
        verifier=find_verifier(plan.verifier),
        max_new_tokens=whole_number(
            max_new_tokens, "max_new_tokens", least=1, most=_MAX_NEW_TOKENS
        ),
        trace=bool(trace),
        separate_leaves=leaves,
        top_logprobs=checked_top_logprobs(top_logprobs, target),
        tail_rows=tail_rows,
        stop_sequences=_checked_stops(stop_sequences, target.vocab_size),
    )


def check_plan(plan: Plan, draft: object, head: HeadLike | None, give: str) -> None:
    """Raises if the plan needs a draft or an acceptance head that is missing.

    `give` is the verb for the error's advice, such as "pass" in "pass one with head=".
    """
    if plan.tree is not None and draft is None:
        raise InputError(
            f"the tree {plan.tree} needs a draft model; {give} one, or leave the tree out"
        )
    if plan.use_head and head is None:
        raise InputError(f"the plan uses an acceptance head; {give} one with head=")


def checked_top_logprobs(count: int | None, target: Model) -> int:
    return whole_number(
        count or 0, "top_logprobs", least=0, most=min(_MAX_TOP_LOGPROBS, target.vocab_size)
    )


def checked_eos_ids(eos_ids: ArrayInput | None, target: Model) -> Int[AnyArray, "ends"]:
    ends = as_array(target.eos_ids if eos_ids is None else eos_ids, "eos_ids", np.int32).reshape(-1)
    if (
        eos_ids is not None
        and is_concrete(ends)
        and not in_vocabulary(np.asarray(ends), target.vocab_size).all()
    ):
        raise InputError(
            f"eos_ids must lie in the vocabulary (0 to {target.vocab_size - 1}), got {eos_ids}"
        )
    return ends


@standard_promotion()
def make_rows(
    decoder: Decoder,
    tokens: ArrayInput,
    *,
    lengths: ArrayInput | None = None,
    key: Key[Array, "*batch"] | None = None,
    sampling: Sampling | None = None,
    draft_sampling: Sampling | None = None,
    stop_threshold: ArrayInput | None = None,
    node_threshold: float | None = None,
    budgets: ArrayInput | None = None,
    eos_ids: ArrayInput | None = None,
    samples: int = 1,
) -> Rows:
    """Checks the arguments that may differ between rows, and returns them as arrays.

    With `samples` answers to each prompt, an argument may have one value per prompt or one per answer.
    """
    ends = checked_eos_ids(eos_ids, decoder.target)
    tokens, lengths = checked_tokens(
        tokens, lengths, decoder.target.vocab_size, decoder.target.context_length
    )

    def batch_of(given: AnyArray) -> int:
        """Returns the number of answers if `given` has a value for each, and otherwise the number of prompts."""
        answers = samples * len(tokens)
        return answers if np.shape(given)[:1] == (answers,) else len(tokens)

    def checked(sampling: object, name: str) -> Sampling:
        if not isinstance(sampling, Sampling):
            raise InputTypeError(
                f"{name} must be a mcsd.Sampling, such as Sampling(temperature=0.7); got {sampling!r}"
            )
        per_row_sizes = [
            len(value)
            for value in vars(sampling).values()
            if isinstance(value, list | tuple) or np.ndim(value)
        ]
        answers = samples * len(tokens)
        batch = answers if answers in per_row_sizes else len(tokens)
        sampling = sampling.for_batch(batch, name)
        sampling.check_fits(decoder.target.vocab_size, name)
        return sampling.holding_back(ends)

    sampling = checked(Sampling() if sampling is None else sampling, "sampling")
    draft_sampling = (
        sampling if draft_sampling is None else checked(draft_sampling, "draft_sampling")
    )
    if key is None:
        is_greedy = all(
            is_concrete(each.temperature) and np.all(each.greedy)
            for each in (sampling, draft_sampling)
        )
        if not is_greedy:
            raise InputTypeError(
                "key is needed for sampling; pass key=jax.random.key(0), or set the temperature to 0"
            )
        key = jax.random.key(0)
    threshold = as_array(
        DEFAULT_STOP_THRESHOLD if stop_threshold is None else stop_threshold,
        "stop_threshold",
        np.float32,
    )
    if is_concrete(threshold) and not all(0 <= value <= 1 for value in np.ravel(threshold)):
        raise InputError(f"stop_threshold must be between 0 and 1, got {stop_threshold}")
    limits = as_array(decoder.max_new_tokens if budgets is None else budgets, "budgets", np.int32)
    if is_concrete(limits) and not all(
        0 <= limit <= decoder.max_new_tokens for limit in np.ravel(limits)
    ):
        raise InputError(
            f"budgets must be between 0 and max_new_tokens ({decoder.max_new_tokens}), got {budgets}"
        )
    # A bad traced value cannot raise an error. Its row gets a negative budget instead, which ends it as INVALID.
    if not is_concrete(limits):
        limits = jnp.where(limits > decoder.max_new_tokens, -1, limits)
    if not is_concrete(ends):
        limits = jnp.where(in_vocabulary(ends, decoder.target.vocab_size).all(), limits, -1)
    if not is_concrete(decoder.stop_sequences):
        limits = jnp.where(
            _are_valid_stops(decoder.stop_sequences, decoder.target.vocab_size).all(), limits, -1
        )
    key = _checked_key(key)
    if key.shape not in ((), (batch_of(key),)):
        raise InputError(
            f"key must be one key or one per row ({samples * len(tokens)}), got shape {key.shape}"
        )
    node_thresholds: AnyArray = np.full(len(tokens), node_threshold or 0, np.float32)
    every_row: AnyArray = np.ones(len(tokens), bool)
    return Rows(
        prompts=tokens,
        lengths=lengths,
        budgets=per_row(limits, batch_of(limits), "budgets"),
        keys=key,
        sampling=sampling,
        draft_sampling=draft_sampling,
        stop_threshold=per_row(threshold, batch_of(threshold), "stop_threshold"),
        node_threshold=node_thresholds,
        eos_ids=ends[None].repeat(len(tokens), axis=0),
        wants_top_logprobs=every_row,
    )


def _shaped(drafter: Drafter, target: Model, plan: Plan, head: AnyHead | None) -> Drafter:
    """Returns the drafter with the shape of tree that the plan names."""
    if drafter.shapes_itself != (plan.tree == OWN):
        raise InputError(
            f"tree must be {OWN!r} for a drafter that shapes its own, and for no other; got {plan.tree}"
        )
    if not isinstance(drafter, TreeDrafter):
        return drafter
    drafter.expander.check_fits(target)
    if placement_of(drafter.expander).mesh not in (None, placement_of(target).mesh):
        raise InputError(
            "draft is on a mesh that the target is not on; load both with the same mesh="
        )
    tree = plan.parsed_tree
    if tree is None or not tree.depth:
        return NoDrafter()
    if isinstance(tree, DynamicTree):
        return TreeDrafter(drafter.expander, DynamicShape(head, plan.min_depth, tree))
    stops_early = head is not None or plan.stop_threshold is not None
    return TreeDrafter(drafter.expander, FixedShape(head, plan.min_depth, tree, stops_early))


def _leaves(drafter: Drafter, plan: Plan) -> tuple[int, ...]:
    """Returns the tree's leaves. Without tree attention, the path to each leaf is scored as a separate sequence."""
    tree = plan.parsed_tree
    if plan.lookup or drafter.adaptive or not isinstance(tree, Tree):
        raise InputError(
            "scoring without tree attention needs a fixed tree, with no head, stop_threshold or lookup"
        )
    return tuple(sorted(set(range(tree.size)) - set(tree.parents)))


def _checked_stops(given: AnyArray, vocab_size: int) -> AnyArray | None:
    """Returns the stop sequences as one array, padded on the left."""
    if given is None or (isinstance(given, list | tuple) and not given):
        return None
    if isinstance(given, list | tuple) and all(isinstance(each, list | tuple) for each in given):
        longest = max(map(len, given))
        given = [[PADDING] * (longest - len(each)) + list(each) for each in given]
    elif np.ndim(given) != 2:
        raise InputError(
            f"stop_sequences must be lists of token ids, like [[198, 198]]; got {given!r:.80}"
        )
    stops = as_array(given, "stop_sequences", np.int32)
    if is_concrete(stops):
        for stop in np.asarray(stops)[~_are_valid_stops(np.asarray(stops), vocab_size)]:
            ids = stop[np.cumsum(stop != PADDING) > 0]
            raise InputError(
                f"each stop sequence must hold ids from 0 to {vocab_size - 1}, got {ids.tolist()}"
            )
    return stops


def _are_valid_stops(
    stops: Int[AnyArray, "stops longest"], vocab_size: int
) -> Bool[AnyArray, "stops"]:
    """Returns whether each stop sequence is valid: after its left padding, it has one or more ids, all in range."""
    has_begun = (stops != PADDING).cumsum(1) > 0
    return has_begun.any(1) & (in_vocabulary(stops, vocab_size) | ~has_begun).all(1)


def _checked_key(key: Key[Array, "*batch"]) -> AnyArray:
    dtype = getattr(key, "dtype", None)
    # `jax.random.PRNGKey` makes old-style keys, which are plain arrays of 2 or 4 words.
    if dtype is not None and dtype == np.uint32 and key.shape[-1:] in ((2,), (4,)):
        key = jax.random.wrap_key_data(key, impl="threefry2x32" if key.shape[-1] == 2 else "rbg")
    elif dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise InputTypeError(
            f"key must be a JAX random key, such as jax.random.key(0); got {key!r}"
        )
    return key
