import dataclasses

import numpy as np
import pytest

import mcsd_jax as mcsd
from mcsd_jax.text.chat import Chat
from tests import tiny

HI = {"role": "user", "content": "hi"}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]


@pytest.fixture(scope="module")
def chat():
    return tiny.reciting([], tiny.byte_fallback_tokenizer())


def theirs(pipeline, messages, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options, **options}
    return pipeline.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def test_options_give_the_tokens_of_apply_chat_template(chat):
    begun = [HI, {"role": "assistant", "content": '{"colour": "'}]
    found = [
        (chat.encode("hi"), theirs(chat, [HI])),
        (chat.encode([HI], tools=TOOLS), theirs(chat, [HI], tools=TOOLS)),
        (
            chat.encode([HI], chat_template_kwargs={"enable_thinking": False}),
            theirs(chat, [HI], enable_thinking=False),
        ),
        (
            chat.encode(begun, continue_final_message=True),
            theirs(chat, begun, continue_final_message=True),
        ),
        (chat.prepare(begun, tree="none").task(0).tokens, theirs(chat, begun)),
    ]
    assert all(ours == expected and ours.count(1) == 1 for ours, expected in found)
    assert len({tuple(ours) for ours, _ in found}) == len(found)


def test_option_that_the_template_never_reads_is_named(chat):
    with pytest.warns(UserWarning, match="never reads enable_thinkng"):
        chat.encode("hi", chat_template_kwargs={"enable_thinkng": False})


def test_messages_as_clients_write_them(chat):
    @dataclasses.dataclass
    class Message:
        role: str
        content: str

    def with_call(arguments, **fields):
        calls = [
            {"id": "1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        ]
        return [
            HI,
            {"role": "assistant", "tool_calls": calls, **fields},
            {"role": "tool", "content": ""},
        ]

    for fields in ({}, {"content": None}):
        assert chat.encode(with_call('{"city": "Oslo"}', **fields)) == theirs(
            chat, with_call({"city": "Oslo"}, content="")
        )
    in_parts = {"role": "user", "content": [{"type": "text", "text": "hi"}]}
    assert chat.encode([in_parts]) == chat.encode([Message(**HI)]) == theirs(chat, [HI])
    with pytest.raises(ValueError, match="such as an image"):
        chat.encode([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


def test_template_that_reads_parts_gets_them_as_they_are():
    template = "{% for m in messages %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endfor %}"
    pipeline = tiny.reciting([], tiny.byte_fallback_tokenizer(template))
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert pipeline.encode(messages) == theirs(pipeline, messages)


def test_rendered_text_is_not_wrapped_again_and_gets_no_second_first_token(chat):
    messages = [{"role": "system", "content": "ok"}, HI]
    rendered = theirs(chat, messages, tokenize=False)
    assert chat.encode(rendered) == chat.encode(rendered, chat=False) == theirs(chat, messages)
    assert chat.encode("<s>ok", chat=False) == chat.encode("ok", chat=False)
    about_html = {"role": "user", "content": "<s> strikes text through"}
    assert chat.encode(about_html["content"]) == theirs(chat, [about_html])


def test_one_prompt_in_any_form_is_one_prompt(pipeline):
    tokens = pipeline.encode("hi")
    for prompt in ("hi", HI, [HI], iter([HI]), tokens, np.array(tokens)):
        assert [task.tokens for task in pipeline.prepare(prompt).tasks] == [tokens]
    for prompts in ([tokens, "hi"], np.array([tokens] * 2), np.array(["hi"] * 2), [[HI], [HI]]):
        assert [task.tokens for task in pipeline.prepare(prompts).tasks] == [tokens] * 2
    answers = [pipeline.generate(prompt, seed=0) for prompt in ("hi", HI, np.array(tokens))]
    assert all(isinstance(each, mcsd.Answer) and each.text == answers[0].text for each in answers)


@pytest.mark.parametrize(
    "written", ["{{ call.function.arguments | tojson }}", "{{ '' + call.function.arguments }}"]
)
def test_a_calls_arguments_as_json_are_quoted_once(written):
    tokenizer = tiny.byte_fallback_tokenizer(
        "{% for m in messages %}{% for call in m.tool_calls %}"
        + written
        + "{% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    tokens = Chat(tokenizer).encode([{"role": "assistant", "content": "", "tool_calls": [call]}])
    assert tokenizer.decode(tokens) == '{"city": "Oslo"}'
