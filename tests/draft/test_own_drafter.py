"""The manual's rule and drafter, and the seams that they stand on."""

import dataclasses
import json
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import tiny
from tests.test_examples import ROOT, blocks

RULE, DRAFTER = (
    next(block for block in blocks(ROOT / "docs" / "extending.md", "python") if name in block)
    for name in ("def first_child", "class EarlyExit")
)


def defined(code, name, change=("", "")):
    assert change[0] in code
    exec(code.replace(*change) if change[0] else code, names := {"__name__": __name__})
    return names[name]


def test_examples_are_short_and_import_only_what_is_exported():
    assert (RULE.count("\n") < 30, DRAFTER.count("\n") < 60, "from mcsd_jax" in RULE + DRAFTER) == (
        True,
        True,
        False,
    )
    assert set(re.findall(r"mcsd\.(\w+)", RULE + DRAFTER)) <= set(mcsd.__all__)


@pytest.mark.slow
def test_rule_passes_its_check_and_one_that_forgets_the_residual_does_not():
    assert mcsd.check_verifier(defined(RULE, "rule")) is None
    with pytest.raises(ValueError, match=r"first_child is not exact: .* The tree is 1,"):
        mcsd.check_verifier(defined(RULE, "rule", ("mcsd.residual(p[node], q)", "p[node]")))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("", ""), None),
        (
            (
                "context.draw(q, step)",
                "context.draw(q**2 / (q**2).sum(-1, keepdims=True), step)._replace(q=q)",
            ),
            "is not exact",
        ),
        (("drawn.tokens[:, 0]", "q.argmax(-1)"), "is not exact"),
        (("context.draw(q, step)", "context.draw(q, 0)"), "its own step"),
    ],
    ids=["right", "draws from another q", "calls its top pick a draw", "reuses its luck"],
)
def test_drafter_passes_its_check_and_broken_ones_do_not(change, cause):
    drafter = defined(DRAFTER, "EarlyExit", change)(layer=1, depth=2)
    if cause is None:
        assert mcsd.check_drafter(drafter, tiny.model()) is None and not jax.tree.leaves(drafter)
    else:
        with pytest.raises(ValueError, match=cause):
            mcsd.check_drafter(drafter, tiny.model())


@pytest.mark.slow
def test_both_work_in_a_pipeline_a_plan_a_comparison_and_a_plot(deep_pipeline, tmp_path):
    rule, drafter = defined(RULE, "rule"), defined(DRAFTER, "EarlyExit")(layer=2, depth=2)
    own, settings = (
        mcsd.Pipeline(deep_pipeline.target, drafter),
        {"max_new_tokens": 24, "eos_ids": []},
    )
    answer = own.generate("Hi", verifier=rule, **settings)
    assert (
        answer.tokens == deep_pipeline.generate("Hi", tree="none", **settings).tokens
        and answer.stats.accepted > 0
    )
    assert str(answer.plan) == "drafter EarlyExit, first_child"
    stored = json.loads(json.dumps(answer.to_dict()))["plan"]
    assert own.prepare("Hi", plan=stored, verifier=rule).plan == answer.plan
    systems = {"mine": {"draft": drafter, "verifier": rule}, "paper": {"tree": "2x2"}}
    report = mcsd.compare(
        deep_pipeline, ["Hi"], systems, out=tmp_path / "out.json", progress=False, **settings
    )
    calls = {row["system"]: row["tokens_per_call"] for row in report.to_dict()["summary"]}
    assert (calls["plain"], calls["mine"], "| mine " in str(report)) == (
        1,
        answer.tokens_per_call,
        True,
    )
    assert [label.get_text() for label in report.plot().axes[0].get_yticklabels()] == [
        "mine",
        "paper",
    ]
    again = mcsd.compare(
        deep_pipeline, ["Hi"], systems, out=tmp_path / "out.json", progress=False, **settings
    )
    assert again.to_dict()["runs"] == report.to_dict()["runs"]


@jax.tree_util.register_static
class Spy(mcsd.Expander):
    """Keeps the states that it is shown, and turns the latest of them into the logits of every node."""

    layers = (1,)

    def init(self, batch, capacity):
        return jnp.zeros((batch, capacity, 16))

    def observe(self, state, seen):
        places = jnp.where(
            jnp.arange(seen.positions.shape[1]) < seen.counts[:, None],
            seen.positions,
            state.shape[1],
        )
        return jax.vmap(lambda row, places, new: row.at[places].add(new, mode="drop"))(
            state, places, seen.states[0]
        )

    def expand(self, state, work, frontier, context):
        jax.debug.callback(SHOWN.append, (state, context.text.length))
        hidden = (
            jnp.take_along_axis(state, context.text.length[:, None, None] - 2, axis=1)
            + 0 * frontier.tokens[..., None]
        )
        return hidden, context.target.logits(hidden), work


SHOWN = []


@pytest.mark.parametrize(
    "options",
    [{"tree": "8x2"}, {"tree": "2", "lookup": True}, {"tree": "8", "tree_attention": False}],
    ids=str,
)
def test_expander_sees_each_state_of_prompts_and_accepted_paths_once(options):
    target, (tokens, lengths) = tiny.model(), tiny.prompts([37, 2])
    result = mcsd.generate(
        target,
        mcsd.TreeDrafter(Spy()),
        tokens,
        lengths=lengths,
        max_new_tokens=20,
        sampling=tiny.GREEDY,
        **options,
    )
    jax.effects_barrier()
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(target, tokens, lengths, 20))
    positions = np.tile(np.arange(57), (2, 1))
    [expected] = mcsd.feed(
        target, result.sequences, positions, np.tri(57, dtype=bool)[None], None, [1]
    ).states
    shown, known = map(np.asarray, SHOWN[-1])
    assert result.stats.accepted.sum() > 2 and (known > lengths + 10).all()
    np.testing.assert_allclose(
        shown[:, :57], expected * (positions < known[:, None] - 1)[..., None], atol=1e-4
    )


def test_model_may_keep_a_group_for_each_kind_of_layer():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Ensemble:
        parts: dict
        vocab_size, context_length, eos_ids = 16, 64, ()

        def __call__(self, tokens, positions, mask, cache):
            outputs = {
                name: part(tokens, positions, mask, cache and cache[name])
                for name, part in self.parts.items()
            }
            return sum(hidden for hidden, _ in outputs.values()), {
                name: new for name, (_, new) in outputs.items()
            }

        def logits(self, hidden):
            return self.parts["narrow"].logits(hidden)

        def init_cache(self, batch, capacity):
            return {name: part.init_cache(batch, capacity) for name, part in self.parts.items()}

    model = Ensemble({"narrow": tiny.model(layers=1), "wide": tiny.model(layers=1, head_dim=8)})
    mcsd.check_model(model)
    tokens, lengths = tiny.prompts([3, 20])

    @jax.jit
    @chex.assert_max_traces(n=1)
    def decode(model, lengths):
        return mcsd.generate(
            model,
            model,
            tokens % 16,
            lengths=lengths,
            max_new_tokens=9,
            tree="2x1",
            sampling=tiny.GREEDY,
        )

    for each in (lengths, lengths - 1):
        np.testing.assert_array_equal(
            decode(model, each).tokens, tiny.greedy_reference(model, tokens % 16, each, 9)
        )
        assert decode(model, each).stats.rounds.tolist() == [3, 3]
