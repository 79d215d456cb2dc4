"""What a template writes is read back, whole and streamed, and reaches the next turn's prompt."""

import functools
import json

import pytest

import mcsd_jax as mcsd
from tests.chats import HI, TEMPLATES, Chatbot, called, chatbot, parts, template, tool

PROPERTIES = {
    "city": {"type": "string"},
    "hours": {"type": "array"},
    "place": {"type": "object"},
    "zip": {"type": "string"},
}
TOOLS = [tool("sky", PROPERTIES)]
CALL = mcsd.ToolCall(
    "sky", {"city": 'Tromsø "N"\n', "hours": [6, True, None], "place": {"name": "x"}, "zip": "2"}
)
WRITING = [name for name in TEMPLATES if name not in ("asks for calls", "no markup")]
FORCED = {"tools": TOOLS, "tool_choice": "required"}


def written(bot, *calls):
    """Returns the text that the template itself writes for an assistant's turn with these calls."""
    for form in (dict, functools.partial(json.dumps, ensure_ascii=False)):
        functions = [{"name": call.name, "arguments": form(call.arguments)} for call in calls]
        message = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "a" * 9, "function": f} for f in functions],
        }
        try:
            text = bot.tokenizer.apply_chat_template([message], tokenize=False)
        except TypeError:
            continue
        if "<|call|>" in text:
            return text.removeprefix("<|start|>assistant").partition("<|call|>")[0]
        return text.partition("assistant:")[2].partition("<end>")[0]
    raise AssertionError


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", WRITING)
def test_a_templates_own_call_is_read_back_and_is_what_a_forced_call_has(name, special):
    bot = chatbot(name, special)
    calls = [CALL] if name in ("llama", "channels") else [CALL, mcsd.ToolCall("sky", {})]
    text = written(bot, *calls)
    assert parts(bot.answer(text, tools=TOOLS)) == ("", "", calls)
    for settings in (FORCED, {"tools": [tool("sky", PROPERTIES, strict=True)]}):
        answer = bot.answer(text, **settings)
        assert (answer.finish_reason.name, parts(answer)) == ("EOS", ("", "", calls))
    assert not bot.allows("Hello", **FORCED)
    assert not bot.allows(text.replace("sky", "sea"), **FORCED)


@pytest.mark.parametrize("name", ["qwen", "glm", "gemma", "olmo", "deepseek"])
def test_a_forced_call_is_not_json_where_the_models_own_is_not(name):
    assert not chatbot(name).allows(written(chatbot("hermes"), CALL), **FORCED)


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_call_and_result_reaches_the_next_prompt(name):
    calls = [mcsd.ToolCall("sky", {"city": city}) for city in ("Oslo", "Bergen", "Bodø")]
    history = [HI, *called(*calls[:2], content="Wait.", reasoning_content="hm"), *called(calls[2])]
    prompt = chatbot(name).prompt(history, **FORCED)
    assert prompt.index("Oslo") < prompt.index("Bergen") < prompt.index("Bodø")
    assert prompt.count("result of call_") == 3
    assert "sky" in prompt.partition("hi<")[0] and "None" not in prompt
    if name in ("hermes", "qwen", "glm", "gemma", "channels", "asks for calls"):
        assert "hm" in prompt


def test_a_template_that_never_reads_calls_gets_them_in_the_content():
    prompt = chatbot("asks for calls").prompt(
        [HI, *called(mcsd.ToolCall("sky", {"city": "Oslo"}))], tools=TOOLS
    )
    assert (
        'assistant:<tool_call>\n{"name": "sky", "arguments": {"city": "Oslo"}}\n</tool_call><end>'
        in prompt
    )


def test_a_forced_call_works_with_no_markup_and_a_free_one_is_refused():
    bot = chatbot("no markup")
    assert parts(bot.answer(written(chatbot("hermes"), CALL), **FORCED)) == ("", "", [CALL])
    assert "Oslo" in bot.prompt(
        [HI, *called(mcsd.ToolCall("sky", {"city": "Oslo"}))], tools=TOOLS, tool_choice="none"
    )
    with pytest.raises(mcsd.InputError, match="force a call"):
        bot.resolver.task(mcsd.Request("hi", tools=TOOLS))


@pytest.mark.parametrize(
    "source",
    [
        template("<tool_call>{{ f.name }} with {{ f.arguments | tojson }}</tool_call>"),
        template(
            '<do>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</do>{# ipython #}'
        ),
        TEMPLATES["hermes"].replace("think>", "muse>"),
    ],
    ids=["known tags", "unknown tags", "unknown thinking"],
)
def test_tools_are_refused_where_the_round_trip_fails(source):
    bot = Chatbot(source)
    for settings in ({"tools": TOOLS}, FORCED):
        with pytest.raises(mcsd.InputError, match="cannot be read back"):
            bot.tasks(**settings)
    with pytest.raises(mcsd.InputError, match="cannot be read back"):
        bot.resolver.task(mcsd.Request("hi", tools=TOOLS))


def test_the_token_with_which_a_model_waits_for_a_tool_ends_its_answer():
    bot = chatbot("channels")
    assert bot.answer(written(bot, CALL) + "<|call|>made up", tools=TOOLS).text.endswith("}")
