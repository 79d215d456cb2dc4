import pytest

import mcsd_jax as mcsd
from mcsd_jax.text.call_grammar import call_grammar
from mcsd_jax.text.chat import Chat
from mcsd_jax.text.grammars import GrammarCompiler
from mcsd_jax.text.markup import call_markup
from mcsd_jax.text.reply import Reply, ReplyParser
from mcsd_jax.text.transcript import Spelling, Transcript
from tests import tiny

PARAMETERS = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": PARAMETERS}}]
CALL, JSON = mcsd.ToolCall("sky", {"city": "5", "days": 2}), '{"city": "5", "days": 2}'
NAMED = f'{{"name": "sky", "arguments": {JSON}}}'
HERMES, GEMMA = "<think> </think> <tool_call> </tool_call>", '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>'
TAGS = "<function=sky>\n<parameter=city>\n5\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
CLOSER_INSIDE = mcsd.ToolCall("sky", {"city": "</tool_call>"})

CASES = {
    "no markers": (HERMES, " a < b <tool \n", Reply(content=" a < b <tool \n")),
    "thinking": (HERMES, "<think>\nhm </ so\n</think>\n\nYes ", Reply("hm </ so", "Yes ")),
    "thinking cut short": (HERMES, "<think>\nhm", Reply("hm")),
    "json calls": (HERMES, "Ok.\n" + f"<tool_call>\n{NAMED}\n</tool_call>\n" * 2, Reply("", "Ok.", [CALL] * 2)),
    "a list": (HERMES, f"<tool_call>[{NAMED}]</tool_call>", Reply(tool_calls=[CALL])),
    "tags": (HERMES, f"<tool_call>\n{TAGS}\n</tool_call>", Reply(tool_calls=[CALL])),
    "closer in a string": (
        HERMES,
        '<tool_call>{"name": "sky", "arguments": {"city": "</tool_call>"}}</tool_call>',
        Reply(tool_calls=[CLOSER_INSIDE]),
    ),
    "call cut short": (HERMES, '<tool_call>{"name": "s', Reply(content='<tool_call>{"name": "s')),
    "unknown tool": (HERMES, unknown := '<tool_call>{"name": "x", "arguments": {}}</tool_call>', Reply("", unknown)),
    "gemma": (
        GEMMA,
        '<|channel>thought\nhm<channel|><|tool_call>call:sky{city:<|"|>5<|"|>,days:2}<tool_call|>',
        Reply("hm", "", [CALL]),
    ),
    "mistral": ("[TOOL_CALLS]", f"[TOOL_CALLS] [{NAMED}, {NAMED}]", Reply(tool_calls=[CALL] * 2)),
    "newer mistral": ("[TOOL_CALLS] [ARGS]", f"[TOOL_CALLS]sky[ARGS]{JSON}" * 2, Reply(tool_calls=[CALL] * 2)),
    "llama": ("ipython", f'{{"name": "sky", "parameters": {JSON}}}', Reply(tool_calls=[CALL])),
    "llama's other json": ("ipython", JSON, Reply(content=JSON)),
}


def marked_tokenizer(markers, special):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(markers.split() if special else [], special_tokens=True)
    tokenizer.chat_template = f"{{# tools {markers.replace('<|channel>', '<|channel>thought')} #}}"
    return tokenizer


def parsed(tokenizer, prompt, text, step):
    prompt, tokens, spelling = tokenizer.encode(prompt), tokenizer.encode(text), Spelling(tokenizer)
    transcript, parser = Transcript(spelling, prompt), ReplyParser(Chat(tokenizer, tools=TOOLS), prompt, spelling)
    for count, token in enumerate(tokens, 1):
        transcript.add(token)
        if count % step == 0 or count == len(tokens):
            parser.read(transcript.take(), tokens, count=count, ended=count == len(tokens))
    return parser.whole


@pytest.mark.parametrize("case", CASES)
def test_each_markup_gives_the_same_parts_however_the_text_is_cut(case):
    markers, text, expected = CASES[case]
    for special in (False, True):
        tokenizer = marked_tokenizer(markers, special)
        assert [parsed(tokenizer, "hi", text, step) for step in (1, 3, 1000)] == [expected] * 3


@pytest.mark.parametrize("markers", [HERMES, GEMMA, "[TOOL_CALLS]", "[TOOL_CALLS] [ARGS]", "ipython"])
@pytest.mark.parametrize("special", [False, True])
def test_a_forced_call_follows_its_schema_and_is_parsed(markers, special):
    tokenizer = marked_tokenizer(markers, special)
    markup, compiler = call_markup(tokenizer.chat_template), GrammarCompiler(tokenizer, len(tokenizer), (257,))
    good = markup.opener + markup.head.replace("NAME", "sky") + JSON + markup.tail + markup.closer
    bad = good.replace("2", '"2"'), good.replace("sky", "sea")

    def allowed(text, required):
        grammar = call_grammar(tokenizer, markup, {"sky": PARAMETERS}, required=required, several=True)
        matcher = compiler.compile({"grammar": grammar}, (257,)).matcher
        return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()

    assert [allowed(text, True) for text in (good, "Hi", *bad)] == [True, False, False, False]
    assert [allowed(text, False) for text in (good, "Hi", *bad)] == [True, True, False, False]
    assert parsed(tokenizer, "hi", good, 1) == Reply(tool_calls=[CALL])


def test_thinking_may_begin_in_the_prompt():
    tokenizer = marked_tokenizer(HERMES, True)
    assert parsed(tokenizer, "hi<think>\n", "hm</think>\nYes", 1) == Reply("hm", "Yes")
    assert parsed(tokenizer, "hi<think>\n</think>\n", "Yes", 1) == Reply("", "Yes")


def test_answer_has_its_parts():
    tokenizer = marked_tokenizer(HERMES, True)
    tokenizer.add_tokens([NAMED])
    tokenizer.chat_template += "?"
    pipe = tiny.reciting(tokenizer.encode(f"?<think>h</think>y<tool_call>{NAMED}</tool_call><end>"), tokenizer)
    answer = pipe.generate("hi", tools=TOOLS, tree="none")
    assert (answer.thinking, answer.content, answer.tool_calls) == ("h", "y", [CALL])
    assert answer.to_dict()["tool_calls"] == [{"name": "sky", "arguments": CALL.arguments}]
