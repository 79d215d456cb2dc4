"""A pipeline's slots and prefixes: the work that they save, and that they change no token."""

import dataclasses
import functools
import gc

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mcsd_jax as mcsd
from mcsd_jax.decode import slots
from mcsd_jax.decode.arguments import make_decoder, make_rows
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.kernels.platforms import ACCELERATOR, Platform
from mcsd_jax.models.prefill import Caches
from tests import drafters, families, logged, tiny
from tests.marks import slowly, thoroughly

END = 250
SHARED = np.random.default_rng(0).integers(200, size=1500).tolist()
ONE_TOKEN = {"tree": "1", "max_new_tokens": 1}


@pytest.fixture
def counted(cpu_shapes):
    return mcsd.Pipeline(logged.counting(), logged.counting(name="draft"), tiny.tokenizer())


def test_samples_and_prompts_that_begin_alike_read_the_beginning_once(counted):
    with logged.calls() as calls:
        answers = counted.generate(SHARED, samples=8, **ONE_TOKEN)
    assert all(1499 <= logged.tokens_fed(calls, name) < 1.3 * 1500 for name in ("target", "draft"))
    assert [answer.cached_tokens for answer in answers] == [0, *[1499] * 7]
    counted.prefix_cache.clear()
    with logged.calls() as calls:
        answers = counted.generate(
            [SHARED + [200 + number] * 20 for number in range(12)], **ONE_TOKEN
        )
    assert all(logged.tokens_fed(calls, name) < 1.3 * 1500 for name in ("target", "draft"))
    assert [answer.cached_tokens for answer in answers] == [0, *[1499] * 11]
    with logged.calls() as calls:
        answers = counted.generate(SHARED, samples=3, prefix_cache=False, **ONE_TOKEN)
    assert logged.tokens_fed(calls) > 3 * 1499 and not any(
        answer.cached_tokens for answer in answers
    )


def test_second_turn_reads_only_what_is_new(counted):
    first = counted.generate(SHARED, tree="1", max_new_tokens=40)
    with logged.calls() as calls:
        second = counted.generate([*SHARED, *first.tokens, *range(16)], **ONE_TOKEN)
    assert second.cached_tokens == 1539 and [call[1:] for call in calls if call[0] == "target"] == [
        (1, 16),
        (1, 2),
    ]


def test_slots_stay_busy_and_more_prompts_take_no_more_memory_or_programs(counted, compilations):
    lengths = [100 if number % 8 == 0 else 10 for number in range(160)]
    prompts = [[number, END - length] for number, length in enumerate(lengths)]

    def run(count):
        most = 0
        for index, answer in enumerate(
            counted.prepare(prompts[:count], tree="none", batch_size=8, eos_ids=[END]).answers()
        ):
            assert answer.tokens == list(range(END - lengths[index] + 1, END + 1))
            most = max(most, sum(array.nbytes for array in jax.live_arrays()))
        return most

    gc.collect()
    few = run(16)
    counted.generate(prompts[15], tree="none", eos_ids=[END])
    compilations.clear()
    with logged.calls() as calls:
        many = run(160)
    assert sum(lengths) / (8 * calls.count(("target", 8, 1))) > 0.8
    assert many <= few and not compilations


@jax.tree_util.register_static
class Summing(mcsd.Expander):
    """Its state is a sum over all that it has seen, which cannot be cut short."""

    def init(self, batch, capacity):
        return jnp.zeros(batch, jnp.int32)

    def observe(self, state, seen):
        tokens = jnp.take_along_axis(seen.text.tokens, seen.positions, axis=1, mode="clip")
        return state + jnp.where(jnp.arange(tokens.shape[1]) < seen.counts[:, None], tokens, 0).sum(
            1
        )

    def expand(self, state, work, frontier, context):
        angles = (state[:, None] + frontier.tokens)[..., None] * jnp.arange(
            context.target.vocab_size
        )
        return frontier.tokens[..., None], jnp.cos(angles), work


@functools.cache
def pipeline_with(kind):
    if kind in families.CONFIGS:
        return mcsd.Pipeline(
            *(families.model(kind, noise, context=600) for noise in (0, 0.15)), tiny.tokenizer()
        )
    placing = {"mesh": mcsd.make_mesh(data=2, model=2)} if kind == "mesh" else None
    settings = {"context": 600} | (
        {"model_type": "mistral", "sliding_window": 5} if kind == "sliding" else {}
    )
    target = tiny.model(placing=placing, **settings)
    if kind in ("eagle3", "dspark"):
        draft = drafters.random(kind, target)
    else:
        draft = (
            mcsd.TreeDrafter(Summing())
            if kind == "own"
            else tiny.model(0.15, placing=placing, **settings)
        )
    return mcsd.Pipeline(target, draft, tiny.tokenizer())


STEMS = np.random.default_rng(1).integers(16, size=(2, 120)).tolist()
ARRIVALS = st.lists(
    st.tuples(st.sampled_from(STEMS), st.sampled_from([0, 1, 2, 17, 90, 120]), st.integers(0, 2)),
    min_size=3,
    max_size=7,
)
FAMILIES = families.EVERY_KIND + families.FURTHER


@pytest.mark.parametrize(
    "kind",
    [
        "model",
        *slowly("eagle3", "accelerator", "qwen3.5"),
        *thoroughly(
            "own",
            "mesh",
            "dspark",
            "sliding",
            "look-up",
            *(name for name in FAMILIES if name != "qwen3.5"),
        ),
    ],
)
@pytest.mark.slow
def test_every_row_gets_what_it_gets_alone_whatever_the_slots_and_hits(kind, monkeypatch):
    pipeline, hits = pipeline_with(kind), []
    settings = {"tree": "2x1", "verifier": "traversal"}
    settings |= {
        "lookup": kind == "look-up",
        "temperature": 1,
        "max_new_tokens": 12,
        "eos_ids": [3],
    }
    if kind == "accelerator":  # several prompts are read side by side
        platform = dataclasses.replace(ACCELERATOR, prefill_tokens=48, least_prefill_chunk=16)
        monkeypatch.setattr(Platform, "of", staticmethod(lambda _: platform))

    @functools.cache
    def alone(prompt, seed):
        """Through the pure function, which has neither slots nor prefixes."""
        key = jax.random.fold_in(jax.random.key(seed), 0)[None]
        result = mcsd.generate(
            pipeline.target,
            pipeline.draft,
            [np.resize(prompt, 256)],
            attention_mask=[np.arange(256) < len(prompt)],
            key=key,
            plan=pipeline.prepare(prompt, **settings).plan,
            max_new_tokens=12,
            eos_ids=[3],
        )
        return result.tokens[0, : int(result.lengths[0])].tolist(), int(result.stats.drafted[0])

    @hypothesis.settings(max_examples=6)
    @hypothesis.example(
        [(STEMS[0], 120, 0), (STEMS[0], 120, 1), (STEMS[0], 90, 2), (STEMS[1], 120, 2)], 50
    )
    @hypothesis.given(ARRIVALS, st.sampled_from([0, 2, 50]))
    def check(arrivals, texts_that_fit):
        cache = pipeline.prefix_cache
        cache.most_bytes = texts_that_fit * entry_bytes
        prompts = [stem[:length] + [last] * (1 + last) for stem, length, last in arrivals]
        for _ in range(2):  # the second is each chat's next turn
            answers = pipeline.generate(
                prompts, seed=list(range(len(prompts))), batch_size=3, progress=False, **settings
            )
            for seed, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
                assert (answer.tokens, answer.stats.drafted) == alone(tuple(prompt), seed)
                hits.append(answer.cached_tokens)
            prompts = [
                prompt + answer.tokens + [5] * seed
                for seed, (prompt, answer) in enumerate(zip(prompts, answers, strict=True))
            ]
        assert cache.nbytes <= cache.most_bytes
        cache.clear()

    pipeline.generate([1, 2], **settings)
    entry_bytes = pipeline.prefix_cache.nbytes // len(pipeline.prefix_cache)
    pipeline.prefix_cache.clear()
    check()
    assert 0 in hits and {89, 119} & set(hits) and max(hits) > 123


def test_a_slot_refuses_a_row_that_would_leave_part_of_the_last_one():
    decoder = make_decoder(tiny.Bigram.of([0.5, 0.5]), None, mcsd.Plan(), max_new_tokens=4)
    wide, narrow = (
        make_rows(decoder, [[0]], key=jax.random.key(0), eos_ids=ends) for ends in ([0, 1], [0])
    )
    state, row = slots.empty(decoder, decoder.padded(wide), 2, 128), decoder.start(narrow)
    with pytest.raises(AssertionError, match="eos_ids"):
        slots.admit(decoder, state, jnp.int32(0), row, row.caches, 128)


def test_least_recently_used_text_goes_first():
    cache, caches = PrefixCache(most_bytes=24), Caches(jnp.zeros(2), None)
    weights, texts = cache.weights_of(()), [np.full(4, number) for number in range(5)]
    for text in texts[:3]:
        cache.keep(weights, text, caches, max_texts=16, rewinds=False)
    assert cache.find(weights, texts[0]).tokens == 3
    cache.keep(weights, texts[3], caches, max_texts=16, rewinds=False)
    # This one is too large, so it evicts nothing.
    cache.keep(weights, texts[4], Caches(jnp.zeros(7), None), max_texts=16, rewinds=False)
    assert [cache.find(weights, text).tokens for text in texts] == [3, 0, 3, 3, 0]


def test_new_weights_compile_nothing_and_use_no_old_prefix(compilations):
    shared = pipeline_with("model")
    pipeline = mcsd.Pipeline(tiny.model(context=600), shared.draft, shared.tokenizer)
    new, newer = (tiny.model(seed=seed, context=600) for seed in (5, 6))
    expected = [
        tiny.greedy_reference(model, np.array(STEMS[:1]), np.array([120]), 6)[0].tolist()
        for model in (new, newer)
    ]
    answer = functools.partial(
        pipeline.generate, STEMS[0], tree="2x1", max_new_tokens=6, eos_ids=[3]
    )
    assert [answer().cached_tokens for _ in range(2)] == [0, 118]
    digest = pipeline.describe()["target_weights_sha256"]
    pipeline.update(target=mcsd.to_params(new))
    assert (
        not pipeline.prefix_cache.nbytes and pipeline.describe()["target_weights_sha256"] != digest
    )
    compilations.clear()
    assert (
        (got := answer()).tokens == expected[0][: len(got.tokens)]
        and not got.cached_tokens
        and not compilations
    )
    nnx.update(pipeline.target, nnx.state(newer))  # behind its back
    assert (got := answer()).tokens == expected[1][: len(got.tokens)] and not got.cached_tokens
    with pytest.raises(mcsd.InputError, match=r"differs from the old in its weight .*blocks"):
        pipeline.update(target=tiny.model(layers=1, context=600))


@pytest.mark.parametrize("kind", ["model", "eagle3", "mesh"])
@pytest.mark.slow
def test_only_the_last_rows_speculate_and_the_drafter_has_caught_up(kind):
    pipeline, prompts = pipeline_with(kind), [STEMS[0][:length] for length in (30, 1, 9, 4)]
    if kind == "model":  # the target itself, so that every draft is right if its cache is
        pipeline = mcsd.Pipeline(pipeline.target, pipeline.target, pipeline.tokenizer)
    ends = {
        "logit_bias": [{3: 99.0}] * 4,
        "min_new_tokens": [20, 2, 2, 5],
        "eos_ids": [3],
        "batch_size": 3,
    }
    plain, both = (
        pipeline.generate(prompts, **plan, **ends)
        for plan in ({"tree": "none"}, {"tree": "1x1", "tail_rows": 1})
    )
    assert [answer.tokens for answer in both] == [answer.tokens for answer in plain]
    assert [answer.stats.drafted > 0 for answer in both] == [True, False, False, False]
    assert kind != "model" or both[0].stats.rounds == 9 + 4


def test_automatic_plan_has_a_tail_unless_a_seed_has_to_fix_the_samples_under_another_rule(
    pipeline, monkeypatch
):
    busy = tiny.measurement({"target": {1: 1.0, 8: 1.2, 16: 2.4}, "int8 draft": {2: 0.09, 4: 0.1}})
    monkeypatch.setattr("mcsd_jax.planning.measure.measure", lambda *_: busy)
    prepare = functools.partial(
        mcsd.Pipeline(pipeline.target, pipeline.draft).prepare, ["Hi"] * 8, batch_size=8
    )
    plan = prepare(temperature=1).plan
    assert plan.tail_rows == 2 and prepare(
        temperature=1, seed=0
    ).plan == plan == mcsd.Plan.from_dict(plan.to_dict())
    assert prepare(temperature=1, seed=0, verifier="traversal").plan == mcsd.Plan(
        verifier="traversal"
    )


def test_a_chat_keeps_one_prefix_however_many_turns_it_has(pipeline):
    fresh, text = mcsd.Pipeline(pipeline.target, None, pipeline.tokenizer), [5, 6, 7]
    for _ in range(30):
        answer = fresh.generate(text, max_new_tokens=3, eos_ids=[])
        assert len(fresh.prefix_cache) == 1 and answer.cached_tokens >= len(text) - 3
        text = [*text, *answer.tokens, 9]
