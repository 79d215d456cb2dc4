"""Checks that a drafter's tokens really were drawn from its `q`, and that its tree's shape does not bias them.

The drafter's random draws are replaced by a script: a table that dictates each draw's outcome. The drafter then runs
once for every possible script, which gives the exact probability of every tree that it can propose.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mcsd_jax.checks.contract import CheckedDrafter, require_sizes, require_trees
from mcsd_jax.checks.enumeration import VOCAB, Path, bias, random_table, sibling_draws
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Proposal
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.subset import widened
from mcsd_jax.decode.arguments import check_plan, make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan
from mcsd_jax.decode.state import State
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import DrawRequest, Tokens
from mcsd_jax.draft.convert import as_drafter
from mcsd_jax.draft.head_function import HeadLike
from mcsd_jax.kernels.host_calls import call_host
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.system.errors import InputError

_ROUNDING = 1e-5
_MAX_NODES = 10
_MAX_SCRIPTS = 20_000
_ROWS = 32  # This many scripts run side by side, as one batch.
_ROUNDS = 3
# In the first prompt no token recurs. The end of the second repeats 9 earlier tokens, so that drafters that search the
# text, such as prompt look-up, find a match.
_PROMPTS = ((1, 2, 0), (0, 1, 2, 1) * 3 + (0,))

# A script dictates a drafter's random draws. It holds the tokens that each call of `Context.draw` is to return, and -1
# where there is none.
Script = Int[np.ndarray, "steps nodes children"]
Thresholds = dict[str, float | None]
# These are all the trees that a drafter can propose in one round, and the probability of each.
Drafts = tuple[Proposal, Float[np.ndarray, "proposals"]]


class _Draw(NamedTuple):
    """The recorded arguments of one call of `Context.draw`. `q` has token ids 0 to 2, and then all others summed."""

    q: Float[np.ndarray, "*batch nodes 4"]
    picks: Bool[np.ndarray, "*batch nodes children"]
    wanted: Bool[np.ndarray, "*batch nodes"]
    replace: Bool[np.ndarray, "*batch"]


def check_drafter(
    drafter: Drafter | Model,
    target: Model,
    *,
    head: HeadLike | None = None,
    prompt: Sequence[int] | None = None,
    **settings: Any,
) -> None:
    """Raises `ValueError`, with a counter-example, if the drafter would bias the output of a correct verifier.

    The check follows three rounds of two prompts, one of which repeats itself. In each round it runs the drafter once
    for every way that its draws can fall, with `Context.distribution` cut down to three tokens. The tree may have up
    to 10 nodes, so check a small version of a large one.

    Args:
        prompt: the token ids of a further prompt, for a drafter that does something only on certain texts.
        settings: the settings of a `Plan`. The default `tree` is "2x1", unless the drafter shapes its own.
    """
    name = type(drafter).__name__
    drafter = as_drafter(drafter, head)
    plan = Plan.from_dict(
        {"tree": OWN if drafter.shapes_itself else "2x1", "verifier": "traversal", **settings}
    )
    check_plan(plan, drafter, head, "give")
    if plan.tree is None or plan.tail_rows is not None:
        raise InputError(
            "the check makes the drafter draft in every round; leave out tail_rows, and name a tree"
        )
    if plan.is_drafter_invariant:
        raise InputError(
            "no drafter can bias the rule coupled, so there is nothing to check; name another verifier"
        )
    if drafter.shapes_itself:
        require_sizes(drafter)
    drafter = drafter.cheaper(plan.draft_bits, plan.draft_vocabulary)
    head = head if settings.get("use_head", True) else None
    decoder = make_decoder(target, drafter, plan, max_new_tokens=_ROUNDS * _MAX_NODES, head=head)
    prompts = [] if prompt is None else [prompt]
    prompts += [each[: target.context_length - 1] for each in _PROMPTS]
    for text, drafts in _drafts_by_round(
        decoder,
        prompts,
        {"stop_threshold": plan.stop_threshold, "node_threshold": plan.node_threshold},
    ):
        for seed, kind in enumerate(("dense", "zeros")):
            found = bias(
                decoder.verifier.judge, *drafts, random_table(np.random.default_rng(seed), kind)
            )
            if abs(found.error) > _ROUNDING:
                raise InputError(
                    f"{name} is not exact: {found}, after the text {text}. Each sampled token must come from "
                    "context.draw, the proposal must state the q that this returns, and no node may be kept or dropped "
                    "for its own token. Mark a token that was not drawn as FIXED"
                )


def every_draft(
    decoder: Decoder, prompt: Sequence[int], stop_threshold: float | None = None
) -> Drafts:
    """Returns every tree that the drafter can propose in the first round after `prompt`, with its probability.

    To keep their number small, the token ids 0, 1 and 2 are told apart, and all higher ids count as one outcome.
    """
    return next(_drafts_by_round(decoder, [prompt], {"stop_threshold": stop_threshold}))[1]


def _drafts_by_round(
    decoder: Decoder, prompts: Sequence[Sequence[int]], thresholds: Thresholds
) -> Iterator[tuple[list[int], Drafts]]:
    """Decodes each prompt for a few rounds. Before each round, it yields the text so far and all possible drafts."""
    size = decoder.drafter.size
    if size > _MAX_NODES or decoder.target.vocab_size < VOCAB:
        raise InputError(
            f"the check needs {VOCAB} tokens, and a tree of up to {_MAX_NODES} nodes; got {size} nodes"
        )
    subset = getattr(decoder.drafter.state_owner, "subset", None)
    if subset is not None and not np.isin(np.arange(VOCAB), subset.ids).all():
        raise InputError(
            f"the check draws the ids under {VOCAB}, which this drafter's vocabulary does not all have"
        )
    draws: dict[int, list[_Draw]] = {}
    start, advance, propose = _programs(decoder, thresholds, draws)
    for prompt in prompts:
        state = start(prompt, max(map(len, prompts)))
        for number in range(_ROUNDS):
            state = advance(state) if number else state
            text, active = jax.device_get((state.text, state.active))
            if not active[0]:  # The context is full.
                break
            drafts = _enumerate(
                functools.partial(propose, state), draws, size, decoder.drafter.depth
            )
            yield text.tokens[0, : text.length[0]].tolist(), drafts


def _programs(
    decoder: Decoder, thresholds: Thresholds, draws: dict[int, list[_Draw]]
) -> tuple[
    Callable[[Sequence[int], int], State],
    Callable[[State], State],
    Callable[[State, np.ndarray], Proposal],
]:
    """Returns functions that prefill a prompt, run a round, and draft a tree whose random draws are dictated.

    They work on a batch of identical rows, so that one call can try a different outcome of the draws in each row.
    """
    decoder = dataclasses.replace(decoder, drafter=CheckedDrafter(decoder.drafter))  # type: ignore[arg-type]

    def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(
            jax.jit(functools.partial(placement_of(decoder.target).run, function, batch=_ROWS)),
            decoder,
        )

    def start(prompt: Sequence[int], width: int) -> State:
        tokens = [[*prompt, *[0] * (width - len(prompt))]] * _ROWS
        keys = jnp.repeat(jax.random.key(0), _ROWS)
        settings: dict[str, Any] = {
            "lengths": len(prompt),
            "key": keys,
            "eos_ids": (),
            **thresholds,
        }
        return prefill(
            make_rows(
                decoder,
                tokens,
                sampling=Sampling(temperature=1.5, processor=_three_tokens),
                **settings,
            )
        )

    def propose(
        decoder: Decoder, state: State, scripts: Int[Array, "rows steps nodes children"]
    ) -> Proposal:
        scripted = dataclasses.replace(
            decoder, sampler=lambda _, __, request: _follow(scripts, request, draws)
        )
        proposal, _ = scripted.propose(state)
        lumped = dataclasses.replace(
            proposal, tokens=proposal.tokens.clip(max=VOCAB), q=_with_rest_summed(proposal.q)
        )
        return jax.tree.map(lambda array: array[:_ROWS], lumped)

    prefill = compiled(Decoder.start)
    return (
        start,
        compiled(lambda decoder, state: decoder.advance(state, decoder.draft_and_score(state))),
        compiled(propose),
    )


def _follow(
    scripts: Int[Array, "rows steps nodes children"],
    request: DrawRequest,
    draws: dict[int, list[_Draw]],
) -> Tokens:
    """Replaces the random sampler: returns the tokens that `scripts` dictates to each row for this `Context.draw`.

    It also records the request in `draws`, under its step, so that the host can list the other possible outcomes.
    """
    batch, nodes, children = request.picks.shape
    if request.q.ndim != 3:
        raise InputError(
            f"context.draw takes a q of shape [batch, nodes, vocab], got {list(request.q.shape)}"
        )
    if max(nodes, children) > _MAX_NODES:
        raise InputError(
            f"the check takes draws for up to {_MAX_NODES} nodes and children; check a smaller version"
        )

    def record(step: np.ndarray, *asked: np.ndarray) -> np.ndarray:
        draws.setdefault(int(step), []).append(_Draw(*map(np.array, asked)))
        return step

    q = _with_rest_summed(widened(request.q, request.subset))
    step = jnp.asarray(request.step, jnp.int32)
    asked = q, request.picks, request.wanted, jnp.full(batch, request.replace)
    call_host(record, jax.ShapeDtypeStruct((), np.int32), step, *asked)
    tokens = scripts.take(np.arange(batch), 0, mode="clip")[:, step, :nodes, :children]
    return tokens.clip(0), tokens >= 0


def _enumerate(
    propose: Callable[[np.ndarray], Proposal], draws: dict[int, list[_Draw]], size: int, depth: int
) -> Drafts:
    """Returns every tree that the drafter can propose, with its probability.

    A script is a table that dictates the outcome of each random draw. Starting from an empty one, each script is
    extended by every outcome of the next draw, until no draw is left.
    """

    def run(scripts: list[Script]) -> Proposal:
        draws.clear()
        proposals = jax.device_get(propose(np.stack(scripts).take(range(_ROWS), 0, mode="clip")))
        jax.effects_barrier()
        if any(len(calls) > 1 or not 0 <= step < size for step, calls in draws.items()):
            raise InputError(
                f"the drafter must give each call of context.draw its own step, from 0 to {size - 1}"
            )
        return jax.tree.map(operator.itemgetter(slice(len(scripts))), proposals)

    scripts = [np.full((size, _MAX_NODES, _MAX_NODES), -1, np.int32)]
    chances = [1.0]
    for step in itertools.count():
        grown = []
        batches = []
        goes_on = False
        for first in range(0, len(scripts), _ROWS):
            batch = scripts[first : first + _ROWS]
            batches.append(run(batch))
            goes_on |= any(later >= step for later in draws)
            for row, (script, chance) in enumerate(zip(batch, chances[first:], strict=False)):
                outcomes: list[tuple[list[Path], float]] = [([], 1.0)]
                if step in draws:
                    outcomes = _outcomes(_Draw(*(each[row] for each in draws[step][0])))
                grown += [
                    (_with_step(script, step, drawn), chance * odds) for drawn, odds in outcomes
                ]
            if len(grown) > _MAX_SCRIPTS:
                raise InputError(
                    f"the drafter can draw in over {_MAX_SCRIPTS:,} ways; check a smaller version of it"
                )
        if not goes_on:
            break
        scripts, chances = map(list, zip(*grown, strict=True))
    proposals = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
    require_trees(proposals, depth)
    return proposals, np.array(chances)


def _three_tokens(logits: Float[Array, "vocab"], prefix: Prefix) -> Float[Array, "vocab"]:
    """A logits processor that allows only tokens 0 to 2, so that every draw can be enumerated.

    It standardises their logits, since a draft that is nearly certain of one token would hide a bias.
    """
    first = jnp.nan_to_num(logits[:VOCAB], neginf=-1e4)
    masked = jnp.full_like(logits, -jnp.inf)
    standardised = (first - first.mean()) / (first.std() + 1e-3)
    return masked.at[:VOCAB].set(standardised)


def _with_rest_summed(q: Float[Array, "batch nodes vocab"]) -> Float[Array, "batch nodes 4"]:
    return jnp.concatenate([q[..., :VOCAB], q[..., VOCAB:].sum(-1, keepdims=True)], axis=-1)


def _outcomes(draw: _Draw) -> list[tuple[list[Path], float]]:
    """Returns every outcome of one `Context.draw` for one row: each node's children, and the outcome's probability."""

    def of_node(node: int) -> list[tuple[Path, float]]:
        if not draw.wanted[node]:
            return [((), 1.0)]
        if draw.q[node, VOCAB] > 0:
            raise InputError(
                f"the check can follow draws from {VOCAB} tokens only; take q from context.distribution"
            )
        left = draw.q[node, :VOCAB].astype(np.float64)
        count = int(draw.picks[node].sum())
        fixed = [*np.argsort(-left, kind="stable")[:count], *[-1] * (count - VOCAB)]
        left[fixed[:VOCAB]] = 0
        ways = sibling_draws(left, len(draw.picks[node]) - count, replace=bool(draw.replace))
        return [((*fixed, *drawn), odds) for drawn, odds in ways]

    each_way = itertools.islice(
        itertools.product(*map(of_node, range(len(draw.q)))), _MAX_SCRIPTS + 1
    )
    return [([drawn for drawn, _ in way], math.prod(odds for _, odds in way)) for way in each_way]


def _with_step(script: Script, step: int, drawn: list[Path]) -> Script:
    script = script.copy()
    for node, children in enumerate(drawn):
        script[step, node, : len(children)] = children
    return script
