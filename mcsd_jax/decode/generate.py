"""`generate`: speculative decoding as one compiled program, from the prompts to the last token."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jaxtyping import Array, Key

from mcsd_jax.core.arrays import ArrayInput, is_concrete, padded_size, whole_number
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.tree import TreeLike, parse_tree
from mcsd_jax.decode.arguments import DEFAULT_STOP_THRESHOLD, check_plan, make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.default_plan import with_default_tree
from mcsd_jax.decode.gradients import refusing_gradients
from mcsd_jax.decode.padding import cropped, with_padded_prompts, without_padding
from mcsd_jax.decode.plan import OWN, Plan
from mcsd_jax.decode.refill import decode_in_slots
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.head_function import HeadLike
from mcsd_jax.kernels.options import jit_with_options
from mcsd_jax.kernels.platforms import ACCELERATOR, by_platform
from mcsd_jax.models.protocol import Model, placement_of, platform_of, require_model
from mcsd_jax.system.errors import InputError
from mcsd_jax.verify import Verifier

_MAX_SAMPLES = 2**20
_MIN_COMPILED_NEW_TOKENS = 32


def generate(
    target: Model,
    draft: Model | Drafter | None,
    tokens: ArrayInput,
    *,
    lengths: ArrayInput | None = None,
    key: Key[Array, "*batch"] | None = None,
    max_new_tokens: int = 128,
    tree: TreeLike | None = None,
    verifier: str | Verifier | None = None,
    sampling: Sampling | None = None,
    draft_sampling: Sampling | None = None,
    eos_ids: Sequence[int] | None = None,
    head: HeadLike | None = None,
    stop_threshold: ArrayInput | None = None,
    min_depth: int | None = None,
    tree_attention: bool | None = None,
    lookup: bool | None = None,
    trace: bool = False,
    top_logprobs: int = 0,
    attention_mask: ArrayInput | None = None,
    samples: int = 1,
    slots: int | None = None,
    budgets: ArrayInput | None = None,
    stop_sequences: ArrayInput | None = None,
    plan: Plan | Mapping[str, Any] | None = None,
) -> Result:
    """Continues each prompt with exactly the target's distribution.

    A pure function: it compiles itself, and also works inside `jax.jit` or `lax.scan`. Shapes, `tree`, `verifier`,
    `plan`, `max_new_tokens`, `samples`, `slots` and the number of `eos_ids` are static. The other numbers are data,
    and so are the floats and arrays of a rule or a head that is a `jax.tree_util.Partial`.

    Args:
        target: the model whose distribution the output has.
        draft: a faster model with the same tokenizer, or one from `translate_draft`, or a `Drafter`. None is plain
            decoding.
        tokens: integers `[batch, width]`, padded on the right with anything.
        lengths: the number of tokens in each prompt; by default every row is full.
        key: one key, from which row `i` takes `fold_in(key, i)`, or one per row. Greedy decoding needs none.
        max_new_tokens: the most tokens per row.
        tree: the candidates of a round: `"4x2x2"`, `(4, 2, 2)`, a `Tree`, `"dynamic"` or a `DynamicTree`. A drafter
            that shapes its own tree ignores it. The default suits the platform and the kind of drafter: it has 4 nodes
            on a CPU and 32 on an accelerator. For a drafter such as DFlash, which predicts a block of tokens in one
            pass, it is as deep as the block.
        verifier: the acceptance rule, by name or as a `Verifier`; by default `"without_replacement"`. With
            `"coupled"`, a key gives the same tokens under every draft and tree.
        sampling: the target's settings; by default temperature 1 with no filter.
        draft_sampling: the draft's settings; by default the target's. They change only the speed.
        eos_ids: tokens that end a row; by default the target's own. `()` never ends early.
        head: predicts acceptance, so that drafting stops early. `tree` is then the most that is drafted. It is a
            trained head, or a function `(q, token) -> chance`, where `q` is the draft's distribution at the token's
            parent.
        stop_threshold: stop drafting once the risk of a rejection passes this (one value, or one per row). With a
            head or a dynamic tree the default is 0.7. Without a head, the draft's own probabilities give the risk.
        min_depth: levels drafted before stopping is considered; by default 2.
        tree_attention: if false, the target scores each candidate as its own sequence, which is only slower.
        lookup: also draft by prompt look-up: find the text's last tokens earlier in it, and propose what followed them.
            It needs no draft model.
        trace: also return each round's tree and accepted path.
        top_logprobs: also return this many of the likeliest tokens at each step.
        attention_mask: in place of `lengths`, 1 at each real token, so that the padding may be on either side.
        samples: how many answers to draw for each prompt, which is prefilled once. Keys, budgets and settings may be
            per prompt or per answer.
        slots: decode this many rows at a time, and refill each as it ends. No row's tokens depend on it, unless the
            plan has `tail_rows` and a verifier other than `"coupled"`.
        budgets: each row's own limit on new tokens, at most `max_new_tokens`.
        stop_sequences: lists of ids. An answer ends with the first that it completes.
        plan: a `Plan`, such as an `answer.plan`, which replaces `tree`, `verifier`, `min_depth`, `tree_attention` and
            `lookup`.

    Raises:
        ValueError, TypeError: for a bad shape, type or concrete value. A bad traced value ends its row as `INVALID`.
    """
    if draft is None and (head is not None or stop_threshold is not None):
        raise InputError(
            "head and stop_threshold decide how far a draft goes; pass a draft, or leave them out"
        )
    settings = {
        "verifier": verifier,
        "min_depth": min_depth,
        "tree_attention": tree_attention,
        "lookup": lookup,
    }
    named: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    drafter = None if draft is None else as_drafter(draft, head)
    lacks_tree = plan is None and tree is None and drafter is not None and not drafter.shapes_itself
    if plan is None:
        if drafter is not None and drafter.shapes_itself:
            named["tree"] = OWN
        elif tree is not None:
            named["tree"] = str(parse_tree(tree))
        plan = Plan(use_head=head is not None, **named)
    elif named or tree is not None:
        raise InputError(
            "a plan has its own tree, verifier, min_depth, tree_attention and lookup; leave those out"
        )
    else:
        plan = Plan.of(plan)
        check_plan(plan, draft, head, "pass")
    samples = whole_number(samples, "samples", least=1, most=_MAX_SAMPLES)

    def follow(plan: Plan) -> Result:
        threshold = plan.stop_threshold if stop_threshold is None else stop_threshold
        if stop_threshold is not None:
            # The plan is static, so it gets a placeholder that only turns early stopping on. The real thresholds are
            # passed as data in `rows`, where changing them does not recompile.
            plan = dataclasses.replace(plan, stop_threshold=DEFAULT_STOP_THRESHOLD)
        cheaper_drafter = None
        if drafter is not None and plan.tree:
            cheaper_drafter = drafter.cheaper(plan.draft_bits, plan.draft_vocabulary)
        decoder = make_decoder(
            target,
            cheaper_drafter,
            plan,
            max_new_tokens=max_new_tokens,
            head=head if plan.use_head else None,
            trace=trace,
            top_logprobs=top_logprobs,
            stop_sequences=stop_sequences,
        )
        prompts, prompt_lengths = without_padding(target, tokens, lengths, attention_mask)
        rows = make_rows(
            decoder,
            prompts,
            lengths=prompt_lengths,
            key=key,
            sampling=sampling,
            draft_sampling=draft_sampling,
            stop_threshold=threshold,
            node_threshold=plan.node_threshold,
            budgets=budgets,
            eos_ids=eos_ids,
            samples=samples,
        )
        batch = samples * len(rows.prompts)
        at_once = batch if slots is None else min(whole_number(slots, "slots", least=1), batch)
        if is_concrete(rows.prompts):
            padded_decoder = dataclasses.replace(
                decoder,
                max_new_tokens=padded_size(decoder.max_new_tokens, _MIN_COMPILED_NEW_TOKENS),
            )
            result = decode(
                padded_decoder, with_padded_prompts(rows, target.context_length), samples, at_once
            )
            result = cropped(result, rows.prompts.shape[1], decoder.max_new_tokens)
        else:  # Inside the caller's own `jit`, padding would save no compilation.
            result = decode(decoder, rows, samples, at_once)
        return refusing_gradients(result, (target, rows.sampling))

    if drafter is None or not lacks_tree:
        return follow(plan)
    require_model(target, "target")
    plan_for = functools.partial(with_default_tree, plan, drafter)
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(target)):
        return follow(plan_for(platform_of(target)))
    if trace:  # A trace has the tree's size in its shape, which must be the same on every platform.
        return follow(plan_for(ACCELERATOR))
    return by_platform(plan_for, follow)  # Inside `jit`, only the lowering knows the platform.


@functools.partial(jit_with_options, static_argnums=(2, 3))
def decode(decoder: Decoder, rows: Rows, samples: int, slots: int) -> Result:
    """Runs rounds until every row has finished."""
    batch = samples * len(rows.prompts)

    def run(decoder: Decoder, rows: Rows) -> Result:
        rows = rows.for_samples(samples)
        has_tail = (decoder.tail_rows or slots) < slots
        if slots < batch or has_tail:
            return decode_in_slots(decoder, rows, samples, slots)
        end, _ = decoder.run_while(lambda state: state.active.any(), decoder.start(rows, samples))
        return decoder.result(end, batch)

    # Gradients are stopped at the inputs, so that a loss can decode with the same weights that it differentiates.
    return placement_of(decoder.target).run(
        run, *jax.lax.stop_gradient((decoder, rows)), batch=batch
    )
