"""An answer's parts. `Chatbot.answer` checks that the stream of each adds up to the whole."""

import pytest

import mcsd_jax as mcsd
from mcsd_jax.text.reply import Reply
from tests import tiny
from tests.chats import HI, TEMPLATES, Chatbot, chatbot, parts, tool

TOOLS = [tool("sky", {"city": {"type": "string"}, "days": {"type": "integer"}})]
CALL = mcsd.ToolCall("sky", {"city": "5", "days": 2})
JSON = '{"city": "5", "days": 2}'
NAMED = f'{{"name": "sky", "arguments": {JSON}}}'
HERMES = f"<tool_call>\n{NAMED}\n</tool_call>"
TAGS = "<function=sky>\n<parameter=city>\n5\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
GEMMA = '<|tool_call>call:sky{city:<|"|>5<|"|>,days:2}<tool_call|>'
ANALYSIS = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
UNKNOWN = '<tool_call>{"name": "x", "arguments": {}}</tool_call>'
ONE_CALL = Reply(tool_calls=[CALL])


def with_city(city):
    return Reply(tool_calls=[mcsd.ToolCall("sky", {"city": city})])


CASES = {
    "no markers": ("hermes", " a < b <tool \n", Reply(content=" a < b <tool \n")),
    "thinking": ("hermes", "<think>\nhm </ so\n</think>\n\nYes ", Reply("hm </ so", "Yes ")),
    "thinking cut short": ("hermes", "<think>\nhm", Reply("hm")),
    "json calls": ("hermes", f"Ok.\n{HERMES}\n{HERMES}\n", Reply("", "Ok.", [CALL] * 2)),
    "a list": ("hermes", f"<tool_call>[{NAMED}]</tool_call>", ONE_CALL),
    "tags in place of json": ("hermes", f"<tool_call>\n{TAGS}\n</tool_call>", ONE_CALL),
    "closer in a string": (
        "hermes",
        HERMES.replace(JSON, '{"city": "</tool_call>"}'),
        with_city("</tool_call>"),
    ),
    "arguments as text": ("hermes", HERMES.replace(JSON, r'"{\"city\": \"a\"}"'), with_city("a")),
    "call cut short": ("hermes", '<tool_call>{"name": "s', Reply(content='<tool_call>{"name": "s')),
    "unknown tool": ("hermes", UNKNOWN, Reply(content=UNKNOWN)),
    "a call after a bad one": ("hermes", UNKNOWN + HERMES, Reply("", UNKNOWN, [CALL])),
    "a number that json lacks": (
        "hermes",
        huge := HERMES.replace("2", "1e999"),
        Reply(content=huge),
    ),
    "a call in open thinking": ("hermes", f"<think>hm\n{HERMES}", Reply("hm", "", [CALL])),
    "a call that ends the thinking": (
        "qwen",
        f"<think>hm<tool_call>{TAGS}</tool_call></think>",
        Reply("hm", "", [CALL]),
    ),
    "a draft of a call": (
        "hermes",
        f"<think>{HERMES}? No.</think>Hi",
        Reply(f"{HERMES}? No.", "Hi"),
    ),
    "a mention of the tag": (
        "hermes",
        f"<think>Use <tool_call>.</think>{HERMES}",
        Reply("Use <tool_call>.", "", [CALL]),
    ),
    "no opener": ("qwen", f"Ok.\n{TAGS}\n</tool_call>", Reply("", "Ok.", [CALL])),
    "no opener or closer": ("qwen", f"{TAGS}\n{TAGS}", Reply(tool_calls=[CALL] * 2)),
    "a header of c++": ("qwen", "#include <functional>", Reply(content="#include <functional>")),
    "a tag in a value": (
        "qwen",
        TAGS.split("5")[0] + "a</parameter>b\n</parameter></function>",
        with_city("a</parameter>b"),
    ),
    "pairs cut short": (
        "glm",
        cut := "<tool_call>sky\n<arg_key>days</arg_key><arg_value>2</arg_value>",
        Reply("", cut),
    ),
    "gemma": ("gemma", f"<|channel>thought\nhm<channel|>{GEMMA}", Reply("hm", "", [CALL])),
    "gemma's open thinking": ("gemma", f"<|channel>thought\nhm{GEMMA}", Reply("hm", "", [CALL])),
    "gemma's plain quotes": (
        "gemma",
        '<|tool_call>call:sky{city:"a, b: c"}<tool_call|>',
        with_city("a, b: c"),
    ),
    "gemma's single quotes": (
        "gemma",
        "<|tool_call>call:sky{'city': 'it\\'s'}<tool_call|>",
        with_city("it's"),
    ),
    "gemma's stray markers": (
        "gemma",
        "Yes <|channel>thought\nhm<channel|>sir<channel|>",
        Reply("hm", "Yes sir"),
    ),
    "mistral": ("mistral list", f"[TOOL_CALLS] [{NAMED}, {NAMED}]", Reply(tool_calls=[CALL] * 2)),
    "newer mistral": ("mistral", f"[TOOL_CALLS]sky[ARGS]{JSON}" * 2, Reply(tool_calls=[CALL] * 2)),
    "llama": ("llama", f'{{"name": "sky", "parameters": {JSON}}}', ONE_CALL),
    "llama's two calls": ("llama", f"{NAMED}; {NAMED}", Reply(tool_calls=[CALL] * 2)),
    "llama's other json": ("llama", JSON, Reply(content=JSON)),
    "python's literals": (
        "olmo",
        "<function_calls>sky(city='5', days=2)</function_calls>",
        ONE_CALL,
    ),
    "channels": ("channels", f"{ANALYSIS}{FINAL}Nine.<|return|>", Reply("Add them.", "Nine.")),
    "a channel cut short": ("channels", f"{ANALYSIS}<|channel|>fin", Reply("Add them.")),
    "a tool after the channel": (
        "channels",
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{JSON}<|call|>",
        Reply("Add them.", "Wait.", [CALL]),
    ),
    "a tool that was not given": (
        "channels",
        "<|channel|>analysis to=python<|message|>1+1",
        Reply(content="1+1"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_markup_gives_the_same_parts_however_the_text_is_cut(case):
    name, text, expected = CASES[case]
    for special in (False, True):
        assert Reply(*parts(chatbot(name, special).answer(text, tools=TOOLS))) == expected


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/code"}, "2", "2"),
        ({"allOf": [{"$ref": "#/$defs/code"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"anyOf": [TEXT, {"type": "array"}]}, '["a", "b"]', ["a", "b"]),
        ({"anyOf": [TEXT, {"type": "array"}]}, "[draft] 2", "[draft] 2"),
        ({"type": ["string", "array"]}, "2", "2"),
        ({"oneOf": [TEXT, {"type": "object"}]}, '{"a": 1}', {"a": 1}),
        ({"type": ["string", "integer"]}, "2.5", "2.5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "None of them", "None of them"),
        ({"type": "array", "items": TEXT}, "['a', True]", ["a", True]),
        (
            {"type": "array"},
            '["</parameter></function></tool_call>"]',
            ["</parameter></function></tool_call>"],
        ),
        (TEXT, '  "a"\n', '  "a"\n'),
        ({"type": "boolean"}, " True ", True),
        ({}, "2", 2),
    ],
)
def test_a_value_between_tags_has_the_type_that_its_schema_gives(schema, text, value):
    tools = [tool("f", {"x": schema}, **{"$defs": {"code": TEXT}})]
    call = (
        f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert chatbot("qwen").answer(call, tools=tools).tool_calls == [
        mcsd.ToolCall("f", {"x": value})
    ]


def test_the_text_of_several_channels_has_no_word_of_their_headers():
    bot = chatbot("channels")
    assert bot.answer(f"{ANALYSIS}{FINAL}Nine.").text == "Add them.\n\nNine."
    assert bot.answer(f"{FINAL}Nine.", skip_special_tokens=False).text == f"{FINAL}Nine.<end>"


def test_thinking_may_begin_in_the_prompt():
    assert parts(Chatbot(TEMPLATES["hermes"] + "<think>\n").answer("hm</think>\nYes")) == (
        "hm",
        "Yes",
        [],
    )
    assert parts(Chatbot(TEMPLATES["hermes"] + "<think>\n</think>\n").answer("Yes")) == (
        "",
        "Yes",
        [],
    )


@pytest.mark.parametrize(
    ("name", "begun", "text", "expected"),
    [
        ("hermes", "<think>So", "on</think>Yes", ("on", "Yes", [])),
        ("channels", "Ni", "to=ne.", ("", "to=ne.", [])),
    ],
)
def test_a_continued_message_goes_on_in_the_part_where_it_ended(name, begun, text, expected):
    messages = [HI, {"role": "assistant", "content": begun}]
    assert (
        parts(chatbot(name).answer(text, messages=messages, continue_final_message=True))
        == expected
    )


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("name", "text", "stop", "expected"),
    [
        (
            "hermes",
            "<think>Question: a</think>Nine. Question: b",
            "Question:",
            ("Question: a", "Nine. ", []),
        ),
        ("hermes", "<think>a\n\nb</think>\n\nNine.\n\nTen.", "\n\n", ("a\n\nb", "Nine.", [])),
        ("hermes", f"{HERMES}A city", "city", ("", "A ", [CALL])),
        ("hermes", "<think>a</think>b", "</think>", ("a", "", [])),
        ("hermes", UNKNOWN, "name", ("", '<tool_call>{"', [])),
        ("channels", f"{ANALYSIS}{FINAL}Nine in all", "al", ("Add them.", "Nine in ", [])),
    ],
)
def test_stop_strings_apply_to_the_content(name, text, stop, expected, special):
    answer = chatbot(name, special).answer(text, stop=[stop], tools=TOOLS)
    assert (parts(answer), answer.finish_reason.name) == (expected, "STOP")
    assert answer.text.endswith(answer.content.removeprefix("<tool_call>"))


def test_a_text_completion_is_all_content():
    answer = chatbot("hermes", False).answer("<think>a Q: b", prompt="hi", stop=["Q:"])
    assert parts(answer) == ("", "<think>a ", [])


@pytest.mark.slow
def test_answer_has_its_parts():
    tokenizer = Chatbot(TEMPLATES["hermes"]).tokenizer
    tokenizer.add_tokens([NAMED])
    tokenizer.chat_template += "?"
    pipe = tiny.reciting(
        tokenizer.encode(f"?<think>h</think>y<tool_call>{NAMED}</tool_call><end>"), tokenizer
    )
    answer = pipe.generate("hi", tools=TOOLS, tree="none")
    assert parts(answer) == ("h", "y", [CALL])
    assert answer.to_dict()["tool_calls"] == [{"name": "sky", "arguments": CALL.arguments}]
