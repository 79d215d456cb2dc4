"""From a request's body to tasks. Nothing here decodes."""

import json
from types import SimpleNamespace

import pytest

import mcsd_jax as mcsd
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.serve import replies
from mcsd_jax.serve.errors import ApiError
from mcsd_jax.serve.response_body import ResponseBody
from tests import tiny
from tests.chats import CONTEXT, HI, Chatbot, chatbot


def tasks(**fields):
    return chatbot("hermes").tasks(**fields)


def test_a_bodys_constraint_is_compiled_once_for_all_its_prompts():
    made = tasks(prompt=["a", "b", "c"], regex="a+", n=2)
    assert len(made) == 6
    assert len({id(task.grammar) for task in made}) == 1


def test_the_prompt_cache_key_reaches_the_task_and_no_report():
    [task] = tasks(prompt_cache_key="tenant")
    assert task.request.prompt_cache_key == "tenant"
    assert "tenant" not in str(task.reported)


@pytest.mark.parametrize("length", [CONTEXT, CONTEXT + 1, 40 * CONTEXT])
def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for(length):
    with pytest.raises(mcsd.InputError, match="prompt is too long"):
        tasks(prompt="a" * length)


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [HI | {"id": "msg_1", "status": "completed", "provider_specific_fields": {}}]},
        {"reasoning_effort": "high"},
        {"prompt_cache_options": {"mode": "implicit"}},
        {"tools": [], "stop_token_ids": []},
    ],
)
def test_a_field_that_changes_nothing_is_answered(fields):
    assert tasks(**fields)[0].tokens == tasks()[0].tokens


def test_a_message_field_that_would_change_the_chat_is_refused():
    with pytest.raises(ApiError, match="function_call"):
        tasks(
            messages=[HI, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}]
        )


def test_a_blank_prompt_is_answered():
    assert [task.tokens for task in tasks(prompt=["", " "])] == [
        [256],
        tiny.tokenizer().encode(" "),
    ]


def test_reasoning_effort_goes_to_the_variable_that_the_template_has():
    bot = Chatbot("{{ enable_thinking }}")
    prompts = [
        bot.tokenizer.decode(bot.tasks(reasoning_effort=effort)[0].tokens)
        for effort in ("none", "low")
    ]
    assert prompts == ["False", "True"]


def test_stop_token_ids_keep_the_token_with_which_a_model_waits_for_a_tool(monkeypatch):
    monkeypatch.setattr(Resolver, "_usual_ends", lambda *_: [257, 9])
    assert tasks(stop_token_ids=[5])[0].eos_ids == (257, 9, 5)


def test_stop_token_ids_join_the_end_tokens():
    assert tasks(stop_token_ids=[5])[0].eos_ids == (257, 5)
    assert tasks(stop_token_ids=[5], ignore_eos=True)[0].eos_ids == (5,)
    with pytest.raises(mcsd.InputError, match="16 in all"):
        tasks(stop_token_ids=list(range(16)))


SCHEMA = {"type": "object", "properties": {"sky": {"const": "blue"}}}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}


@pytest.mark.parametrize("role", [None, "system", "developer"])
def test_a_chat_with_tools_is_shown_its_schema_after_the_instructions(role):
    messages = [{"role": role, "content": "Be brief."}, HI] if role else [HI]

    def prompt(**fields):
        [task] = tasks(messages=messages, response_format=JSON_FORMAT, **fields)
        return chatbot("hermes").tokenizer.decode(task.tokens)

    shown = prompt(tools=[{"type": "function", "function": {"name": "look"}}])
    assert shown.count(json.dumps(SCHEMA)) == 1
    assert ("Be brief.\n\nWrite your final answer" in shown) == bool(role)
    assert json.dumps(SCHEMA) not in prompt()


def test_a_response_with_tools_is_shown_its_schema_once():
    format = {"type": "json_schema", "schema": SCHEMA}
    fields = {
        "input": "hi",
        "text": {"format": format},
        "tools": [{"type": "function", "name": "look"}],
    }
    system, _ = ResponseBody.model_validate(fields).as_chat().prompt_messages()
    assert system["content"].count(json.dumps(SCHEMA)) == 1


def test_a_penalty_that_overflows_the_logits_is_the_clients_error():
    [task] = tasks(frequency_penalty=-1e38)
    with pytest.raises(ApiError, match="penalty") as raised:
        replies._reason(SimpleNamespace(finish_reason=mcsd.FinishReason.NONFINITE), task)
    assert raised.value.status == 422
