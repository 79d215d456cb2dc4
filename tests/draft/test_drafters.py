"""The real drafter under enumeration: where it stops, and which nodes it keeps, must not bias the output."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.checks.drafter import every_draft
from mcsd_jax.checks.enumeration import VOCAB, bias, random_table
from mcsd_jax.decode.arguments import make_decoder
from mcsd_jax.draft.chain import GUESSES, Chain, _graft
from mcsd_jax.draft.shapes.dynamic import DynamicShape
from mcsd_jax.verify import VERIFIERS
from tests import tiny

BUSHY, DYNAMIC = "[-1,0,0,1,2,3]", "dynamic:size=5,depth=3,beam=2,children=2"
SHAPES = {
    "chain with a head": ("chain:3", "fed"),
    "tree with a head": (BUSHY, "fed"),
    "tree with a head for draws": (BUSHY, "drawn"),
    "tree by confidence": (BUSHY, False),
    "dynamic": (DYNAMIC, False),
    "dynamic with a head": (DYNAMIC, "fed"),
    "dynamic with a head for draws": (DYNAMIC, "drawn"),
}
STOPPING = {"stop_threshold": 0.6, "min_depth": 1}


def draft(**options):
    return tiny.model(vocab=VOCAB, layers=1, **options)


def drafts(name, model, rule="traversal"):
    tree, judges = SHAPES[name]
    plan = mcsd.Plan(tree=tree, verifier=rule, **STOPPING)
    head = tiny.random_head(draft(), judges_drawn=judges == "drawn") if judges else None
    return every_draft(
        make_decoder(model, model, plan, max_new_tokens=1, head=head), [1], plan.stop_threshold
    )


def error(rule, proposals, chances, kind="dense"):
    return abs(
        bias(
            VERIFIERS[rule].judge, proposals, chances, random_table(np.random.default_rng(0), kind)
        ).error
    )


@pytest.mark.parametrize("name", SHAPES)
def test_adaptive_draft_is_exact(name):
    proposals, chances = drafts(name, draft())
    assert len(np.unique(proposals.parents * proposals.live, axis=0)) > 1, (
        "the shape must depend on the draws"
    )
    for rule in ("without_replacement", "traversal"):
        assert max(error(rule, proposals, chances, kind) for kind in ("dense", "zeros")) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "name"),
    [("univer", "tree with a head"), ("univer", "dynamic"), ("traversal", "dynamic with a head")],
)
def test_int8_draft_on_a_mesh_is_exact_alone_and_beside_a_look_up(rule, name):
    model = mcsd.quantize(draft(placing={"mesh": mcsd.make_mesh(model=min(jax.device_count(), 2))}))
    proposals, chances = drafts(name, model, rule)
    grafted, _ = jax.vmap(_graft, (0, None))(
        proposals, Chain(0, jnp.arange(GUESSES) % VOCAB, jnp.arange(GUESSES) < 2)
    )
    size = proposals.tokens.shape[1] + 2  # the rest are void
    kept = {name: getattr(grafted, name)[:, :size] for name in ("tokens", "parents", "kinds", "q")}
    grafted = dataclasses.replace(grafted, **kept, ancestors=grafted.ancestors[:, :size, :size])
    assert max(error(rule, each, chances) for each in (proposals, jax.device_get(grafted))) < 1e-5


def test_check_rejects_dropping_a_token_for_its_own_score(monkeypatch):
    choose = DynamicShape.choose

    def keeps_likely_tokens(self, level, context):
        choice = choose(self, level, context)
        own = jnp.take_along_axis(
            level.confidence.reshape(len(level.live), -1), choice.candidates, axis=1
        )
        return choice._replace(used=choice.used & (own > 0.25))

    monkeypatch.setattr(DynamicShape, "choose", keeps_likely_tokens)
    with pytest.raises(ValueError, match="is not exact: the output begins"):
        mcsd.check_drafter(draft(), draft(), tree="dynamic:size=4,depth=2,children=2", **STOPPING)
