"""A check that a drafter's tokens really were drawn from its `q`, and that its shape does not bias them."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mcsd_jax.checks.enumeration import VOCAB, bias, random_table, sibling_draws
from mcsd_jax.core.processors import Prefix
from mcsd_jax.core.proposal import Proposal
from mcsd_jax.core.sampling import Sampling
from mcsd_jax.core.subset import widened
from mcsd_jax.decode.arguments import cheaper, make_decoder, make_rows
from mcsd_jax.decode.decoder import Decoder
from mcsd_jax.decode.plan import OWN, Plan, shapes_itself
from mcsd_jax.decode.state import Rows
from mcsd_jax.draft.base import Drafter
from mcsd_jax.draft.context import DrawRequest, Tokens
from mcsd_jax.draft.head import Head
from mcsd_jax.models.protocol import Model, placement_of
from mcsd_jax.system.errors import InputError

_ROUNDING = 1e-5
_MOST_NODES, _MOST_SCRIPTS, _ROWS = 10, 20_000, 32

Script = Int[np.ndarray, "steps nodes children"]  # what each call of `Context.draw` gets, and -1 for nothing


def check_drafter(
    drafter: Drafter | Model, target: Model, *, head: Head | None = None, prompt: Any = (1, 2, 0), **settings: Any
) -> None:
    """Raise `ValueError`, with a counter-example, unless every exact rule stays exact with this drafter.

    The drafter runs on `prompt`, once for every way that its draws can fall. `Context.distribution` then gives only
    three tokens. Its tree may have up to 10 nodes, so check a small version of a large one.

    Args:
        settings: of a `Plan`. The default `tree` is "2x1", unless the drafter shapes its own.
    """
    plan = Plan(**{"tree": OWN if shapes_itself(drafter) else "2x1", "verifier": "traversal", **settings})
    drafter = cheaper(drafter, plan.draft_bits, plan.draft_vocabulary)
    decoder = make_decoder(target, drafter, plan, max_new_tokens=1, head=head)
    proposals, chances = every_draft(decoder, prompt, plan.stop_threshold)
    for seed, kind in enumerate(("dense", "zeros")):
        found = bias(decoder.verifier.judge, proposals, chances, random_table(np.random.default_rng(seed), kind))
        if abs(found.error) > _ROUNDING:
            raise InputError(
                f"{type(drafter).__name__} is not exact: {found}. Each sampled token must come from context.draw, the "
                "proposal must state the q that this returns, and no node may be kept or dropped for its own token"
            )


def every_draft(decoder: Decoder, prompt: Any, stop_threshold: float | None = None) -> tuple[Proposal, np.ndarray]:
    """Each tree that the drafter can propose, and its chance. Tokens past the first three count as one."""
    if (size := decoder.drafter.size) > _MOST_NODES or decoder.target.vocab_size < VOCAB:
        raise InputError(f"the check needs {VOCAB} tokens, and a tree of up to {_MOST_NODES} nodes; got {size} nodes")
    subset = getattr(getattr(decoder.drafter, "expander", None), "subset", None)
    if subset is not None and not np.isin(np.arange(VOCAB), subset.ids).all():
        raise InputError(f"the check draws the ids under {VOCAB}, which this drafter's vocabulary does not all have")
    sampling = Sampling(temperature=1.5, processor=_three_tokens)
    tokens = np.tile(prompt, (_ROWS, 1))
    rows = make_rows(decoder, tokens, key=jax.random.key(0), sampling=sampling, stop_threshold=stop_threshold)
    requests: dict[int, list[Any]] = {}
    propose = jax.jit(
        functools.partial(_propose, lambda step, *asked: requests.setdefault(int(step), []).append(asked))
    )

    def run(scripts: list[Script]) -> Iterator[tuple[int, Proposal]]:
        """A chunk at a time, after each of which `requests` has its draws."""
        for first in range(0, len(scripts), _ROWS):
            requests.clear()
            proposal = jax.device_get(
                propose(decoder, rows, np.stack(scripts[first:][:_ROWS]).take(range(_ROWS), 0, mode="clip"))
            )
            jax.effects_barrier()
            if any(len(calls) > 1 or not 0 <= step < size for step, calls in requests.items()):
                raise InputError(f"the drafter must give each call of context.draw its own step, from 0 to {size - 1}")
            yield first, jax.tree.map(operator.itemgetter(slice(len(scripts) - first)), proposal)

    scripts, chances = [np.full((size, _MOST_NODES, _MOST_NODES), -1, np.int32)], [1.0]
    for step in itertools.count():
        grown, proposals, goes_on = [], [], False
        for first, proposal in run(scripts):
            proposals.append(proposal)
            goes_on |= any(later >= step for later in requests)
            for row in range(len(proposal.tokens)):
                script, chance = scripts[first + row], chances[first + row]
                outcomes = (
                    _outcomes(*(np.asarray(each)[row] for each in requests[step][0]))
                    if step in requests
                    else [((), 1.0)]
                )
                grown += [(_with_step(script, step, drawn), chance * odds) for drawn, odds in outcomes]
            if len(grown) > _MOST_SCRIPTS:
                raise InputError(f"the drafter can draw in over {_MOST_SCRIPTS:,} ways; check a smaller version of it")
        if not goes_on:
            break
        scripts, chances = map(list, zip(*grown, strict=True))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *proposals), np.array(chances)


def _three_tokens(logits: Float[Array, "vocab"], prefix: Prefix) -> Float[Array, "vocab"]:
    """Their logits are brought to one scale, since a `q` that is all but certain would hide a fault."""
    first = jnp.nan_to_num(logits[:VOCAB], neginf=-1e4)
    return jnp.full_like(logits, -jnp.inf).at[:VOCAB].set((first - first.mean()) / (first.std() + 1e-3))


def _propose(record: Any, decoder: Decoder, rows: Rows, scripts: Int[Array, "rows steps nodes children"]) -> Proposal:
    def run(decoder: Decoder, rows: Rows, scripts: Array) -> Proposal:
        def scripted(_: Array, __: Array, request: DrawRequest) -> Tokens:
            batch, nodes, children = request.picks.shape
            if max(nodes, children) > _MOST_NODES:
                raise InputError(
                    f"the check takes draws for up to {_MOST_NODES} nodes and children; check a smaller version"
                )
            q = _lumped(widened(request.q, request.subset))
            asked = q, request.picks, request.wanted, jnp.full(batch, request.replace)
            jax.debug.callback(record, request.step, *asked)
            tokens = scripts.take(np.arange(batch), 0, mode="clip")[:, request.step, :nodes, :children]
            return tokens.clip(0), tokens >= 0

        proposal, _ = dataclasses.replace(decoder, sampler=scripted).propose(decoder.start(rows))
        lumped = dataclasses.replace(proposal, tokens=proposal.tokens.clip(max=VOCAB), q=_lumped(proposal.q))
        return jax.tree.map(lambda array: array[:_ROWS], lumped)

    return placement_of(decoder.target).run(run, decoder, rows, scripts, batch=_ROWS)


def _lumped(q: Float[Array, "batch nodes vocab"]) -> Float[Array, "batch nodes 4"]:
    return jnp.concatenate([q[..., :VOCAB], q[..., VOCAB:].sum(-1, keepdims=True)], axis=-1)


def _outcomes(q: np.ndarray, picks: np.ndarray, wanted: np.ndarray, replace: bool) -> list[tuple[Any, float]]:
    """The children that one call can give a row's nodes, with their chances."""

    def of_node(node: int) -> list[tuple[Any, float]]:
        if not wanted[node]:
            return [((), 1.0)]
        if q[node, VOCAB] > 0:
            raise InputError(f"the check can follow draws from {VOCAB} tokens only; take q from context.distribution")
        left, count = q[node, :VOCAB].astype(np.float64), int(picks[node].sum())
        fixed = [*np.argsort(-left, kind="stable")[:count], *[-1] * (count - VOCAB)]
        left[fixed[:VOCAB]] = 0
        return [
            ((*fixed, *drawn), odds) for drawn, odds in sibling_draws(left, len(picks[node]) - count, replace=replace)
        ]

    each_way = itertools.islice(itertools.product(*map(of_node, range(len(q)))), _MOST_SCRIPTS + 1)
    return [([drawn for drawn, _ in way], math.prod(odds for _, odds in way)) for way in each_way]


def _with_step(script: Script, step: int, drawn: Any) -> Script:
    script = script.copy()
    for node, children in enumerate(drawn):
        script[step, node, : len(children)] = children
    return script
