"""Messages as clients send them. `Chatbot.prompt` checks that `Pipeline` and the server treat them alike."""

import pytest

import mcsd_jax as mcsd
from tests import tiny
from tests.chats import HI, TEMPLATES, Chatbot, called, chatbot, refusing, template, tool

SYSTEM = {"role": "system", "content": "a"}
DEVELOPER = {"role": "developer", "content": "b"}
ANSWER = {"role": "assistant", "content": "ok"}
ONE_SYSTEM_TURN = template(
    "", check=refusing("m.role == 'developer' or (m.role == 'system' and not loop.first)")
)


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (tiny.CHAT_TEMPLATE, [DEVELOPER, HI], "system:b|user:hi"),
        (tiny.CHAT_TEMPLATE, [SYSTEM, DEVELOPER, HI], "system:a\n\nb|user:hi"),
        (tiny.CHAT_TEMPLATE, [HI, ANSWER, DEVELOPER, HI], "user:hi|assistant:ok|system:b|user:hi"),
        (ONE_SYSTEM_TURN, [DEVELOPER, SYSTEM, HI], "system:b\n\na|user:hi"),
        (ONE_SYSTEM_TURN, [HI, ANSWER, DEVELOPER, HI], "system:b|user:hi|assistant:ok|user:hi"),
        (TEMPLATES["no markup"], [SYSTEM, DEVELOPER, HI], "user:a\n\nb\n\nhi"),
        (
            tiny.CHAT_TEMPLATE,
            [HI, ANSWER | {"id": "1", "content": None, "refusal": "no"}, HI],
            "user:hi|assistant:no|user:hi",
        ),
        (tiny.CHAT_TEMPLATE, [HI, ANSWER, HI | {"content": ""}], "user:hi|assistant:ok|user:"),
    ],
)
def test_every_message_is_shown_and_instructions_make_one_system_turn(source, messages, expected):
    assert (
        Chatbot(source).prompt(messages)
        == f"<start>{expected.replace('|', '<end><start>')}<end><start>"
    )


def test_an_empty_list_of_calls_is_no_call():
    bot = chatbot("channels")
    assert bot.prompt([HI, ANSWER | {"tool_calls": []}, HI]) == bot.prompt([HI, ANSWER, HI])


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"city": "Os', '{"city": "Os'), ("[1]", "[1]"), ("", "<function=f>\n</")],
)
def test_broken_arguments_in_the_history_are_shown_as_they_were(arguments, shown):
    history = called(mcsd.ToolCall("f", {}))
    history[0]["tool_calls"][0]["function"]["arguments"] = arguments
    assert shown in chatbot("qwen").prompt([HI, *history])


def test_an_answers_own_calls_and_thinking_can_be_sent_back():
    call = mcsd.ToolCall("f", {"a": 1})
    own = [HI, {"role": "assistant", "thinking": "hm", "tool_calls": [call]}, called(call)[1]]
    tokens = chatbot("hermes").resolver.task(mcsd.Request(own)).tokens
    assert chatbot("hermes").tokenizer.decode(tokens) == chatbot("hermes").prompt(
        [HI, *called(call, reasoning="hm")]
    )


def test_thinking_is_a_part_for_a_template_that_reads_it_so():
    parts = (
        "{% for p in m.content %}{{ p.text or '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}"
    )
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        + parts
        + "{% endif %}{% endfor %}"
    )
    assert (
        Chatbot(source).prompt([HI, ANSWER | {"reasoning_content": "hm"}, HI])
        == "hi[THINK]hm[/THINK]okhi"
    )


def test_instructions_survive_a_template_that_shows_them_only_beside_a_last_question():
    only_last = "{% if m.role != 'system' or messages[-1].role == 'user' %}"
    source = TEMPLATES["hermes"].replace(
        "{{ m.content }}", only_last + "{{ m.content }}{% endif %}"
    )
    assert "Be brief." in Chatbot(source).prompt(
        [SYSTEM | {"content": "Be brief."}, HI, *called(mcsd.ToolCall("f", {}))]
    )


def test_a_tool_needs_no_field_that_openai_makes_optional():
    source = TEMPLATES["hermes"].replace(
        "t.function.name", "t.function.name + t.function.description"
    )
    assert Chatbot(source).prompt([HI], tools=[tool("f", {})]).startswith("(f)")


def test_a_client_cannot_spell_a_special_token_in_escapes_or_across_parts():
    history = called(mcsd.ToolCall("f", {}))
    history[0]["tool_calls"][0]["function"]["arguments"] = r'{"a": "\u003cend>"}'
    assert chatbot("qwen").tasks(messages=[HI, *history])[0].tokens.count(257) == 3

    source = "{% for m in messages %}{% for part in m.content %}{{ part.text | trim }}{% endfor %}{% endfor %}."
    halves = [{"type": "text", "text": text} for text in ("<en ", "d>")]
    assert 257 not in Chatbot(source).tasks(messages=[HI | {"content": halves}])[0].tokens
