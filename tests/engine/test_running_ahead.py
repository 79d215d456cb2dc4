"""An accelerator's engine launches the next round before it reads the last. These tests make a CPU's do so."""

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.engine.batch import Batch
from mcsd_jax.planning.steering import Steering
from tests import families, tiny
from tests.engine.test_engine import PLAN, STEM, finish
from tests.marks import slowly


def running_ahead(pipeline, **settings):
    engine = mcsd.Engine(pipeline, slots=2, **PLAN | settings)
    engine.runs_ahead = True
    return engine


def noting(events, name, function):
    return lambda *arguments, **options: events.append(name) or function(*arguments, **options)


def test_a_step_launches_the_next_round_and_then_fetches_once_even_with_stop_strings(
    pipeline, monkeypatch
):
    engine = running_ahead(pipeline)
    for settings in {"stop": "never"}, {"top_logprobs": 2}:
        engine.add(mcsd.Request(STEM[:9], max_new_tokens=40, eos_ids=[], **settings))
    engine.step()
    events = []
    monkeypatch.setattr(Batch, "launch_on_thread", noting(events, "launch", Batch.launch_on_thread))
    monkeypatch.setattr(jax, "device_get", noting(events, "fetch", jax.device_get))
    assert [len(engine.step()) for _ in range(3)] == [2, 2, 2]
    assert events == ["launch", "fetch"] * 3


def test_a_cpu_launches_no_round_that_may_be_needless(pipeline):
    assert mcsd.Engine(pipeline, slots=2, **PLAN).runs_ahead == (jax.default_backend() != "cpu")


@pytest.mark.parametrize("kind", ["model", *slowly("qwen3.5", "mesh")])
@pytest.mark.parametrize("ending", ["stop", "length"])
def test_a_next_turn_that_comes_at_once_reuses_only_what_is_its_own(
    pipeline, folders, kind, ending
):
    if kind == "mesh":
        pipe = mcsd.Pipeline.from_pretrained(
            *folders, dtype="float32", mesh=mcsd.make_mesh(data=2, model=2)
        )
    elif kind == "model":
        pipe = mcsd.Pipeline(pipeline.target, pipeline.draft, pipeline.tokenizer)
    else:  # Its caches cannot be cut short.
        pipe = mcsd.Pipeline(
            *(families.model(kind, noise, vocab=264, context=600) for noise in (0, 0.15)),
            tiny.tokenizer(),
        )

    def alone(request):
        return pipe.generate([request] * 2, prefix_cache=False, **PLAN)[0]

    letters = dict.fromkeys(range(64, 90), 30.0)
    settings = {"temperature": 1, "seed": 0, "eos_ids": [], "logit_bias": letters}
    text = alone(mcsd.Request(STEM[:9], max_new_tokens=12, **settings)).text
    limits = (
        {"stop": text[-4:], "max_new_tokens": 40} if ending == "stop" else {"max_new_tokens": 12}
    )
    request = mcsd.Request(STEM[:9], **settings | limits)
    engine = running_ahead(pipe)
    # This one keeps a round in flight.
    engine.add(mcsd.Request(STEM[9:12], max_new_tokens=100, eos_ids=[]))
    engine.add(request)
    while not (ended := [update.answer for update in engine.step() if update.answer]):
        pass
    [first] = ended
    assert (first.tokens, first.stats) == (alone(request).tokens, alone(request).stats)

    follow_up = mcsd.Request([*STEM[:9], *first.tokens, 5, 6], max_new_tokens=6, **settings)
    id = engine.add(follow_up)
    second = finish(engine)[id]
    assert second.tokens == alone(follow_up).tokens
    np.testing.assert_allclose(second.logprobs, alone(follow_up).logprobs, atol=1e-4)
    if kind != "qwen3.5" or ending == "length":
        assert second.cached_tokens == 9 + len(first.tokens) - 1


def test_constrained_requests_come_and_go_among_others(pipeline):
    requests = [
        mcsd.Request("Hi", max_new_tokens=60, eos_ids=[]),
        mcsd.Request("Ho", max_new_tokens=5, eos_ids=[]),
        mcsd.Request("Date", regex=r"\d{4}-\d\d"),
    ]
    plan = {"tree": "none", "draft_forced": False}
    engine = running_ahead(pipeline, **plan)
    ids = [engine.add(request) for request in requests]
    answers = {}
    while engine.busy:
        answers |= {
            update.id: update.answer for update in engine.step(for_throughput=True) if update.answer
        }
    expected = pipeline.generate(requests, batch_size=2, **plan)
    assert [(answers[id].tokens, answers[id].stats) for id in ids] == [
        (each.tokens, each.stats) for each in expected
    ]


def test_steering_is_told_the_lengths_and_no_time_that_includes_a_prefill(pipeline, monkeypatch):
    loads, times = [], []
    choose = Steering.choose
    monkeypatch.setattr(
        Steering,
        "choose",
        lambda self, load, usable: loads.append(load) or choose(self, load, usable),
    )
    monkeypatch.setattr(
        Steering, "observe", lambda self, added, tokens, seconds: times.append(seconds)
    )
    engine = mcsd.Engine(pipeline, slots=2, prefix_cache=False, **PLAN)
    engine.runs_ahead = False
    engine.add(mcsd.Request(STEM[:300], max_new_tokens=30, eos_ids=[]))
    while len(times) < 2:
        engine.step()
    engine.add(mcsd.Request(STEM[:9], max_new_tokens=30, eos_ids=[]))
    engine.step()
    engine.step()
    assert [seconds is not None for seconds in times] == [False, True, False, True]
    assert loads[0].cache == (300, 512)
