"""Requests that come and go at any time: each gets the answer that it gets alone."""

import dataclasses
import functools
import gc

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.engine.new_tokens import Pending
from tests import logged, tiny

STEM = np.random.default_rng(2).integers(200, size=480).tolist()
PLAN = {"tree": "2x1"}


def banning(token, logits, prefix):
    return logits.at[token].set(-jnp.inf)


def finish(engine):
    answers = {}
    while engine.busy:
        answers |= {update.id: update.answer for update in engine.step() if update.answer}
    return answers


def device_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


@pytest.fixture
def counting():
    return mcsd.Pipeline(logged.counting(), logged.counting(name="draft"), tiny.tokenizer())


SETTINGS = st.fixed_dictionaries(
    {
        "max_new_tokens": st.sampled_from([1, 5, 40]),
        "seed": st.integers(0, 2),
        "temperature": st.sampled_from([0, 1]),
    },
    optional={
        "top_k": st.just(40),
        "repetition_penalty": st.just(1.3),
        "min_new_tokens": st.just(4),
        "logit_bias": st.sampled_from([{64: 4.0}, dict.fromkeys(range(100), -50.0)]),
        "eos_ids": st.sampled_from([[], [64], list(range(0, 240, 16))]),
        "stop": st.sampled_from(["a", ["e", "aa"]]),
        "top_logprobs": st.sampled_from([1, 20]),
    },
)
REQUESTS = st.builds(
    lambda length, settings: mcsd.Request(STEM[:length], **settings),
    st.sampled_from([1, 9, 150]),
    SETTINGS,
)
EVENTS = st.lists(
    st.one_of(REQUESTS, REQUESTS, st.just("step"), st.integers(0, 5)), min_size=6, max_size=16
)


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.usefixtures("cpu_shapes")
def test_random_arrivals_and_cancellations_change_no_answer_and_compile_nothing(
    pipeline, compilations, runs_ahead
):
    def alone(request):
        return pipeline.generate(request, prefix_cache=False, **PLAN)

    @hypothesis.settings(max_examples=12)
    @hypothesis.given(EVENTS)
    def check(events):
        engine, requests, cancelled, updates = mcsd.Engine(pipeline, slots=2, **PLAN), {}, set(), []
        engine.runs_ahead = runs_ahead
        for event in events:
            if isinstance(event, mcsd.Request):
                requests[engine.add(event)] = event
            elif event == "step":
                updates += engine.step() + engine.step()
            elif event in requests and not any(
                update.id == event and update.answer for update in updates
            ):
                engine.cancel(event)
                cancelled.add(event)
        while engine.busy:
            updates += engine.step()
        for id, request in requests.items():
            own, expected = [update for update in updates if update.id == id], alone(request)
            answer, count = own[-1].answer, len(own[-1].answer.tokens)
            assert "".join(update.text for update in own) == answer.text and not any(
                each.answer for each in own[:-1]
            )
            assert answer.tokens == (
                expected.tokens[:count] if id in cancelled else expected.tokens
            )
            np.testing.assert_allclose(answer.logprobs, expected.logprobs[:count], atol=1e-4)
            assert [*map(list, answer.top_logprobs or ())] == [
                *map(list, expected.top_logprobs or ())
            ][:count]
            if id in cancelled:
                assert answer.finish_reason is mcsd.FinishReason.STOP
            else:
                assert (answer.text, answer.stats) == (expected.text, expected.stats)
            endings.add((answer.finish_reason.name, id in cancelled and count > 0))

    endings = set()
    for count in (1, 2, 2):
        pipeline.generate([STEM[:9]] * count, max_new_tokens=1, **PLAN)
    compilations.clear()
    check()
    assert not compilations and endings >= {
        ("EOS", False),
        ("LENGTH", False),
        ("STOP", False),
        ("STOP", True),
    }


def test_a_request_equals_the_pure_function_with_the_same_settings(pipeline):
    sampling = {
        "temperature": 1.2,
        "logit_bias": {64: 3.0},
        "min_new_tokens": 150,
        "presence_penalty": 0.2,
    }
    shared = {"max_new_tokens": 200, "eos_ids": [64], "top_logprobs": 3}
    answer = pipeline.generate(mcsd.Request(STEM[:9], seed=5, **sampling, **shared), **PLAN)
    shared |= {"key": jax.random.key(5), "sampling": mcsd.Sampling(**sampling), "plan": answer.plan}
    result, count = (
        mcsd.generate(pipeline.target, pipeline.draft, [STEM[:9]], **shared),
        len(answer.tokens),
    )
    assert count > 150 and answer.tokens == result.tokens[0, : result.lengths[0]].tolist()
    np.testing.assert_allclose(answer.logprobs, result.logprobs[0, :count], atol=1e-4)
    assert [list(top) for top in answer.top_logprobs] == result.top_logprobs.ids[0, :count].tolist()


def test_a_request_overrides_the_settings_of_its_call(counting):
    own = mcsd.Request([5], max_new_tokens=2, seed=9)
    answers = counting.generate(
        [own, [5], mcsd.Request([5], eos_ids=[8])], max_new_tokens=4, seed=1, tree="1"
    )
    assert [(each.tokens, each.seed) for each in answers] == [
        ([6, 7], 9),
        ([6, 7, 8, 9], 1),
        ([6, 7, 8], 1),
    ]
    assert counting.stream(own, tree="1").answer.prompt == [5]


@pytest.mark.usefixtures("cpu_shapes")
def test_a_long_prompt_is_prefilled_in_bounded_steps_while_a_running_answer_goes_on(counting):
    engine = mcsd.Engine(counting, slots=2, tree="1")
    running = engine.add(mcsd.Request([0], max_new_tokens=200))
    engine.step()
    late, steps = engine.add(mcsd.Request(STEM[:300], max_new_tokens=1)), []
    while not steps or late not in steps[-1]:
        with logged.calls() as calls:
            steps.append([update.id for update in engine.step()])
        assert logged.tokens_fed(calls) <= 64 + 2 * 2
    assert steps == [[running]] * 4 + [[running, late]]


def test_a_step_for_throughput_runs_a_bounded_number_of_rounds(counting):
    engine = mcsd.Engine(counting, slots=1, tree="none")
    id, lengths = engine.add(mcsd.Request([0], max_new_tokens=200)), [0]
    for _ in range(4):
        engine.step(for_throughput=True)
        lengths.append(len(engine.answer_so_far(id).tokens))
    assert all(1 <= added <= 16 for added in np.diff(lengths))


@pytest.mark.slow
def test_caches_grow_for_a_long_prompt_and_shrink_after_it(counting):
    engine = mcsd.Engine(counting, slots=8, tree="1", prefix_cache=False)
    short = engine.add(mcsd.Request([0], max_new_tokens=250))
    engine.step()
    before, long = device_bytes(), engine.add(mcsd.Request(STEM * 4, max_new_tokens=2))
    while not any(update.id == long for update in engine.step()):
        pass
    during = device_bytes()
    engine.step()
    assert during > before + 100_000 and device_bytes() == before
    assert finish(engine)[short].tokens == list(range(1, 251))


@pytest.mark.slow
@pytest.mark.parametrize("ways", [None, 2])
def test_an_answer_that_outgrows_its_caches_is_unchanged(folders, ways):
    pipeline = mcsd.Pipeline.from_pretrained(
        *folders, dtype="float32", mesh=ways and mcsd.make_mesh(model=ways)
    )
    shared, prompts = (
        {"tree": "1", "verifier": "naive", "eos_ids": [], "max_new_tokens": 300},
        [STEM[:260], STEM[:2]],
    )
    answers = pipeline.generate(prompts, temperature=1, seed=0, **shared)
    shared |= {"lengths": [260, 2], "key": jax.random.key(0)}
    result = mcsd.generate(pipeline.target, pipeline.draft, [STEM[:260]] * 2, **shared)
    assert [answer.tokens for answer in answers] == result.tokens.tolist()


@pytest.mark.slow
def test_settings_past_the_usual_widths_and_other_processors_share_an_engine():
    pipeline = mcsd.Pipeline(tiny.Bigram.of(np.arange(700, 0, -1)), None, tiny.tokenizer())
    engine, request = (
        mcsd.Engine(pipeline, slots=2),
        functools.partial(mcsd.Request, [1], max_new_tokens=3),
    )
    requests = [
        request(max_new_tokens=30),
        request(logit_bias=dict.fromkeys(range(600), -np.inf), top_logprobs=40),
        request(eos_ids=range(40), min_new_tokens=2),
        request(processor=jax.tree_util.Partial(banning, np.array([0, 1]))),
        request(processor=jax.tree_util.Partial(banning, np.array([0, 2]))),
        request(),
    ]
    ids, answers = [engine.add(each) for each in requests], finish(engine)
    assert [answers[id].tokens for id in ids] == [
        [0] * 30,
        [600] * 3,
        [40, 40, 0],
        [2] * 3,
        [1] * 3,
        [0] * 3,
    ]
    assert list(answers[ids[1]].top_logprobs[0]) == list(range(40))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ("Hi", "expected a mcsd.Request"),
        (mcsd.Request(""), "empty"),
        (mcsd.Request("Hi", top_p=2), "top_p"),
        (mcsd.Request("Hi", temperature=[0, 1]), "temperature"),
        (mcsd.Request("Hi", eos_ids=[264]), "eos_ids"),
        (mcsd.Request("Hi", seed=-1), "seed"),
        (mcsd.Request("Hi", processor=lambda logits, prefix: logits[:2]), "processor must return"),
    ],
)
def test_a_bad_request_is_refused_when_it_is_added_and_harms_no_other(counting, request_, cause):
    engine = mcsd.Engine(counting, slots=2, tree="1")
    id = engine.add(mcsd.Request([0], max_new_tokens=3))
    with pytest.raises((mcsd.InputError, mcsd.InputTypeError), match=cause):
        engine.add(request_)
    assert {id: answer.tokens for id, answer in finish(engine).items()} == {id: [1, 2, 3]}


def test_a_request_whose_logits_are_not_finite_ends_alone(counting):
    broken = dataclasses.replace(counting.target, table=counting.target.table.at[7].set(jnp.nan))
    answers = mcsd.Pipeline(broken, counting.draft, counting.tokenizer).generate(
        [[4], [10], [20]], tree="1", max_new_tokens=5, batch_size=2
    )
    assert [(each.finish_reason.name, each.tokens[-1]) for each in answers] == [
        ("NONFINITE", 7),
        ("LENGTH", 15),
        ("LENGTH", 25),
    ]


@pytest.mark.parametrize("runs_ahead", [False, True])
def test_an_interrupted_step_loses_nothing(pipeline, monkeypatch, runs_ahead):
    requests = [
        mcsd.Request(STEM[:length], temperature=1, seed=length, max_new_tokens=20)
        for length in (3, 9, 20)
    ]
    engine = mcsd.Engine(pipeline, slots=2, **PLAN)
    engine.runs_ahead = runs_ahead
    ids = [engine.add(request) for request in requests]
    engine.step()
    fetch = Pending.fetch

    def interrupted(pending, **options):
        fetch(pending, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pending, "fetch", interrupted)
        engine.step()
    answers, expected = finish(engine), pipeline.generate(requests, batch_size=2, **PLAN)
    assert [(answers[id].tokens, answers[id].stats) for id in ids] == [
        (each.tokens, each.stats) for each in expected
    ]


def test_an_engine_follows_its_pipelines_new_weights(counting):
    engine = mcsd.Engine(counting, slots=1, tree="1")
    id = engine.add(mcsd.Request([0], max_new_tokens=4))
    engine.step()
    counting.update(
        target=dataclasses.replace(
            counting.target, table=jnp.roll(counting.target.table, 9, axis=1)
        )
    )
    assert finish(engine)[id].tokens == [1, 2, 12, 22]


def test_many_samples_and_prompts_hold_one_copy_of_their_settings(counting):
    bias = dict.fromkeys(range(260), 1.0)
    job = counting.prepare([[1]] * 500, samples=200, logit_bias=bias, tree="1", max_new_tokens=1)
    assert (
        len(job) == 100_000
        and len(job.tasks) == 500
        and len({id(task.sampling) for task in job.tasks}) == 1
    )
    assert next(job.answers()).tokens == [2]


def test_a_pipeline_keeps_its_programs_from_128_new_tokens_to_200(counting, compilations):
    counting.generate([0], max_new_tokens=128, tree="none")
    compilations.clear()
    assert (
        len(counting.generate([0], max_new_tokens=200, tree="none").tokens) == 200
        and not compilations
    )


def test_generate_compiles_once_for_nearby_sizes_and_returns_the_shapes_asked_for(compilations):
    model = logged.counting(40)
    for width in range(9, 13):
        tokens, mask = [[0] + [3] * (width - 1)], [[0] + [1] * (width - 1)]
        result = mcsd.generate(
            model, None, tokens, attention_mask=mask, max_new_tokens=width, sampling=tiny.GREEDY
        )
        assert np.asarray(result.sequences).tolist() == [
            [*[3] * (width - 1), *range(4, 4 + width), -1]
        ]
        assert result.tokens.shape == result.logprobs.shape == (1, width)
        if width == 9:
            compilations.clear()
    assert not compilations
