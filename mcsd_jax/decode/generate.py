"""The compiled driver: one program from prompt to last token."""

from collections.abc import Sequence
from typing import Any

import jax

from mcsd_jax.core.errors import InputError
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.tree import TreeLike, parse_tree
from mcsd_jax.decode.arguments import DEFAULT_STOP_THRESHOLD, make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan, shapes_itself
from mcsd_jax.decode.result import Result
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.head import Head
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.verify import Verifier


def generate(
    target: Model,
    draft: Model | Drafter | None,
    tokens: Any,
    *,
    lengths: Any = None,
    key: Any = None,
    max_new_tokens: int = 128,
    tree: TreeLike = "4x2x2",
    verifier: str | Verifier = "without_replacement",
    sampling: Sampling | None = None,
    draft_sampling: Sampling | None = None,
    eos_ids: Sequence[int] | None = None,
    head: Head | None = None,
    stop_threshold: Any = None,
    min_depth: int = 2,
    tree_attention: bool = True,
    lookup: bool = False,
    trace: bool = False,
    top_logprobs: int = 0,
) -> Result:
    """Continue each prompt with exactly the target's distribution.

    A pure function: it compiles itself, and also works inside `jax.jit` or `lax.scan`. Shapes, `tree`, `verifier`,
    `max_new_tokens` and the number of `eos_ids` are static. Weights, lengths, keys and sampling values are data.

    Args:
        target: the model whose distribution the output has.
        draft: a faster model with the same tokenizer, a `Drafter`, or None for plain decoding.
        tokens: integers `[batch, width]`, padded on the right with anything.
        lengths: of each prompt; by default every row is full.
        key: one key, from which row `i` takes `fold_in(key, i)`, or one per row. Greedy decoding needs none.
        max_new_tokens: the most tokens per row.
        tree: the candidates of a round: `"4x2x2"`, `(4, 2, 2)`, a `Tree`, `"dynamic"` or a `DynamicTree`. A drafter
            that shapes its own tree ignores it.
        verifier: the acceptance rule, by name or as a `Verifier`.
        sampling: the target's settings; by default temperature 1 with no filter.
        draft_sampling: the draft's settings; by default the target's. They change only the speed.
        eos_ids: tokens that end a row; by default the target's own. `()` never ends early.
        head: predicts acceptance, so that drafting stops early. `tree` is then the most that is drafted.
        stop_threshold: stop drafting once the risk of a rejection passes this (one value, or one per row). With a
            head or a dynamic tree the default is 0.7. Without a head, the draft's own probabilities give the risk.
        min_depth: levels drafted before stopping is considered.
        tree_attention: if false, the target scores each candidate as its own sequence, which is only slower.
        lookup: also propose what followed an earlier match of the text's end. It needs no draft model.
        trace: also return each round's tree and accepted path.
        top_logprobs: also return this many of the likeliest tokens at each step.

    Raises:
        ValueError, TypeError: for a bad shape, type or concrete value. A bad traced value ends its row as `INVALID`.
    """
    if draft is None and (head is not None or stop_threshold is not None):
        raise InputError("head and stop_threshold decide how far a draft goes; pass a draft, or leave them out")
    plan = Plan(
        tree=OWN if shapes_itself(draft) else str(parse_tree(tree)),
        verifier=verifier,
        stop_threshold=None if stop_threshold is None else DEFAULT_STOP_THRESHOLD,  # the rows carry the real ones
        min_depth=min_depth,
        tree_attention=tree_attention,
        lookup=lookup,
    )
    decoder = make_decoder(
        target,
        draft,
        plan,
        max_new_tokens=max_new_tokens,
        eos_ids=eos_ids,
        head=head,
        trace=trace,
        top_logprobs=top_logprobs,
    )
    rows = make_rows(
        decoder,
        tokens,
        lengths=lengths,
        key=key,
        sampling=sampling,
        draft_sampling=draft_sampling,
        stop_threshold=stop_threshold,
    )
    return decode(decoder, rows)


@jax.jit
def decode(decoder: Decoder, rows: Rows) -> Result:
    """Run rounds until every row has finished."""
    batch = len(rows.prompts)

    def run(decoder: Decoder, rows: Rows) -> Result:
        return decoder.result(decoder.run(rows)[0], batch)

    # Sampling has no gradient, so a loss may call this on the weights that it differentiates.
    return placement_of(decoder.target).run(run, *jax.lax.stop_gradient((decoder, rows)), batch=batch)
