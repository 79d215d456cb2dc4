"""The real drafter under enumeration: where it stops, and which nodes it keeps, must not bias the output."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mcsd_jax import DynamicTree, Sampling, Tree, make_mesh, quantize
from mcsd_jax.core.proposal import Drawing
from mcsd_jax.draft.base import Context
from mcsd_jax.draft.dynamic import DynamicShape
from mcsd_jax.draft.fixed import FixedShape
from mcsd_jax.draft.lookup import GUESSES, _graft
from mcsd_jax.draft.model import ModelDrafter
from mcsd_jax.verify import VERIFIERS
from tests import tiny
from tests.verify.enumeration import DEPTH, VOCAB, bias, random_table

BUSHY, DYNAMIC = Tree([-1, 0, 0, 1, 2, 3]), DynamicTree(size=5, depth=DEPTH, beam=2, children=2)


def every_draft(shape, monkeypatch, drawing=Drawing.WITHOUT_REPLACEMENT, model=None):
    """Run the drafter on every sequence of draws without replacement. Returns the proposals and their chances."""
    pairs = list(itertools.permutations(range(VOCAB), shape.children))
    # One entry per level and node fed. The first call's first node is not the root, and gets no children.
    scripts = np.array([(pairs[0], *rest) for rest in itertools.product(pairs, repeat=DEPTH * shape.fed - 1)], np.int32)
    scripts, batch, chances = scripts.reshape(len(scripts), DEPTH, shape.fed, -1), len(scripts), []

    def scripted_draw(self, context, level, q, picks, prefixes):
        tokens = jnp.asarray(scripts[:, len(chances)])
        drawn = jnp.take_along_axis(q, tokens, axis=2)
        left = 1 - (drawn.cumsum(-1) - drawn)
        chance = jnp.where(picks, tokens == q.argmax(-1, keepdims=True), drawn / left).prod(-1)
        chances.append(chance[:, 0 if chances else 1 :].prod(-1))
        return tokens, jnp.ones(tokens.shape, bool)

    @jax.jit
    def propose(drafter):
        tokens, lengths = jnp.ones((batch, 8), jnp.int32), jnp.ones(batch, jnp.int32)
        keys, sampling = jax.random.split(jax.random.key(0), batch), Sampling(temperature=1.5).for_batch(batch)
        context = Context(tokens, lengths, lengths, lengths > 0, keys, lengths, sampling, jnp.full(batch, 0.6))
        return drafter.propose(drafter.model.init_cache(batch, 8), context)[0], jnp.stack(chances).prod(0)

    with monkeypatch.context() as patch:
        patch.setattr(ModelDrafter, "_draw", scripted_draw)
        # Unrolled, so that each level's chances can leave the loop.
        patch.setattr(
            jax.lax, "while_loop", lambda _, body, state: functools.reduce(lambda s, _: body(s), range(DEPTH), state)
        )
        proposals, total = propose(ModelDrafter(model or draft(), shape, drawing, VOCAB))
    possible = np.asarray(total) > 0
    return jax.tree.map(lambda array: np.asarray(array)[possible], proposals), np.asarray(total, np.float64)[possible]


def draft():
    return tiny.model(vocab=VOCAB, layers=1)


SHAPES = {
    "chain with a head": lambda: FixedShape(tiny.random_head(draft()), 1, Tree.chain(DEPTH), True),
    "tree with a head": lambda: FixedShape(tiny.random_head(draft()), 1, BUSHY, True),
    "tree by confidence": lambda: FixedShape(None, 1, BUSHY, True),
    "dynamic": lambda: DynamicShape(None, 1, DYNAMIC),
    "dynamic with a head": lambda: DynamicShape(tiny.random_head(draft()), 1, DYNAMIC),
}


@pytest.mark.parametrize("name", SHAPES)
def test_adaptive_draft_is_exact(name, monkeypatch):
    proposals, chances = every_draft(SHAPES[name](), monkeypatch)
    assert len(np.unique(proposals.parents * proposals.live, axis=0)) > 1, "the shape must depend on the draws"
    for rule, kind in itertools.product(["without_replacement", "traversal"], ["dense", "zeros"]):
        assert bias(VERIFIERS[rule].judge, proposals, chances, random_table(np.random.default_rng(0), kind)) < 1e-5


@pytest.mark.parametrize(
    ("rule", "name"), [("univer", "tree with a head"), ("univer", "dynamic"), ("traversal", "dynamic with a head")]
)
def test_int8_draft_on_a_mesh_is_exact_alone_and_beside_a_look_up(rule, name, monkeypatch):
    model = tiny.model(vocab=VOCAB, layers=1, placing={"mesh": make_mesh(model=min(jax.device_count(), 2))})
    proposals, chances = every_draft(SHAPES[name](), monkeypatch, VERIFIERS[rule].drawing, quantize(model))
    grafted, _ = jax.vmap(_graft, (0, None, None))(proposals, jnp.arange(GUESSES) % VOCAB, jnp.arange(GUESSES) < 2)
    size = proposals.tokens.shape[1] + 2  # the rest are void
    kept = {name: getattr(grafted, name)[:, :size] for name in ("tokens", "parents", "kinds", "q")}
    grafted = dataclasses.replace(grafted, **kept, ancestors=grafted.ancestors[:, :size, :size])
    for each in (proposals, jax.device_get(grafted)):
        assert bias(VERIFIERS[rule].judge, each, chances, random_table(np.random.default_rng(0), "dense")) < 1e-5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeepsLikelyTokens(DynamicShape):
    """Deliberately wrong: a sampled token is dropped for its own score."""

    def choose(self, level, context):
        choice = super().choose(level, context)
        own = jnp.take_along_axis(level.confidence.reshape(len(level.q), -1), choice.candidates, axis=1)
        return choice._replace(used=choice.used & (own > 0.25))


def test_enumeration_rejects_dropping_a_token_for_its_own_score(monkeypatch):
    proposals, chances = every_draft(KeepsLikelyTokens(None, 1, DYNAMIC), monkeypatch)
    p = random_table(np.random.default_rng(0), "dense")
    assert bias(VERIFIERS["without_replacement"].judge, proposals, chances, p) > 1e-3
