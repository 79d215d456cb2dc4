"""Under `coupled`, a seed gives one text, whatever drafts it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import mcsd_jax as mcsd
from mcsd_jax.core.noise import waiting_times
from mcsd_jax.core.subset import Subset
from mcsd_jax.kernels import native
from mcsd_jax.kernels.argmax import first_argmax
from tests import drafters, reference, tiny
from tests.marks import slowly, thoroughly

TOKENS, LENGTHS = tiny.prompts([1, 9, 4, 6])


def no_repeat(logits, prefix):
    return logits.at[prefix.tokens[prefix.length - 1]].set(-jnp.inf)


SAMPLING = mcsd.Sampling(
    temperature=[1, 0.7, 1.5, 0],
    top_k=[0, 5, 0, 0],
    top_p=[1, 1, 0.8, 1],
    frequency_penalty=0.2,
    processor=no_repeat,
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Liar(mcsd.Drafter):
    """Claims to have drawn its fixed tokens from a `q` that all but rules them out, which biases any other rule."""

    size, depth = 4, 2

    def propose(self, state, context):
        tokens = (context.root + jnp.array([0, 1, 2, 3])) % 16
        q, kinds = jnp.full((len(tokens), 4, 16), 1e-6), jnp.full_like(tokens, mcsd.Kind.SAMPLED)
        return mcsd.Proposal.of(mcsd.Tree([-1, 0, 0, 1]), tokens, kinds, q), None


def decoded(target, draft, **options):
    shared = {
        "lengths": LENGTHS,
        "key": jax.random.key(1),
        "max_new_tokens": 24,
        "sampling": SAMPLING,
    }
    return mcsd.generate(target, draft, TOKENS, **shared, **{"verifier": "coupled"} | options)


@pytest.fixture(scope="module")
def plain():
    return decoded(tiny.model(), None)


@pytest.mark.parametrize(
    "case",
    [
        "dynamic",
        "liar",
        *slowly("look-up", "eagle3", "tail", "mesh"),
        *thoroughly("head", "dspark"),
    ],
)
def test_every_drafter_and_shape_gives_the_text_of_plain_decoding(plain, case):
    placing = {"mesh": mcsd.make_mesh(data=2, model=2)} if case == "mesh" else None
    target, draft = tiny.pair(placing=placing)
    options = {"tree": "dynamic:size=6,depth=3"}
    if case in ("liar", "eagle3", "dspark"):
        draft = Liar() if case == "liar" else drafters.random(case, target)
    elif case == "head":
        options = {
            "tree": "chain:5",
            "head": tiny.random_head(draft, judges_drawn=True),
            "stop_threshold": 0.6,
        }
    elif case == "look-up":
        options = {"tree": "2x2", "lookup": True, "draft_sampling": mcsd.Sampling(temperature=2)}
    elif case == "tail":
        plan = mcsd.Plan(
            tree="2x1", verifier="coupled", tail_rows=1, int8_draft=True, draft_vocabulary=12
        )
        options = {"plan": plan, "verifier": None, "slots": 3}
    result = decoded(target, draft, **options)
    np.testing.assert_array_equal(result.tokens, plain.tokens)
    np.testing.assert_allclose(result.sampling_logprobs, plain.sampling_logprobs, atol=1e-4)
    assert 0 < result.stats.accepted.sum() < result.stats.drafted.sum()


def test_sampling_logprobs_are_those_of_the_policy(plain):
    scores = mcsd.logprobs(tiny.model(), plain.sequences, sampling=SAMPLING, prompt_lengths=LENGTHS)
    np.testing.assert_allclose(
        np.asarray(scores)[plain.answer_mask], np.ravel(plain.sampling_logprobs), atol=1e-4
    )


@pytest.mark.parametrize("subset", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_drafter_that_equals_the_target_is_always_accepted(subset):
    """It would not be if it took the noise of another place, or of other ids."""
    ids, p = np.array([6, 1, 3]), np.zeros(8)
    p[ids] = 0.2, 0.5, 0.3

    @jax.tree_util.register_static
    class Same(mcsd.Expander):
        subset = property(lambda _: Subset.of(ids, 8))

        def expand(self, state, work, frontier, context):
            return (
                frontier.tokens[..., None],
                jnp.log(p[ids]) + 0 * frontier.tokens[..., None],
                work,
            )

    target, options = (
        tiny.Bigram.of(p),
        {"tree": "chain:3", "verifier": "coupled", "max_new_tokens": 20},
    )
    result = mcsd.generate(
        target,
        mcsd.TreeDrafter(Same()) if subset else target,
        [[0]] * 8,
        key=jax.random.key(0),
        **options,
    )
    assert result.stats.rounds.tolist() == [5] * 8 and len(np.unique(result.tokens, axis=0)) == 8


@pytest.mark.slow
def test_noise_picks_each_token_of_a_long_tail_as_often_as_it_should_and_independently():
    p = 1 / np.arange(1, 1025) ** 1.1
    p /= p.sum()
    keys, places = jax.random.split(jax.random.key(0), 64), jnp.tile(jnp.arange(512), (64, 1))
    times = waiting_times(keys, jnp.ones(64, bool), places, jnp.arange(1024))
    picks = np.asarray(first_argmax(p / times))
    assert reference.fit(np.bincount(picks.ravel(), minlength=1024), p) > 1e-3
    assert scipy.stats.kstest(np.asarray(times[:4]).ravel(), "expon").pvalue > 1e-3
    pairs, few = picks.clip(max=3).reshape(-1, 2) @ [4, 1], np.append(p[:3], p[3:].sum())
    assert reference.fit(np.bincount(pairs), np.outer(few, few).ravel()) > 1e-3


@pytest.mark.slow
def test_a_pipeline_gives_one_text_under_an_adaptive_plan_and_any_other(pipeline, monkeypatch):
    busy = tiny.measurement({"target": {1: 1.0, 4: 1.1, 8: 2.2}, "int8 draft": {2: 0.09}})
    monkeypatch.setattr("mcsd_jax.planning.measure.measure", lambda *_: busy)
    requests = [
        mcsd.Request("Hi " * count, temperature=1, seed=0, max_new_tokens=count**2)
        for count in (6, 2, 3, 2)
    ]
    engine, answers = mcsd.Engine(mcsd.Pipeline(pipeline.target, pipeline.draft), slots=4), {}
    for arrivals in (
        requests[:1],
        requests[1:],
    ):  # The first speculates alone, joins a plain batch, and is left alone.
        for request in arrivals:
            engine.add(request)
        answers |= {update.id: update.answer for update in engine.step()}
    while engine.busy:
        answers |= {update.id: update.answer for update in engine.step()}
    assert [answers[id].tokens for id in range(4)] == [
        each.tokens for each in pipeline.generate(requests, tree="none")
    ]
    assert (
        answers[0].stats.rounds > answers[0].stats.draft_calls / 8 > 0 == answers[1].stats.drafted
    )


def last_bits(logits, prefix):
    """Makes the text follow from the logits' last bits alone, so that any change in rounding scrambles it."""
    return (jax.lax.bitcast_convert_type(logits, jnp.uint32) % 251).astype(jnp.float32) / 8


@pytest.mark.parametrize("weights", ["bfloat16", *slowly("float16", 4, "sliding", "experts")])
@pytest.mark.slow
def test_native_kernels_give_the_same_logits_to_the_bit_in_any_tree_batch_or_chunk(weights):
    if not native.load():
        pytest.skip("needs the native kernels")
    settings = {
        "vocab": 264,
        "context": 600,
        "hidden_size": 64,
        "head_dim": 16,
        "intermediate_size": 96,
    }
    settings |= {"model_type": "mistral", "sliding_window": 40} if weights == "sliding" else {}
    settings |= {"model_type": "mixtral", "num_local_experts": 4} if weights == "experts" else {}
    target = tiny.model(
        placing={"dtype": "float16" if weights == "float16" else "bfloat16"}, **settings
    )
    target = mcsd.quantize(target, bits=4) if weights == 4 else target
    pipeline, prompt = mcsd.Pipeline(target, target, tiny.tokenizer()), list(range(53))
    shared = {
        "temperature": 1,
        "seed": 0,
        "max_new_tokens": 50,
        "eos_ids": [],
        "processor": last_bits,
    }
    alone = pipeline.generate(prompt, tree="none", prefix_cache=False, **shared)
    options = {
        "tree": "dynamic:size=7",
        "draft_sampling": mcsd.Sampling(temperature=3, processor=last_bits),
        **shared,
    }
    hit, *_ = pipeline.generate(
        [prompt[:21], prompt, [7]], batch_size=3, **options | {"seed": [1, 0, 2]}
    )[1:]
    assert (
        hit.cached_tokens == 20
        and 0 < hit.stats.accepted < hit.stats.drafted
        and hit.tokens == alone.tokens
    )
    [score] = pipeline.score([prompt], [alone.tokens])
    # XLA sums these.
    np.testing.assert_allclose([hit.logprobs, score.logprobs], [alone.logprobs] * 2, atol=2e-6)


@pytest.mark.slow
def test_command_says_whether_the_texts_are_identical(mcsd_command, folders):
    flags = (
        "--target-model",
        folders[0],
        "--draft-model",
        folders[1],
        "--temperature",
        1,
        "--max-new-tokens",
        12,
    )
    assert (
        "the texts are identical"
        in mcsd_command("generate", "Hi", *flags, "--run-baseline", "--seed", 0)[2]
    )
    other = mcsd_command(
        "generate", "Hi", *flags, "--run-baseline", "--seed", 0, "--k-config", "2"
    )[2]
    assert "1 of 1 texts differ" in other
