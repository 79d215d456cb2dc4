"""Constraints beside thinking, and the grammars of calls."""

import json
import re

import jsonschema
import pytest
import tokenizers
import transformers

import mcsd_jax as mcsd
from tests.chats import TEMPLATES, Chatbot, chatbot, parts, tool

TEXT = {"type": "string"}
SCHEMA = {
    "response_format": {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "array", "items": TEXT}},
    }
}
ANALYSIS = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("source", "thinking"),
    [
        (TEMPLATES["hermes"] + "<think>", "hm</think>"),
        (TEMPLATES["hermes"], "<think>hm</think>"),
        (TEMPLATES["gemma"], "<|channel>thought\nhm<channel|>"),
        (TEMPLATES["channels"], ANALYSIS + FINAL),
    ],
    ids=["opened", "optional", "gemma", "channels"],
)
def test_a_schema_begins_after_the_thinking_however_that_is_tokenised(source, thinking, special):
    bot = Chatbot(source, special=special)
    answer = bot.answer(f'{thinking}["a"]', **SCHEMA)
    assert (parts(answer), answer.finish_reason.name) == (("hm", '["a"]', []), "EOS")
    assert not bot.allows(f"{thinking}Hello", **SCHEMA)
    assert not bot.allows(thinking.partition("hm")[0] + '["a"]', **SCHEMA)


def test_a_schema_is_in_the_final_channel_even_with_no_thinking():
    bot = chatbot("channels", False)
    assert bot.answer(f'{FINAL}["<|end|>"]', **SCHEMA).content == '["<|end|>"]'
    assert not bot.allows('["a"]', **SCHEMA)
    assert not bot.allows(f'{ANALYSIS}<|channel|>commentary<|message|>["a"]', **SCHEMA)


def test_a_token_that_closes_the_thinking_may_add_only_white_space():
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), ">Ċ", ">x"]
    # With the end token, these fill a mask's last word.
    pieces += [f"filler{number}" for number in range(29)]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [(">", "Ċ"), (">", "x")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    bot = Chatbot(TEMPLATES["hermes"], tokenizer=tokenizer)
    assert parts(bot.answer('<think>\na>x</think>\n["a"]', **SCHEMA)) == ("a>x", '["a"]', [])
    assert not bot.allows('<think>a</think>x["a"]', **SCHEMA)


def test_min_tokens_holds_until_the_constraint_allows_only_an_end():
    bot = chatbot("hermes")
    [task] = bot.tasks(choices=["yes"], min_tokens=9)
    assert task.sampling.min_new_tokens is None  # It would rule out the only legal token.
    assert bot.allows("yes", choices=["yes"], min_tokens=9)
    assert [bot.allows(text, regex="a+", min_tokens=3) for text in ("aa", "aaa")] == [False, True]


NODE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}},
}
VALUES = [
    {"type": "string", "minLength": 2, "maxLength": 30},
    {"type": "string", "pattern": "^[A-Z]{2}(-\\d|/x)$"},
    {"type": "string", "pattern": "^a|b$", "maxLength": 4},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["1", "null", 2, None, ""]},
    {
        "anyOf": [
            {"type": "string", "maxLength": 6},
            {"type": "integer", "minimum": 50, "maximum": 60},
        ]
    },
    {
        "anyOf": [
            {"type": "string", "maxLength": 4},
            {"type": "array", "items": {"const": 7}, "minItems": 1},
        ]
    },
    {"anyOf": [{"type": "string", "maxLength": 5}, {"const": True}]},
    {"oneOf": [{"const": "a"}, {"const": "b"}, {"type": "null"}]},
    {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 2, "maxItems": 3},
    {"allOf": [{"$ref": "#/$defs/node"}]},
]
FAVOURITES = [
    *(
        "</parameter>",
        "\n</parameter>",
        "\n</parameter>\n</function>\n</tool_call>",
        "</arg_value>",
        "</tool_call>",
    ),
    *(
        '<|"|>',
        "<tool_call|>",
        "</function_calls>",
        "<|end|>",
        "<end>",
        "</think>",
        "null",
        "None",
        "false",
        "5",
        "[1]",
    ),
    *('"', "]", "}", ")", "\n", "{"),
]


@pytest.mark.parametrize(
    ("name", "special"), [("qwen", False), ("glm", True), ("gemma", True), ("olmo", False)]
)
def test_the_arguments_of_a_strict_tool_are_valid_in_every_markup(name, special):
    check_strict_arguments(name, special, seeds=2)


@pytest.mark.thorough
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_many_arguments_of_a_strict_tool_are_valid(name, special):
    check_strict_arguments(name, special, seeds=12)


def check_strict_arguments(name, special, seeds):
    ended = 0
    for start in range(0, len(VALUES), 4):
        properties = dict(zip("dcba", VALUES[start : start + 4], strict=True))
        keywords = {"required": ["d", "b", "a"], "additionalProperties": False}
        given = tool(
            "f",
            properties,
            strict=True,
            **keywords,
            **{"$defs": {"node": NODE | {"additionalProperties": False}}},
        )
        settings = {
            "tools": [given],
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "reasoning_effort": "none",
        }
        for seed in range(seeds):
            answer = chatbot(name, special).random_answer(seed, FAVOURITES, **settings)
            assert answer.finish_reason.name != "INVALID"
            if answer.finish_reason.name == "EOS":
                ended += 1
                assert (len(answer.tool_calls), answer.content) == (1, "")
                schema = given["function"]["parameters"]
                jsonschema.validate(
                    answer.tool_calls[0].arguments,
                    schema,
                    format_checker=jsonschema.FormatChecker(),
                )
    assert ended >= seeds


def test_a_strict_string_with_a_pattern_or_a_date_is_written_bare():
    tools = [tool("f", {"a": VALUES[1], "b": VALUES[3]}, strict=True)]
    pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{{}}</arg_value>\n" for key in "ab")
    call = f"<tool_call>f\n{pairs}</tool_call>"
    values = [("NO-1", "2024-02-29"), ("NO-x", "2024-02-29"), ("NO-1", "2023-02-29")]
    assert [chatbot("glm").allows(call.format(*each), tools=tools) for each in values] == [
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("name", "keywords", "cause"),
    [("hermes", {"not": {"const": {}}}, "not"), ("qwen", {"minProperties": 1}, "at its top level")],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused(name, keywords, cause):
    with pytest.raises(mcsd.InputError, match=f"the tool f: .*{cause}"):
        chatbot(name).tasks(tools=[tool("f", {"a": TEXT}, strict=True, **keywords)])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": [1]}}\n</tool_call>'),
        (
            "qwen",
            "<tool_call>\n<function=f>\n<parameter=a>\n[1]\n</parameter>\n</function>\n</tool_call>",
        ),
        ("gemma", "<|tool_call>call:f{a:[1]}<tool_call|>"),
    ],
)
def test_a_forced_tool_that_is_not_strict_is_held_to_what_can_be_enforced(name, call):
    properties = {
        "a": {"type": "array", "uniqueItems": True},
        "b": {"type": "string", "pattern": "^(?!x)\\b"},
    }
    settings = {"tools": [tool("f", properties, required=["a"])], "tool_choice": "required"}
    assert chatbot(name).answer(call, **settings).tool_calls == [mcsd.ToolCall("f", {"a": [1]})]
    assert not chatbot(name).allows(call.replace("[1]", "1"), **settings)


@pytest.mark.parametrize("special", [True, False])
def test_no_call_of_a_strict_tool_escapes_its_grammar(special):
    bot = chatbot("qwen", special)
    tools = [tool("f", {"a": {"const": 1}}, strict=True)]
    good = "<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    bad = good.replace("1", "2")
    for lead in ("Ok. <tool_call>\n", "Ok. ", "<think>hm</think>\n\n<tool_call>\n"):
        assert bot.answer(lead + good, tools=tools).tool_calls == [mcsd.ToolCall("f", {"a": 1})]
        assert bot.answer(lead + bad, tools=tools).tool_calls == []
    assert bot.answer(f"<think><tool_call>{bad}</think>Hi", tools=tools).tool_calls == []
    spelt = json.dumps([re.sub("\n|</tool_call>", "", bad)])
    assert parts(bot.answer(spelt, tools=tools, **SCHEMA)) == ("", spelt, [])


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "no markup"])
def test_a_model_with_a_strict_tool_may_still_answer(name):
    text = f"{FINAL if name == 'channels' else ''}a < b"
    answer = chatbot(name, False).answer(text, tools=[tool("f", {}, strict=True)])
    assert (answer.content, answer.finish_reason.name) == ("a < b", "EOS")


@pytest.mark.parametrize("text", ["a </b>", "None of them"])
def test_a_long_bound_on_a_string_does_not_exhaust_the_parser(text):
    schema = {"type": ["string", "array", "null"], "maxLength": 100_000}
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    answer = chatbot("qwen").answer(call, tools=[tool("f", {"a": schema}, strict=True)])
    assert answer.tool_calls == [mcsd.ToolCall("f", {"a": text})]


def test_a_forced_call_has_no_argument_that_its_tool_does_not_name():
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "x", "b": 1}}\n</tool_call>'
    tools = [tool("f", {"a": TEXT}), tool("f", {"a": TEXT}, additionalProperties=True)]
    assert [
        chatbot("hermes").allows(call, tools=[each], tool_choice="required") for each in tools
    ] == [False, True]
