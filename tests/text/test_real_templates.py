"""The round trip through published chat templates, which are not part of this repository.

Set `MCSD_TEST_TEMPLATES` to llama.cpp's folder `models/templates`.
"""

import os
import pathlib
import re

import pytest

import mcsd_jax as mcsd
from mcsd_jax.text.round_trip import tool_support
from mcsd_jax.text.template import template_of
from tests.chats import HI, Chatbot, called, tool

FOLDER = os.environ.get("MCSD_TEST_TEMPLATES")
PATHS = sorted(pathlib.Path(FOLDER).glob("*.jinja")) if FOLDER else []
pytestmark = pytest.mark.skipif(
    not FOLDER, reason="MCSD_TEST_TEMPLATES names no folder of templates"
)

# The templates of our families must pass. Any other must pass or be refused.
OURS = re.compile(
    "Bielik|GLM-4|GigaChat3[.]1|SmolLM3|MiMo-VL|[mM]istral|Hermes|Qwen-Q|Qwen3-Coder|Qwen3.5|DeepSeek-(R1|V3.1)|deepseek-r1"
    "|google-gemma|meta-llama|Phi-3|gpt-oss|llm-jp|functionary-medium-v3.1|MiniCPM5"
)
PROPERTIES = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "hours": {"type": "array", "items": {"type": "integer"}},
    "place": {"type": "object", "properties": {"name": {"type": "string"}}},
    "rain": {"type": "number"},
}
TOOLS = [tool("sky", PROPERTIES, required=["city"])]
CALL = mcsd.ToolCall(
    "sky",
    {"city": 'Tromsø "N"\n<b>', "code": "2", "hours": [6, 18], "place": {"name": "x"}, "rain": 0.5},
)
SIMPLE_CALL = mcsd.ToolCall("sky", {"city": "Bergen", "hours": [1]})
THOUGHT = "Look it up."


@pytest.mark.parametrize("special", [True, False], ids=["special", "plain"])
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.stem)
def test_what_a_published_template_writes_is_read_back(path, special):
    bot = Chatbot(path.read_text(encoding="utf-8"), special=special)
    support = tool_support(template_of(bot.tokenizer))
    forced = {"tools": TOOLS, "tool_choice": "required"}
    if not OURS.search(path.stem) and (support.fault or not support.has_markup):
        with pytest.raises(mcsd.InputError, match="no known way to call tools"):
            bot.tasks(tools=TOOLS)
        pytest.skip(f"not one of our families, and refused: {support.fault or 'it has no markup'}")

    # The calls, the thinking and the results reach the next prompt.
    history = [
        HI,
        *called(CALL, reasoning_content=THOUGHT),
        *called(SIMPLE_CALL, CALL, content="Also:"),
    ]
    history += called(SIMPLE_CALL)
    prompt = bot.prompt([{"role": "developer", "content": "Be brief."}, *history], **forced)
    assert "Be brief." in prompt and "rain" in prompt.partition("Troms")[0]
    assert (prompt.count("Bergen"), prompt.count("result of call_")) == (2, 4) and prompt.count(
        "Troms"
    ) == 2
    thinking = template_of(bot.tokenizer).thinking
    drops_thinking = re.search(
        "QwQ|DeepSeek-R1|DeepSeek-V3.1|deepseek-r1|llm-jp", path.stem
    ) or not OURS.search(path.stem)
    assert THOUGHT in prompt or thinking is None or drops_thinking

    # The first call, as the template wrote it, is read back after the model's thinking.
    written = prompt.partition("result of call_0")[0]
    written = written[
        written.rindex(support.markup.opener or '{"name"', 0, written.index("Troms")) :
    ]
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    start = bot.tokenizer.decode(bot.tasks(**forced, **options)[0].tokens).rstrip()
    lead = ""
    if thinking and not start.endswith(thinking.closer):
        lead = (
            ("" if start.endswith(thinking.opener) else thinking.opener)
            + THOUGHT
            + thinking.closer
            + thinking.bridge
        )
    if support.has_markup:
        answer = bot.answer(lead + written, tools=TOOLS, **options)
        assert (answer.thinking, answer.tool_calls) == (THOUGHT if lead else "", [CALL])

    # A forced call has the template's own form, up to its id.
    own = support.markup.write([SIMPLE_CALL])
    assert re.search(re.escape(own).replace("a1b2c3d4e", r"\w{9}"), prompt) or not OURS.search(
        path.stem
    )
    answer = bot.answer(lead + own, **forced, **options)
    assert (answer.finish_reason.name, answer.content, answer.tool_calls) == (
        "EOS",
        "",
        [SIMPLE_CALL],
    )
