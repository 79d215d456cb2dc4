"""`/v1/responses`, through the `openai` client. The client checks no reply against its types, so these tests do."""

import contextlib
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import mcsd_jax as mcsd
from mcsd_jax.serve.bodies import MAX_BODY_BYTES, ChatBody, parse_body
from mcsd_jax.serve.errors import ApiError
from mcsd_jax.serve.response_body import ResponseBody
from mcsd_jax.serve.translator import Translator
from tests import scripted, serving
from tests.scripted import GREETING, THINKING
from tests.serve.test_server import CHAT, DAYS, HI, ask, metric, sent, stalled, wait_for

RESPONSES = "/v1/responses"
SKY = {"type": "function", "name": "sky", "parameters": DAYS}
SEA = SKY | {"name": "sea"}
CALL = {"type": "function_call", "call_id": "a", "name": "sky", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "a", "output": "blue"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def pipe():
    return scripted.pipeline()


@pytest.fixture(scope="module")
def server(pipe):
    settings = {
        "slots": 1,
        "queue": 0,
        "context": 400,
        "tree": "none",
        "chat_template_kwargs": {"tone": "calm"},
    }
    with serving.running(pipe, compiled=False, **settings) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def events_of(client, **fields):
    """Returns a stream's events, once their names, types and numbers have been checked."""
    raw = (
        client.responses.with_raw_response.create(model="tiny", stream=True, **fields)
        .http_response.read()
        .decode()
    )
    events = []
    for block in raw.removesuffix("\n\n").split("\n\n"):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
            assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    return events


def text_of(item):
    return (
        item.arguments
        if item.type == "function_call"
        else "".join(part.text for part in item.content)
    )


def contents(response):
    return [(item.type, item.status, text_of(item)) for item in response.output]


def respond(client, **fields):
    """Returns the whole response. Its stream has to add up to the same."""
    whole = Response.model_validate_json(
        client.responses.with_raw_response.create(model="tiny", **fields).text
    )
    _, _, *events, last = events_of(client, **fields)
    assert (last.type, contents(last.response)) == (f"response.{whole.status}", contents(whole))
    assert last.response.usage.output_tokens_details == whole.usage.output_tokens_details
    assert [event.output_index for event in events] == sorted(
        event.output_index for event in events
    )
    for index, item in enumerate(last.response.output):
        added, *between, done = (event for event in events if event.output_index == index)
        assert (added.item.id, text_of(added.item), done.item) == (item.id, "", item)
        assert {event.item_id for event in between} == {item.id}
        assert "".join(
            event.delta for event in between if event.type.endswith(".delta")
        ) == text_of(item)
    return whole


def as_chat(**fields):
    return parse_body(ResponseBody, json.dumps(fields).encode()).as_chat()


def test_thinking_and_text_are_items_whole_and_streamed(client, pipe):
    response = respond(client, input="hi", instructions="Be brief.")
    assert contents(response) == [
        ("reasoning", "completed", THINKING),
        ("message", "completed", GREETING),
    ]
    prompt = pipe.encode(
        [{"role": "system", "content": "Be brief."}, *HI], chat_template_kwargs={"tone": "calm"}
    )
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (
        len(prompt),
        7,
        len(prompt) + 7,
    )
    assert usage.output_tokens_details.reasoning_tokens == 2


def test_an_effort_of_none_turns_thinking_off(client):
    assert contents(respond(client, input="hi", reasoning={"effort": "none"})) == [
        ("message", "completed", GREETING)
    ]


def test_an_answer_that_is_cut_short_is_incomplete(client):
    response = respond(client, input="hi", max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert contents(response) == [("reasoning", "incomplete", "Let me")]


def test_an_empty_answer_is_an_empty_message(client):
    response = respond(client, input="hi", extra_body={"stop": "Hello"})
    assert contents(response)[1:] == [("message", "completed", "")]


def test_a_call_and_its_result_go_on_from_the_cached_prefix(client):
    first = respond(
        client, input=HI, tools=[SKY, SEA], extra_body={"logit_bias": scripted.preferring_a_call()}
    )
    _, call = first.output
    assert (call.name, json.loads(call.arguments)) == ("sky", {"days": 1})
    history = [*HI, *first.output, RESULT | {"call_id": call.call_id}]
    second = respond(client, input=history, tools=[SKY, SEA])
    assert second.output_text == GREETING
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


@pytest.mark.parametrize(
    ("tools", "choice", "namespace"),
    [
        ([SKY, SEA], {"type": "function", "name": "sea"}, None),
        (
            [SKY, SEA],
            {
                "type": "allowed_tools",
                "mode": "required",
                "tools": [{"type": "function", "name": "sea"}],
            },
            None,
        ),
        (
            [{"type": "namespace", "name": "earth", "description": "Ours.", "tools": [SEA]}],
            "required",
            "earth",
        ),
    ],
)
def test_tool_choice_is_enforced(client, tools, choice, namespace):
    call = respond(
        client, input="hi", tools=tools, tool_choice=choice, parallel_tool_calls=False
    ).output[-1]
    assert (call.name, call.namespace) == ("sea", namespace)
    assert json.loads(call.arguments) in ({"days": 1}, {"days": 2})


def test_the_clients_own_helpers_parse_an_answer_under_a_schema(client):
    class Forecast(pydantic.BaseModel):
        sky: Literal["blue"]

    fields = {"model": "tiny", "input": "hi", "text_format": Forecast}
    with client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    assert (
        streamed.output_parsed
        == client.responses.parse(**fields).output_parsed
        == Forecast(sky="blue")
    )


@pytest.mark.parametrize("instructions", [None, "Be brief."])
def test_the_model_is_shown_the_schema_after_the_instructions(instructions):
    format = {"type": "json_schema", "name": "trip", "description": "A trip.", "schema": DAYS}
    system, _ = as_chat(input="hi", instructions=instructions, text={"format": format}).messages
    assert system.role == "system"
    assert system.content.startswith(f"{instructions}\n\nWrite" if instructions else "Write")
    assert system.content.endswith(f"\n{json.dumps(DAYS)}\n\nA trip.")


def test_items_become_the_chat_that_a_chat_client_would_send():
    thought = {
        "type": "reasoning",
        "id": "rs_1",
        "summary": [],
        "content": [{"type": "reasoning_text", "text": "Hm."}],
    }
    said = {
        "role": "assistant",
        "id": "msg_1",
        "content": [{"type": "output_text", "text": "Wait.", "annotations": []}],
    }
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}
    other = {"call_id": "b", "namespace": "earth"}
    items = [
        *HI,
        foreign,
        thought,
        said,
        CALL,
        said,
        CALL | other,
        RESULT,
        RESULT | other,
        said,
        said,
    ]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}
        for id, name in [("a", "sky"), ("b", "earth.sky")]
    ]
    assert [message.model_dump(exclude_none=True) for message in as_chat(input=items).messages] == [
        *HI,
        {"role": "assistant", "reasoning": "Hm.", "content": "Wait.\n\nWait.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": id, "content": "blue"} for id in "ab"),
        *[{"role": "assistant", "content": "Wait."}] * 2,
    ]


def test_a_template_gets_a_tool_as_it_would_from_a_chat_client():
    [tool] = as_chat(input="hi", tools=[SKY | {"description": None, "defer_loading": True}]).tools
    assert tool.model_dump(exclude_unset=True) == {
        "type": "function",
        "function": {"name": "sky", "parameters": DAYS},
    }


def test_a_request_in_the_form_of_codexs_is_answered(client):
    fields = {
        "instructions": "Write code.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": "hi"}]}
            for role in ("developer", "user", "user")
        ],
        "tools": [SKY | {"strict": False}, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "extra_body": {"client_metadata": {"turn": "1"}},
    }
    response = respond(client, **fields)
    assert (response.output_text, [tool.type for tool in response.tools]) == (
        GREETING,
        ["function"],
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"previous_response_id": "resp_1"},
            "previous_response_id is not supported: this server stores nothing",
        ),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt is not supported"),
        ({"background": True}, "background is not supported"),
        ({"input": [{"id": "msg_1"}]}, "item_reference is not supported"),
        ({"input": [RESULT]}, "no function_call with the call_id 'a'"),
        ({"input": []}, "at least one message"),
        ({"input": [5]}, "input.0"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        (
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
                ]
            },
            "not text",
        ),
        ({"input": "a" * 400}, "prompt is too long"),
        ({"input": HI * 4097}, "at most 4096"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        (
            {"tools": [{"type": "namespace", "name": name, "tools": [SKY] * 65} for name in "ab"]},
            "at most 128",
        ),
        ({"tools": [SKY | {"description": "a" * (256 << 10)}]}, "the limit is"),
        (
            {"tools": [SKY], "tool_choice": {"type": "function", "name": "sea"}},
            "not among the tools",
        ),
        ({"tool_choice": {"type": "file_search"}}, "file_search"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "schema: Field required"),
        ({"include": ["message.output_text.logprobs"]}, "use /v1/chat/completions"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n: this field is not supported"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(server, fields, cause):
    status, reply = ask(server.url, RESPONSES, {"input": "hi", "stream": True} | fields)
    assert status == 400
    assert cause in reply["error"]["message"]


def test_the_other_routes_rules_hold(server, client):
    assert ask(server.url, RESPONSES, {"input": "hi"}, origin="null")[0] == 403
    assert ask(server.url, RESPONSES, {"input": "hi", "model": "other"})[0] == 404
    assert ask(server.url, RESPONSES, "", content_length=str(MAX_BODY_BYTES + 1))[0] == 413
    assert ask(server.url, RESPONSES)[0] == 405
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        client.responses.retrieve("resp_1")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_holds_its_place_until_it_leaves(server, monkeypatch, stream):
    before = metric(server, "mcsd_requests_total", status="499")
    with stalled(monkeypatch):
        with contextlib.closing(sent(server.url, RESPONSES, {"input": "hi", "stream": stream})):
            wait_for(lambda: metric(server, "mcsd_running") + metric(server, "mcsd_waiting") == 1)
            assert ask(server.url, RESPONSES, {"input": "hi"})[0] == 429
        wait_for(lambda: metric(server, "mcsd_requests_total", status="499") == before + 1)
        wait_for(lambda: metric(server, "mcsd_running") + metric(server, "mcsd_waiting") == 0)


def test_a_stream_that_fails_ends_with_a_failed_response(client, monkeypatch):
    def fail(*_):
        raise ApiError(422, "the constraint has failed")

    monkeypatch.setattr("mcsd_jax.serve.replies._reason", fail)
    response = events_of(client, input="hi")[-1].response
    assert (response.status, response.error.message) == ("failed", "the constraint has failed")


def test_the_servers_template_variables_reach_chat_completions_too(server, pipe):
    [choice] = ask(server.url, CHAT, {"messages": HI, "return_token_ids": True})[1]["choices"]
    assert pipe.tokenizer.decode(choice["prompt_token_ids"]).startswith("calm")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "low"}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_a_requests_template_variables_win_over_the_servers(pipe, fields, thinks):
    translator = Translator(pipe.resolver, 400, {"enable_thinking": False, "tone": "calm"})
    [task] = translator.work(ChatBody(messages=HI, **fields)).tasks
    assert task.chat.template_kwargs == {"enable_thinking": thinks, "tone": "calm"}


def test_the_servers_template_variables_are_checked_at_its_start(pipe):
    with pytest.raises(mcsd.InputTypeError, match="must map names"):
        Translator(pipe.resolver, 400, ["tone"])
    with pytest.raises(mcsd.InputError, match="may not set messages"):
        Translator(pipe.resolver, 400, {"messages": []})
    with pytest.warns(UserWarning, match="never reads mood"):
        Translator(pipe.resolver, 400, {"mood": "calm"})
