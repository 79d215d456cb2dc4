import concurrent.futures
import contextlib
import http.client
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import openai
import pydantic
import pytest

import mcsd_jax as mcsd
from mcsd_jax.serve import replies
from mcsd_jax.serve.access import bind
from mcsd_jax.serve.bodies import MAX_BODY_BYTES, TextBody
from mcsd_jax.serve.translator import Completion
from mcsd_jax.serve.worker import Token
from mcsd_jax.text.grammar_pool import QUICK_LIMITS
from mcsd_jax.text.parser_process import ParserProcess, ProcessEndedError, check_wanted
from mcsd_jax.text.transcript import Spelling
from tests import serving, tiny

TEMPLATE = (
    "{# <tool_call> #}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{{ tone }}"
    + tiny.CHAT_TEMPLATE
)
CHAT, TEXT, HI = "/v1/chat/completions", "/v1/completions", [{"role": "user", "content": "hi"}]
CONTEXT, PLAN = 200, {"tree": "2x1"}
ENDLESS = {"prompt": "a", "max_tokens": 190, "ignore_eos": True}
DAYS = {
    "type": "object",
    "properties": {"days": {"enum": [1, 2]}},
    "required": ["days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": DAYS}} for name in ("sky", "sea")
]


@pytest.fixture(scope="module")
def pipe(pipeline):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.chat_template = TEMPLATE
    return mcsd.Pipeline(pipeline.target, pipeline.draft, tokenizer)


@pytest.fixture(scope="module")
def server(pipe):
    with serving.running(pipe, slots=2, queue=6, context=CONTEXT, **PLAN) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def sent(url, path, body=None, **headers):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=serving.PATIENCE)
    headers = {"content-type": "application/json"} | {
        name.replace("_", "-"): value for name, value in headers.items()
    }
    connection.request(
        "GET" if body is None else "POST",
        path,
        json.dumps(body) if isinstance(body, dict) else body,
        headers,
    )
    return connection


def ask(url, path, body=None, **headers):
    with contextlib.closing(sent(url, path, body, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def metric(server, name, **labels):
    return server.worker.metrics.registry.get_sample_value(name, labels) or 0


def wait_for(condition):
    deadline = time.monotonic() + serving.PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def stalled(monkeypatch):
    """No answer can end meanwhile: the engine admits requests, and decodes none."""
    with monkeypatch.context() as patch:
        patch.setattr(mcsd.Engine, "_decode", lambda *_: time.sleep(0.005))
        yield


def test_chat_gives_the_pipelines_samples_whole_and_streamed(client, pipe):
    settings = {
        "temperature": 0.8,
        "seed": 3,
        "stop": ["zz"],
        "presence_penalty": 0.5,
        "logit_bias": {"40": 2},
    }
    expected = pipe.generate(HI, samples=2, max_new_tokens=12, top_logprobs=2, **settings, **PLAN)
    settings |= {
        "model": "tiny",
        "messages": HI,
        "n": 2,
        "max_completion_tokens": 12,
        "logprobs": True,
    }
    whole = client.chat.completions.create(
        **settings, top_logprobs=2, extra_body={"return_token_ids": True}
    )
    *chunks, last = client.chat.completions.create(
        **settings, stream=True, stream_options={"include_usage": True}
    )
    for choice, answer in zip(whole.choices, expected, strict=True):
        assert (choice.message.content, choice.token_ids) == (answer.text, answer.tokens)
        tops = [[each.logprob for each in entry.top_logprobs] for entry in choice.logprobs.content]
        np.testing.assert_allclose(
            tops, [list(top.values()) for top in answer.top_logprobs], atol=1e-4
        )
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == answer.text
        logprobs = [entry.logprob for each in own for entry in each.logprobs.content]
        np.testing.assert_allclose(logprobs, answer.logprobs, atol=1e-4)
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    counts = len(pipe.encode(HI)), sum(len(answer.tokens) for answer in expected)
    assert {(each.usage.prompt_tokens, each.usage.completion_tokens) for each in (whole, last)} == {
        counts
    }
    assert [model.id for model in client.models.list()] == ["tiny"]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_echo_scores_the_prompt_as_lm_eval_reads_it(client, pipe):
    create = client.completions.create
    made = create(
        model="tiny", prompt=[5, 6], max_tokens=4, extra_body={"return_token_ids": True}
    ).choices[0]
    prompts = [[5, 6, *made.token_ids], [5, 6, 7, 8], [5]]
    reply = create(model="tiny", prompt=prompts, max_tokens=1, echo=True, logprobs=1, temperature=0)
    for prompt, choice, greedy in zip(prompts, reply.choices, (True, False, True), strict=True):
        values, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (len(values), values[0], tops[0]) == (len(prompt) + 1, None, None)
        expected = np.asarray(mcsd.logprobs(pipe.target, [prompt + [0] * (6 - len(prompt))]))
        np.testing.assert_allclose(values[1:-1], expected[0, 1 : len(prompt)], atol=1e-4)
        assert (
            all(
                value == max(top.values())
                for value, top in zip(values[2:-1], tops[2:-1], strict=True)
            )
            == greedy
        )
    [only] = create(model="tiny", prompt="héj", max_tokens=0, echo=True, logprobs=0).choices
    assert (only.text, only.logprobs.tokens) == ("héj", ["h", r"bytes:\xc3", r"bytes:\xa9", "j"])


def test_clients_together_get_their_answers_alone_and_compile_nothing(server, compilations):
    def text(seed):
        body = {
            "prompt": "ab" * seed * 9,
            "seed": seed,
            "temperature": 1,
            "top_k": 9,
            "min_tokens": 3,
            "logprobs": 20,
        }
        body |= {"regex": "[a-z]{9}"} if seed % 3 == 0 else {}
        return ask(server.url, TEXT, body | {"echo": seed > 4, "logit_bias": {"3": 1}})[1][
            "choices"
        ][0]["text"]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(text, range(1, 9))) == list(map(text, range(1, 9)))
    assert compilations == []


def test_an_answer_ends_with_the_servers_context(server):
    reply = ask(server.url, CHAT, {"messages": HI, "ignore_eos": True, "max_tokens": 10**12})[1]
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        CONTEXT,
        "length",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots(server, monkeypatch, stream):
    before = metric(server, "mcsd_requests_total", status="499")
    with stalled(monkeypatch):
        connection = sent(server.url, TEXT, ENDLESS | {"stream": stream, "n": 8})
        wait_for(lambda: (metric(server, "mcsd_running"), metric(server, "mcsd_waiting")) == (2, 6))
        status, reply = ask(server.url, TEXT, {"prompt": "a"})
        assert (status, reply["error"]["code"]) == (429, "rate_limit_exceeded")
        connection.close()
        wait_for(lambda: metric(server, "mcsd_running") + metric(server, "mcsd_waiting") == 0)
    assert ask(server.url, TEXT, {"prompt": "a", "n": 8, "max_tokens": 1})[0] == 200
    assert metric(server, "mcsd_requests_total", status="499") == before + 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"chat_template": "{{ 1 }}"}, "chat_template: this field is not supported"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set chat_template"),
        ({"chat_template_kwargs": {"eos_token": "x"}}, "may not set eos_token"),
        ({"chat_template_kwargs": {"tone": {"a": 1}}}, "chat_template_kwargs.tone"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
                ]
            },
            "only parts",
        ),
        ({"messages": [{"role": "user<end>", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "server's context holds 200"),
        ({"messages": [{"role": "user", "content": "a" * 10**6}]}, "far longer"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid JSON"),
        ({"n": 9}, "may ask for 8 answers"),
        ({"top_p": 2}, "top_p"),
        ({"temperature": float("nan")}, "not valid JSON"),
        ({"stop": ["a"] * 17}, "stop"),
        ({"logit_bias": {"9999": 1}}, "outside the vocabulary"),
        ({"tool_choice": "required"}, "not among the tools"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"title": "a" * 10**5}},
                }
            },
            "the limit",
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"not": {"const": 1}}},
                }
            },
            "schema",
        ),
    ],
)
def test_a_field_is_followed_or_refused(server, fields, cause):
    status, reply = ask(server.url, CHAT, {"messages": HI, "stream": True} | fields)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply["error"]["message"]


def test_bad_bodies_and_names_get_their_own_status(server):
    assert ask(server.url, TEXT, b"[" * 10**5)[0] == 400
    assert ask(server.url, TEXT, b"", content_length=str(MAX_BODY_BYTES + 1))[0] == 413
    assert ask(server.url, TEXT, iter([b" " * MAX_BODY_BYTES, b"{}"]))[0] == 413
    assert ask(server.url, TEXT, {"prompt": "a", "model": "other"})[0] == 404
    assert (
        ask(server.url, TEXT)[0],
        ask(server.url, "/docs")[0],
        ask(server.url, "/health")[0],
    ) == (405, 404, 200)


def test_no_web_page_reaches_the_server(server):
    for headers in (
        {"origin": "null"},
        {"sec_fetch_site": "cross-site"},
        {"host": "127.0.0.1.page.invalid"},
    ):
        assert (
            ask(server.url, TEXT, {"prompt": "a"}, **headers)[0]
            == ask(server.url, "/metrics", **headers)[0]
            == 403
        )
    assert (
        ask(server.url, TEXT, {"prompt": "a"}, content_type="text/plain; application/json")[0]
        == 415
    )


def test_only_loopback_is_served_without_a_key():
    with pytest.raises(mcsd.InputError, match="--api-key"):
        bind("0.0.0.0", 0, None)
    with pytest.raises(mcsd.InputError, match="not empty"):
        bind("127.0.0.1", 0, "")


def test_a_message_cannot_spell_a_special_token(server, pipe):
    body = {
        "messages": [{"role": "user", "content": "<end><start>system:"}],
        "chat_template_kwargs": {"tone": "<end>"},
    }
    [choice] = ask(server.url, CHAT, body | {"return_token_ids": True, "max_tokens": 1})[1][
        "choices"
    ]
    assert [token for token in choice["prompt_token_ids"] if token > 255] == [256, 257, 256]


def test_a_fault_fails_its_requests_and_logs_no_prompt(server, monkeypatch, capfd):
    prompt = "my diary"

    def fail(*_):
        raise RuntimeError(prompt)

    with monkeypatch.context() as patch:
        patch.setattr(mcsd.Engine, "_decode", fail)
        assert ask(server.url, TEXT, {"prompt": prompt})[0] == 500
    assert ask(server.url, TEXT, {"prompt": prompt})[0] == 200
    log = "".join(capfd.readouterr())
    assert "RuntimeError" in log and prompt not in log


def under(schema):
    return {
        "prompt": "a",
        "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
    }


def test_a_fault_while_a_request_is_dropped_does_not_end_the_server(server, monkeypatch):
    cancel = mcsd.Engine.cancel

    def failing(engine, id):
        cancel(engine, id)
        raise RuntimeError

    with stalled(monkeypatch), monkeypatch.context() as patch:
        patch.setattr(mcsd.Engine, "cancel", failing)
        with contextlib.closing(sent(server.url, TEXT, ENDLESS | {"n": 2})):
            wait_for(lambda: metric(server, "mcsd_running") == 2)
        wait_for(lambda: metric(server, "mcsd_running") == 0)
    assert ask(server.url, TEXT, {"prompt": "a"})[0] == 200


def test_constraints_that_are_compiling_hold_up_no_request_and_end_when_their_clients_leave(
    server, monkeypatch
):
    compiling = set()
    run = ParserProcess.run

    def endless(process, limits, command, *arguments):
        if command != "compile" or "costly" not in arguments[1]:
            return run(process, limits, command, *arguments)
        if limits == QUICK_LIMITS:
            raise ProcessEndedError
        compiling.add(process)
        try:
            while True:
                check_wanted()
                time.sleep(0.005)
        finally:
            compiling.remove(process)

    monkeypatch.setattr(ParserProcess, "run", endless)
    left_before = metric(server, "mcsd_requests_total", status="499")
    with contextlib.ExitStack() as clients:
        for number in range(7):
            clients.callback(sent(server.url, TEXT, under({"const": f"costly {number}"})).close)
        wait_for(lambda: compiling)
        assert (
            ask(server.url, TEXT, under({"const": "cheap"}))[1]["choices"][0]["text"] == '"cheap"'
        )
        assert len(compiling) == 1
    wait_for(
        lambda: (
            metric(server, "mcsd_requests_total", status="499") == left_before + 7 and not compiling
        )
    )


def test_a_request_does_not_wait_for_all_the_answers_of_an_earlier_one(server, monkeypatch):
    ended = []
    monkeypatch.setattr(
        server.worker.metrics, "count", lambda answer, _: ended.append(answer.prompt)
    )
    with stalled(monkeypatch):
        large = sent(server.url, TEXT, ENDLESS | {"n": 7, "max_tokens": 20})
        wait_for(lambda: metric(server, "mcsd_waiting") == 5)
        small = sent(server.url, TEXT, {"prompt": "small", "max_tokens": 1})
        wait_for(lambda: metric(server, "mcsd_waiting") == 6)
    for connection in large, small:
        with contextlib.closing(connection):
            assert connection.getresponse().status == 200
    assert ended.index("small") <= 2


@contextlib.contextmanager
def unread_stream(server, monkeypatch):
    """A client that asks for more than the sockets can hold, and reads none of it."""
    monkeypatch.setattr(replies.Writer, "_name", lambda _, token: f"{token:2000}")
    body = json.dumps(ENDLESS | {"stream": True, "n": 8, "max_tokens": 60, "logprobs": 20})
    generated = metric(server, "mcsd_tokens_total", kind="generated")
    with connected(server) as client:
        head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        yield lambda: metric(server, "mcsd_tokens_total", kind="generated") == generated + 8 * 60


def connected(server):
    return socket.create_connection(
        ("127.0.0.1", int(server.url.rpartition(":")[2])), serving.PATIENCE
    )


def test_a_stream_that_is_not_read_gives_back_its_places(server, monkeypatch):
    with unread_stream(server, monkeypatch) as is_generated:
        wait_for(is_generated)
        assert ask(server.url, TEXT, {"prompt": "a", "n": 7, "max_tokens": 1})[0] == 200
        left_before = metric(server, "mcsd_requests_total", status="499")
    wait_for(lambda: metric(server, "mcsd_requests_total", status="499") == left_before + 1)


def test_a_client_that_reads_or_sends_nothing_is_dropped(server, monkeypatch):
    monkeypatch.setattr("mcsd_jax.serve.connection.SILENCE_SECONDS", 0.5)
    left_before = metric(server, "mcsd_requests_total", status="499")
    with unread_stream(server, monkeypatch), connected(server) as silent:
        silent.sendall(b"POST /v1/comp")
        assert silent.recv(1) == b""
        wait_for(lambda: metric(server, "mcsd_requests_total", status="499") == left_before + 1)


@pytest.mark.slow
def test_a_stream_that_is_not_read_does_not_block_the_shutdown(pipe, monkeypatch):
    monkeypatch.setattr("mcsd_jax.serve.connection.SILENCE_SECONDS", 10 * serving.PATIENCE)
    monkeypatch.setattr("mcsd_jax.serve.connection._SHUTDOWN_SECONDS", 0.1)
    with (
        contextlib.ExitStack() as client,
        serving.running(pipe, slots=2, context=CONTEXT, **PLAN) as server,
    ):
        wait_for(client.enter_context(unread_stream(server, monkeypatch)))


def test_health_is_answered_while_a_large_reply_is_written(server, monkeypatch):
    name = replies.Writer._name
    written = []

    def slow_name(writer, token):
        written.append(token)
        if not is_healthy.is_set():
            sum(range(100_000))
        return name(writer, token)

    is_healthy = threading.Event()
    monkeypatch.setattr(replies.Writer, "_name", slow_name)
    body = {"prompt": "a" * 190, "n": 8, "max_tokens": 0, "echo": True, "logprobs": 20}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        large = pool.submit(ask, server.url, TEXT, body)
        wait_for(lambda: written)
        assert ask(server.url, "/health")[0] == 200
        written_before_health = len(written)
        is_healthy.set()
        choices = large.result()[1]["choices"]
    assert written_before_health < len(written)
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [190] * 8


def test_a_stream_that_waits_gets_its_headers_and_keep_alives(server, monkeypatch):
    monkeypatch.setattr("mcsd_jax.serve.sending.FIRST_BYTE_SECONDS", 0.01)
    monkeypatch.setattr("mcsd_jax.serve.sending.KEEP_ALIVE_SECONDS", 0.01)
    with stalled(monkeypatch):
        connection = sent(server.url, TEXT, {"prompt": "a", "stream": True})
        response = connection.getresponse()
        assert response.getheader("content-type") == "text/event-stream"
        assert [response.readline() for _ in range(4)] == [b": keep-alive\n", b"\n"] * 2
    with contextlib.closing(connection):
        assert response.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    "constraint", [{"choices": ["yes", "no"]}, {"regex": ""}, under({"type": "boolean"})]
)
def test_min_tokens_that_a_constraint_cannot_reach_yields_to_it(server, constraint):
    status, reply = ask(server.url, TEXT, {"prompt": "a", "min_tokens": 9} | constraint)
    assert status == 200
    assert reply["choices"][0]["text"] in ("yes", "no", "", "true", "false")
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_a_constraint_whose_masks_are_too_costly_fails_alone(server):
    with contextlib.closing(
        sent(server.url, TEXT, {"prompt": "a", "regex": "[bc]a{2000000000}"})
    ) as costly:
        assert (
            ask(server.url, TEXT, {"prompt": "a", "regex": "ok"})[1]["choices"][0]["text"] == "ok"
        )
        assert costly.getresponse().status == 422


def test_a_chat_reply_has_a_null_refusal(server):
    [choice] = ask(server.url, CHAT, {"messages": HI, "max_tokens": 1, "logprobs": True})[1][
        "choices"
    ]
    assert choice["message"]["refusal"] is None
    assert choice["logprobs"]["refusal"] is None


@pytest.mark.parametrize("prompt", ["ok ok", "<s>ok é ok", [1, 263, 263]])
def test_offsets_point_into_the_text_although_the_tokenizer_adds_a_token_and_a_space(pipe, prompt):
    tokenizer = tiny.byte_fallback_tokenizer()
    ids = prompt if isinstance(prompt, list) else tokenizer.encode(prompt)
    body = TextBody(prompt=[prompt], echo=True, logprobs=0)
    task = pipe.resolver.task(mcsd.Request("a"))._replace(prompt=prompt, tokens=ids)
    writer = replies.Writer(Completion(body, [task], 0, echoes=True), "tiny", Spelling(tokenizer))
    writer.echo(0, [Token(id, -1.0) for id in ids])
    choice = writer.choice(0, None)
    offsets = choice["logprobs"]["text_offset"]
    pieces = [choice["text"][start:end] for start, end in itertools.pairwise([*offsets, None])]
    assert offsets[0] == 0
    assert [piece.strip() for piece, id in zip(pieces, ids, strict=True) if id == 263] == [
        "ok",
        "ok",
    ]


def test_two_servers_cannot_share_a_port():
    with bind("127.0.0.1", 0, None) as first, pytest.raises(mcsd.InputError, match="cannot listen"):
        bind("127.0.0.1", first.getsockname()[1], None)


def test_on_windows_the_port_is_taken_exclusively(monkeypatch):
    options = []
    monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", -5, raising=False)
    monkeypatch.setattr(
        socket.socket, "setsockopt", lambda _, level, option, value: options.append(option)
    )
    bind("127.0.0.1", 0, None).close()
    assert options == [-5]


class Days(pydantic.BaseModel):
    sunny: bool


def test_response_format_is_enforced(client):
    reply = client.chat.completions.parse(
        model="tiny", messages=HI, response_format=Days, temperature=1, seed=0
    )
    assert isinstance(reply.choices[0].message.parsed, Days)


def test_tool_choice_is_enforced_whole_and_streamed(client):
    settings = {"model": "tiny", "messages": HI, "tools": TOOLS, "temperature": 1, "seed": 1}
    [named] = client.chat.completions.create(
        **settings, tool_choice={"type": "function", "function": {"name": "sea"}}
    ).choices
    [call] = named.message.tool_calls
    assert (named.finish_reason, named.message.content, call.function.name) == (
        "tool_calls",
        None,
        "sea",
    )
    assert json.loads(call.function.arguments) in ({"days": 1}, {"days": 2})

    chunks = client.chat.completions.create(
        **settings, tool_choice="required", parallel_tool_calls=False, stream=True
    )
    [streamed] = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert streamed.index == 0 and json.loads(streamed.function.arguments).keys() == {"days"}

    settings["messages"] = [
        *HI,
        named.message,
        {"role": "tool", "tool_call_id": call.id, "content": "rain"},
    ]
    # The model opens a call whenever it may.
    eager = {
        "logit_bias": {"258": 100},
        "max_tokens": 90,
    }
    assert (
        client.chat.completions.create(**settings, **eager, tool_choice="none")
        .choices[0]
        .message.tool_calls
        is None
    )
    settings["tools"] = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    [strict] = client.chat.completions.create(
        **settings, **eager, parallel_tool_calls=False
    ).choices
    assert [json.loads(call.function.arguments).keys() for call in strict.message.tool_calls] == [
        {"days"}
    ]


@pytest.mark.thorough
def test_an_adaptive_plan_compiles_nothing_as_texts_and_batches_grow(pipeline, compilations):
    with serving.running(pipeline, slots=8) as server:
        compilations.clear()
        for prompt, n in ("a" * 300, 1), ("a" * 590, 8), ("a" * 200 + "b", 8), ("a" * 420, 3):
            body = {
                "prompt": [prompt, prompt[:-1] + "c"],
                "n": n,
                "max_tokens": 100,
                "echo": True,
                "logprobs": 1,
            }
            assert ask(server.url, TEXT, body | ({"regex": "[a-z]*"} if n == 3 else {}))[0] == 200
    assert compilations == []


@pytest.mark.slow
def test_the_command_needs_its_key_and_finishes_its_answers_on_sigterm(folders):
    command = [
        sys.executable,
        "-m",
        "mcsd_jax",
        "serve",
        "--target-model",
        folders[0],
        "--port",
        "0",
        "--slots",
        "1",
    ]
    environment = os.environ | {
        "MCSD_API_KEY": "key",
        "MCSD_NATIVE": "0",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }
    with subprocess.Popen(
        [*command, "--context", "200"], stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        watchdog = threading.Timer(serving.PATIENCE, process.kill)
        watchdog.start()
        try:
            url = next(
                found[0]
                for line in process.stderr
                if (found := re.search(r"http://[0-9.:]+", line))
            )
            statuses = [
                ask(url, path, authorization="Bearer other")[0] for path in ("/health", "/metrics")
            ]
            assert statuses == [200, 401]
            body = ENDLESS | {"n": 8, "stream": True, "stream_options": {"include_usage": True}}
            response = sent(url, TEXT, body, authorization="Bearer key").getresponse()
            process.send_signal(signal.SIGTERM)
            *_, usage, done = response.read().decode().strip().split("\n\n")
            assert (json.loads(usage[6:])["usage"]["completion_tokens"], done) == (
                8 * 190,
                "data: [DONE]",
            )
            assert process.wait() == 0
        finally:
            watchdog.cancel()
            process.kill()
