"""EAGLE-3 and DFlash. A miswired drafter still gives exact output, so these tests look at the drafts."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.core.subset import Subset
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.draft.context import draft_distribution
from mcsd_jax.draft.sources.base import Frontier
from tests import drafters, families, tiny
from tests.decode.test_distribution import LEAST_P_VALUE, VOCAB, p_values
from tests.drafters import COVERED, LEVELS, TEXT
from tests.marks import thoroughly

pytestmark = pytest.mark.filterwarnings("ignore:the drafter does not say")

KINDS = ["eagle3", "dflash", "dflash2", "dspark"]
QUICK = [
    "eagle3, SpecForge",
    "eagle3, speculators, 3.1",
    "dflash, z-lab, sliding",
    "dflash2, z-lab",
    "dspark, speculators",
]
# No candidate is right at these places, which ends a round there.
WITHHELD = np.array([7, 8, 11, 22, 25, 26])
TREE = "[-1,0,0,1,2,2,3,5,5,8]"  # the text goes through second children, beside a branch that must stay unseen


def follow_text(logits, prefix):
    return jnp.where(jnp.arange(16) == jnp.asarray(TEXT)[prefix.length], 0.0, -jnp.inf)


def wrong_then_right(keys, rounds, request):
    places = request.prefixes().length
    right = (jnp.asarray(TEXT)[places] + 2 * jnp.isin(places, WITHHELD)) % 16
    return jnp.stack([(right + 1) % 16, right], axis=-1), jnp.ones(request.picks.shape, bool)


@jax.jit
def drafts_along_text(decoder, rows):
    """`q` at each node on the text, by its round's root and its depth. NaN where no round had such a node."""

    def watch(log, before, scored, after):
        nodes, root = np.array([0, 2, 5, 8]), before.lengths[:, None] - 1
        on_text = jnp.cumprod(
            scored.proposal.tokens[:, nodes] == jnp.asarray(TEXT)[root + np.arange(LEVELS)], axis=1
        )
        q = jnp.where(on_text[..., None], scored.proposal.q[:, nodes], jnp.nan)
        return log.at[np.arange(len(q)), jnp.where(before.active, root[:, 0], len(TEXT))].set(
            q, mode="drop"
        )

    return decoder.run(rows, jnp.full((len(rows.prompts), len(TEXT), LEVELS, 16), jnp.nan), watch)[
        1
    ]


def error_of(drafter, target, expected):
    decoder = make_decoder(
        target, drafter, mcsd.Plan(tree=TREE, verifier="naive"), max_new_tokens=28
    )
    decoder, lengths = (
        dataclasses.replace(decoder, sampler=jax.tree_util.Partial(wrong_then_right)),
        np.array([2, 20]),
    )
    sampling = {
        "sampling": mcsd.Sampling(temperature=0, processor=follow_text),
        "draft_sampling": mcsd.Sampling(),
    }
    prompts = np.tile(TEXT[:20], (2, 1))
    rows = make_rows(
        decoder,
        prompts,
        lengths=lengths,
        budgets=30 - lengths,
        eos_ids=(),
        key=jax.random.key(0),
        **sampling,
    )
    q = np.asarray(drafts_along_text(decoder, rows))[:, 1:]
    found = ~np.isnan(q[..., 0])
    assert found[0].sum(0).min() >= 3 and found[0, :, 0].sum() > found[0, :, -1].sum(), (
        "some rounds must end early"
    )
    ids = COVERED if expected.shape[-1] == len(COVERED) else np.arange(16)
    np.testing.assert_allclose(q[found][:, ids].sum(-1), 1, atol=1e-5)
    ours, theirs = (
        np.log(np.maximum(each, 1e-30))
        for each in (q[..., ids], np.asarray(jax.nn.softmax(expected)))
    )
    return np.abs(ours - theirs)[found].max()


@pytest.fixture(scope="module")
def outputs():
    with np.load(drafters.FIXTURES / "drafter_outputs.npz") as arrays:
        return dict(arrays)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in drafters.layouts()
    ],
)
def test_drafts_equal_the_publishers_at_every_depth_after_partly_accepted_rounds(
    name, outputs, tmp_path
):
    target = drafters.target()
    drafter = mcsd.load_drafter(drafters.write(tmp_path, name), target)
    assert error_of(drafter, target, outputs[name]) < 1e-4
    # The same program on other weights, so the check is seen to fail.
    swapped = {"fc.weight": jnp.roll(drafter.expander.weights["fc.weight"], 16, axis=1)}
    miswired = dataclasses.replace(drafter.expander, weights=drafter.expander.weights | swapped)
    assert error_of(mcsd.TreeDrafter(miswired), target, outputs[name]) > 0.01


@pytest.mark.parametrize("name", [name for name in drafters.layouts() if "dspark" in name])
def test_dspark_estimates_acceptance_as_its_publishers_do(name, outputs, tmp_path):
    target, root = drafters.target(), 9
    network = mcsd.load_drafter(drafters.write(tmp_path, name), target).expander

    @jax.jit
    def estimates(target, network):
        tokens, positions = jnp.asarray(TEXT[None]), jnp.arange(len(TEXT))[None]
        output = mcsd.feed(
            target, tokens, positions, jnp.tri(len(TEXT), dtype=bool)[None], None, network.layers
        )
        text = mcsd.Prefix(tokens, *[jnp.array([root + 1])] * 2)
        state = network.observe(
            network.init(1, 64), mcsd.Seen(target, text, positions, jnp.array([root]), *output[::2])
        )
        context = mcsd.Context(target, None, text, *[None] * 7)
        work = network.begin(state, context, LEVELS, 1)
        levels = (
            Frontier(tokens[:, root + level, None], None, None, level, None, None, None)
            for level in range(LEVELS)
        )
        return jnp.concatenate(
            [
                network.acceptance(network.expand(state, work, each, context)[0])[0]
                for each in levels
            ]
        )

    np.testing.assert_allclose(
        estimates(target, network), outputs[f"{name}, acceptance"][root - 1].ravel(), atol=1e-5
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("eagle3", {"tree": "dynamic:size=6,depth=3", "verifier": "traversal", "min_depth": 1}),
        ("dspark", {"tree": "2x2", "verifier": "univer", "stop_threshold": 0.6, "min_depth": 1}),
        ("dflash2", {"tree": "dynamic:size=6,depth=3", "verifier": "traversal"}),
        *thoroughly(
            ("dflash", {"tree": "dynamic:size=6,depth=3", "verifier": "traversal"}),
            ("dspark", {"tree": "dynamic:size=6,depth=3", "lookup": True}),
            *(
                ("eagle3", {"tree": "3x2", "verifier": rule})
                for rule in ("univer", "without_replacement", "with_replacement", "naive")
            ),
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_loop_samples_the_target(kind, options):
    target = tiny.model(vocab=VOCAB, layers=1)
    assert min(p_values(target, drafters.random(kind, target), **options)) > LEAST_P_VALUE


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_every_way_that_the_draws_can_fall_is_exact(kind):
    target = tiny.model(layers=1)
    tree = "dynamic:size=4,depth=2,beam=2,children=2"
    mcsd.check_drafter(
        drafters.random(kind, target), target, tree=tree, min_depth=1, stop_threshold=0.6
    )


@pytest.mark.parametrize(
    ("kind", "axes", "options"),
    [
        ("eagle3", None, {"tree": "3x2x1", "lookup": True}),
        ("dspark", "Explicit", {"tree": "dynamic:size=12,depth=9"}),  # deeper than its block
        pytest.param(
            "eagle3", "Auto", {"tree": "2x2", "tree_attention": False}, marks=pytest.mark.thorough
        ),
        ("dflash2", "Explicit", {"tree": "dynamic:size=12", "verifier": "coupled"}),
        ("dflash", None, {"tree": "3x2x1"}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_greedy_output_inside_jit_is_the_targets(kind, axes, options):
    mesh = axes and jax.make_mesh(
        (2, 2), ("data", "model"), (getattr(jax.sharding.AxisType, axes),) * 2
    )
    target, (tokens, lengths) = (
        tiny.model(vocab=6, placing={"mesh": mesh}),
        tiny.prompts([1, 19, 4], vocab=6),
    )

    @jax.jit
    def decode(target, drafter):
        return mcsd.generate(
            target,
            drafter,
            tokens % 6,
            lengths=lengths,
            max_new_tokens=16,
            sampling=tiny.GREEDY,
            **options,
        )

    result = decode(target, drafters.random(kind, target))
    np.testing.assert_array_equal(
        result.tokens, tiny.greedy_reference(tiny.model(vocab=6), tokens, lengths, 16)
    )
    assert result.stats.accepted.sum() > 5
    assert (result.stats.draft_calls == result.stats.rounds).all() == (kind != "eagle3"), (
        "one pass gives a whole tree"
    )


def test_reduced_vocabulary_is_steered_by_token_ids_and_sampled_at_its_own_size():
    logits, text = jnp.asarray(tiny.tensor("logits", (1, 1, 16))), jnp.array([[[4, 3, 9, 9]]])
    prefix = mcsd.Prefix(text, jnp.array([[4]]), jnp.array([[1]]))
    settings = {
        "logit_bias": {3: 9.0, 8: 1.0},
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.3,
        "top_k": 7,
    }
    sampling = mcsd.Sampling(
        **settings, processor=lambda logits, _: logits.at[11].add(2.0)
    ).for_batch(1)
    q = draft_distribution(
        logits[..., COVERED], sampling, lambda: prefix, 16, Subset.of(COVERED, 16)
    )
    whole = draft_distribution(
        jnp.where(np.isin(np.arange(16), COVERED), logits, -jnp.inf), sampling, lambda: prefix, 16
    )
    np.testing.assert_allclose(q, whole[..., COVERED], atol=1e-6)


def test_zlabs_dflash_scales_its_embeddings_as_gemma_does(tmp_path):
    target = families.model("gemma4", vocab=16)

    def block_logits(**settings):
        reads = {"dflash_config": {"target_layer_ids": [0, 1, 2], "mask_token_id": 3, **settings}}
        network = mcsd.load_drafter(
            drafters.write(tmp_path, "dflash, z-lab", reads | {"num_target_layers": 4}), target
        ).expander
        text = mcsd.Prefix(jnp.array([[5]]), *[jnp.array([1])] * 2)
        context = mcsd.Context(target, None, text, *[None] * 7)
        return jax.jit(
            lambda network: network.begin(network.init(1, 64), context, LEVELS, 1).logits
        )(network)

    scaled = block_logits(input_embedding_scale=4.0)  # the square root of the width
    np.testing.assert_allclose(block_logits(), scaled, atol=1e-6)
    assert np.abs(block_logits(input_embedding_scale=2.0) - scaled).max() > 0.01


@pytest.mark.slow
def test_eagle3_that_borrows_part_of_the_output_layer_gives_the_targets_text(tmp_path):
    target, (tokens, lengths) = drafters.target(), tiny.prompts([3, 5])
    drafter = mcsd.load_drafter(
        drafters.write(tmp_path, "eagle3, SpecForge", changed={"lm_head.weight": None}), target
    )
    result = mcsd.generate(
        target, drafter, tokens, lengths=lengths, max_new_tokens=8, sampling=tiny.GREEDY, tree="4x2"
    )
    np.testing.assert_array_equal(result.tokens, tiny.greedy_reference(target, tokens, lengths, 8))
    assert result.stats.accepted.sum() > 0


def test_drawing_a_level_once_gives_the_tree_of_drawing_at_each_node():
    target, (tokens, lengths) = tiny.model(layers=1), tiny.prompts([3, 9])
    plan = mcsd.Plan(tree="dynamic:size=12,depth=4,beam=3", verifier="coupled")
    decoder = make_decoder(target, drafters.random("dflash", target), plan, max_new_tokens=8)

    def proposed(
        processor,
    ):  # A processor, even one that changes nothing, makes each node draw for itself.
        sampling = mcsd.Sampling(temperature=[0.8, 0], top_k=6, processor=processor)
        rows = make_rows(decoder, tokens, lengths=lengths, key=jax.random.key(0), sampling=sampling)
        return jax.jit(lambda decoder, rows: decoder.propose(decoder.start(rows))[0])(decoder, rows)

    once, each = proposed(None), proposed(lambda logits, _: logits)
    assert once.live.all() and once.depths.max() > 1
    np.testing.assert_array_equal([once.tokens, once.parents], [each.tokens, each.parents])
