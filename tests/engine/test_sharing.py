"""What one request's text saves another: all that chats and shared prompts need, and nothing that spells it out."""

import dataclasses

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import openai
import pytest

import mcsd_jax as mcsd
from mcsd_jax.engine.batch import Batch
from mcsd_jax.engine.prefix_cache import PrefixCache
from mcsd_jax.engine.scoring import Scorer
from mcsd_jax.kernels.platforms import ACCELERATOR, Platform
from mcsd_jax.models.prefill import Caches
from tests import families, logged, serving, tiny
from tests.engine.test_engine import finish
from tests.marks import slowly, thoroughly

pytestmark = pytest.mark.usefixtures("cpu_shapes")

RULES = "Answer in one word, and never guess. " * 8
# As Qwen3.5's does, it opens the thinking itself, and keeps thinking only since the user's last message.
THINKING_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n"
    "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<end>{% endfor %}<start>assistant\n<think>"
)


@pytest.fixture(params=["rewinds", "recurrent"])
def pipe(request, monkeypatch):
    """Its caches can be cut short, or are treated as if they could not."""
    monkeypatch.setattr(mcsd.Cache, "rewinds", request.param == "rewinds")
    return counting_pipeline()


def counting_pipeline(draft=None):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = THINKING_TEMPLATE
    return mcsd.Pipeline(logged.counting(), draft, tokenizer)


def user(text):
    return {"role": "user", "content": text}


def ask(engine, *prompts, one_client=False, **settings):
    """Sends the prompts at once, as a server does, and returns their answers."""
    settings = {"max_new_tokens": 1, "chat": not isinstance(prompts[0], str)} | settings
    tasks = [engine._pipe.resolver.task(mcsd.Request(prompt, **settings)) for prompt in prompts]
    client = object()
    ids = [engine.add_task(task, owner=client if one_client else object()) for task in tasks]
    answers = finish(engine)
    return [answers[id] for id in ids]


def seen_by_a_client(pipe, *batches):
    """Returns each answer's cached tokens, the target's calls, which timing shows, and how many texts stay."""
    pipe.prefix_cache.clear()
    engine = mcsd.Engine(pipe, slots=2)
    with logged.calls() as calls:
        cached = [answer.cached_tokens for prompts in batches for answer in ask(engine, *prompts)]
    return cached, calls, len(pipe.prefix_cache)


@pytest.mark.parametrize("as_chat", [False, True])
@pytest.mark.parametrize("order", ["after", "before", "beside"])
def test_a_guess_that_is_partly_right_looks_like_a_wrong_one(pipe, order, as_chat):
    def observe(guess):
        texts = [f"{RULES}My PIN is {digits}" for digits in ("314159", guess, guess + "00")]
        secret, *guesses = ([user(text)] if as_chat else text for text in texts)
        asked = [[each] for each in guesses]
        batches = {
            "after": [[secret], *asked],
            "before": [*asked, [secret], *asked],
            "beside": [[secret, *guesses]],
        }
        return seen_by_a_client(pipe, *batches[order])

    assert observe("3") == observe("7")
    assert observe("31415") == observe("77777")
    assert max(observe("7")[0]) > len(RULES) - 40


@pytest.mark.slow
def test_prompts_that_are_prefilled_side_by_side_show_nothing_of_each_other(pipe, monkeypatch):
    platform = dataclasses.replace(ACCELERATOR, prefill_tokens=8, least_prefill_chunk=4)
    monkeypatch.setattr(Platform, "of", staticmethod(lambda _: platform))
    right, wrong = (
        seen_by_a_client(pipe, ["My PIN is 314159", f"My PIN is {each}"])
        for each in ("31415", "77777")
    )
    assert right == wrong


@pytest.mark.parametrize("filler", ["x", "x ", "x. ", "x\n"])
def test_no_padding_puts_a_break_inside_a_secret(filler):
    pipe = counting_pipeline()
    engine = mcsd.Engine(pipe, slots=2)
    for padding in range(140):
        known = (filler * 140)[:padding] + " My PIN is "
        task = pipe.resolver.task(mcsd.Request(known + "314159, I think.", chat=False))
        breaks = engine.sharing(task, "owner").breaks
        assert not set(breaks) & set(range(len(known) + 1, len(known) + 7))
        assert max(np.diff([0, *breaks])) <= 32 + 2 * 64


def test_scoring_shares_a_context_and_shows_no_partly_right_guess():
    pipe = counting_pipeline()
    engine = mcsd.Engine(pipe, slots=2)

    def tokens_fed(guess):
        scorer = Scorer(pipe.target, 1, 2**20)
        for id, text in enumerate([RULES + "My PIN is " + "3" * 40, RULES + "My PIN is " + guess]):
            task = pipe.resolver.task(mcsd.Request(text, chat=False))
            scorer.add(id, task.tokens, 1, sharing=engine.sharing(task, id))
            with logged.calls() as calls:
                while len(scorer):
                    list(scorer.step())
        return logged.tokens_fed(calls)

    assert tokens_fed("3" * 39 + "7") == tokens_fed("7" * 40) < 100


def test_clients_reuse_a_system_prompt_a_repeated_prompt_and_their_own_beginnings(pipe):
    engine = mcsd.Engine(pipe, slots=2)
    system = {"role": "system", "content": "Be brief" * 5}
    ask(engine, [system, user("One")], [system, user("Two")])
    assert ask(engine, [system, user("Three")])[0].cached_tokens == len(
        "_system\n" + system["content"]
    )
    for _ in range(2):
        (repeated,) = ask(engine, "Hello there")
    assert repeated.cached_tokens >= len("Hello there") - 2
    own = ask(engine, "q" * 40 + "a", "q" * 40 + "b", one_client=True)
    assert own[1].cached_tokens == 39


def test_a_clients_next_turn_reuses_the_answer_too(pipe):
    pipe.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<end>A{% endfor %}"
    engine = mcsd.Engine(pipe, slots=2)
    (first,) = ask(engine, [user("Hi")], max_new_tokens=8)
    (second,) = ask(engine, [user("Hi"), {"role": "assistant", "content": first.text}, user("Bye")])
    assert second.cached_tokens == len("Hi_A") + 8 - 1


def test_requests_with_different_keys_share_nothing(pipe):
    keys = ["a", "b", None, "a"]
    requests = [mcsd.Request(RULES, prompt_cache_key=key, max_new_tokens=1) for key in keys]
    assert [answer.cached_tokens > 0 for answer in pipe.generate(requests)] == [
        False,
        False,
        False,
        True,
    ]


@pytest.mark.slow
def test_a_drafter_learns_nothing_from_a_client_or_under_a_key():
    pipe = counting_pipeline(mcsd.SuffixDrafter.build(learns=True, capacity=256))
    engine = mcsd.Engine(pipe, slots=1)
    ask(engine, "a", max_new_tokens=20)
    engine.add(mcsd.Request("a", chat=False, max_new_tokens=20, prompt_cache_key="mine"))
    finish(engine)
    accepted = [pipe.generate("a", chat=False, max_new_tokens=20).stats.accepted for _ in range(2)]
    assert accepted[0] == 0 < accepted[1]


TEXTS = st.lists(st.integers(0, 1), min_size=1, max_size=7).map(np.array)


@hypothesis.given(st.lists(TEXTS, max_size=12), TEXTS, st.booleans())
def test_the_cache_finds_the_best_of_all_its_texts(texts, prompt, rewinds):
    cache = PrefixCache(2**20)
    weights = cache.weights_of(())
    for text in texts:
        cache.keep(weights, text, Caches(jnp.zeros(1), None), max_texts=99, rewinds=rewinds)
    shared = [
        sum(np.array_equal(text[:n], prompt[:n]) for n in range(1, min(len(text), len(prompt)) + 1))
        for text in texts
    ]
    whole = [count - 1 for count, text in zip(shared, texts, strict=True) if count == len(text)]
    found = cache.find(weights, prompt).tokens
    if rewinds:  # A text that ends with the prompt saves one token more, unless a longer one has replaced it.
        assert min(max(shared, default=0), len(prompt) - 1) - 1 <= found <= max([1, *shared]) - 1
    else:
        assert found == max(whole, default=0)


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize("form", ["messages", "ids", "tool calls"])
def test_a_second_turn_reuses_all_up_to_where_old_thinking_is_dropped(monkeypatch, form, served):
    monkeypatch.setattr(mcsd.Cache, "rewinds", False)
    pipe = counting_pipeline()
    engine = mcsd.Engine(pipe, slots=2)

    def cached(messages):
        prompt = pipe.encode(messages) if form == "ids" else messages
        answer = ask(engine, prompt)[0] if served else pipe.generate(prompt, max_new_tokens=1)
        return answer.cached_tokens

    messages = [user("What is the time")]
    until_thinking = len(pipe.encode(messages)) - len("<think>")
    assert cached(messages) == 0
    for _ in range(9 if form == "tool calls" else 0):  # These make more texts than the cache holds.
        earlier = len(pipe.encode(messages)) - len("<think>")
        messages += [{"role": "assistant", "content": "call"}, {"role": "tool", "content": "noon"}]
        assert cached(messages) >= earlier - 1
    assert (
        cached([*messages, {"role": "assistant", "content": "Noon."}, user("Thanks")])
        == until_thinking - 1
    )


@pytest.mark.parametrize("name", [*slowly("qwen3.5"), *thoroughly("gemma4")])
def test_a_second_turn_from_a_fork_gets_the_answer_that_it_gets_alone(name):
    pipe = mcsd.Pipeline(
        families.model(name, vocab=264, context=600), None, counting_pipeline().tokenizer
    )
    first = [user(RULES)]
    second = [*first, {"role": "assistant", "content": "Yes."}, user("Why?")]
    pipe.generate(first, max_new_tokens=4)
    reused, alone = (
        pipe.generate(second, max_new_tokens=8, prefix_cache=each) for each in (True, False)
    )
    assert reused.cached_tokens == len(pipe.encode(first)) - len("<think>") - 1
    assert reused.tokens == alone.tokens
    np.testing.assert_allclose(reused.logprobs, alone.logprobs, atol=1e-4)


@pytest.mark.parametrize("failing", [(Batch, "caches"), (PrefixCache, "keep")])
def test_an_error_while_caches_are_kept_ends_no_request(monkeypatch, capsys, failing):
    def fail(*arguments, **options):
        raise MemoryError("a secret")

    engine = mcsd.Engine(counting_pipeline(), slots=2)
    monkeypatch.setattr(*failing, fail)
    dropped, long, short = (
        engine.add(mcsd.Request([0], max_new_tokens=limit)) for limit in (9, 6, 2)
    )
    engine.step()
    engine.cancel(dropped)
    answers = finish(engine)
    assert [answers[id].tokens for id in (dropped, long, short)] == [
        [1],
        [1, 2, 3, 4, 5, 6],
        [1, 2],
    ]
    said = capsys.readouterr().err
    assert "MemoryError" in said and "secret" not in said


@pytest.mark.parametrize("pipe", [*slowly("rewinds"), *thoroughly("recurrent")], indirect=True)
def test_admitting_a_request_takes_no_more_calls_with_more_slots(pipe):
    def calls_to_admit(slots):
        pipe.prefix_cache.clear()
        engine = mcsd.Engine(pipe, slots=slots)
        prompts = np.random.default_rng(0).integers(200, size=(3 * slots + 4, 60)).tolist()
        for prompt in prompts[: 2 * slots]:  # These fill the prefix cache.
            engine.add(mcsd.Request(prompt, max_new_tokens=1))
        finish(engine)
        for prompt in prompts[2 * slots :]:
            engine.add(mcsd.Request(prompt, max_new_tokens=9))
        while engine.waiting > 6:
            engine.step(for_throughput=True)
        with logged.python_calls() as events:
            # This admits one request, and decodes nothing while a slot is free.
            engine.step(for_throughput=True)
        assert engine.waiting == 5
        return len(events)

    assert calls_to_admit(64) < 1.2 * calls_to_admit(8)


@pytest.mark.slow
def test_a_server_shows_no_digit_of_another_clients_pin():
    with serving.running(counting_pipeline(), slots=2, context=400) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def cached(text, **fields):
            reply = client.completions.create(
                model="tiny", prompt=RULES + text, max_tokens=1, extra_body=fields
            )
            return reply.usage.prompt_tokens_details.cached_tokens

        cached("My PIN is 314159")
        counts = {cached(f"My PIN is {digit}00") for digit in range(10)}
        assert len(counts) == 1 and counts.pop() > len(RULES) - 40
        assert cached("My PIN is 314159", prompt_cache_key="another") == 0
