"""Small chat templates, one for each markup, and a way to put any text through a request as if a model wrote it."""

# DeepSeek's tokens are spelt with a full-width bar.
# ruff: noqa: RUF001

import functools
import json
import re
import types

import jax
import numpy as np

import mcsd_jax as mcsd
from mcsd_jax.decode.result import RUNNING, Stats
from mcsd_jax.engine.generation import Generation
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.serve.bodies import ChatBody, TextBody, parse_body
from mcsd_jax.serve.translator import Translator
from mcsd_jax.text.transcript import Spelling
from tests import tiny

HI = {"role": "user", "content": "hi"}
CONTEXT = 30_000

_TOOLS = "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
_THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
_BARE = "{{ v if v is string else v | tojson }}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'


def template(
    call, *, before="", between="", after="", thinking="", tools=_TOOLS, check="", start=""
):
    """Returns a template that writes each call as `call`, in which `c` is the call and `f` its function."""
    calls = (
        "{% if m.tool_calls %}"
        + before
        + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
    ) + (
        "{{ '' if loop.last else " + json.dumps(between) + " }}{% endfor %}" + after + "{% endif %}"
    )
    turn = "<start>{{ m.role }}:" + thinking + "{{ m.content }}" + (calls if call else "") + "<end>"
    return tools + "{% for m in messages %}" + check + turn + "{% endfor %}<start>" + start


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for w in v %}{{ value(w) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_CHANNELS = (
    _TOOLS
    + "{% for m in messages %}"
    + refusing("m.tool_calls and m.thinking and m.content")
    + "{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}<|start|>assistant{# <|constrain|> <|return|> #}"
)
_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>", "tools": ""}

TEMPLATES = {
    "hermes": template(
        "<tool_call>\n" + _OBJECT + "}\n</tool_call>", between="\n", thinking=_THINK
    ),
    "qwen": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + (
            _EACH_ARGUMENT
            + "<parameter={{ k }}>\n"
            + _BARE
            + "\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        ),
        between="\n",
        thinking=_THINK,
    ),
    "glm": template(
        "<tool_call>{{ f.name }}\n"
        + (
            _EACH_ARGUMENT
            + "<arg_key>{{ k }}</arg_key>\n<arg_value>"
            + _BARE
            + "</arg_value>\n{% endfor %}"
        )
        + "</tool_call>",
        between="\n",
        thinking=_THINK,
    ),
    "gemma": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thinking="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}",
        tools=_GEMMA_VALUE + _TOOLS,
    ),
    "mistral": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral list": template(
        refusing("c.id | length != 9") + _OBJECT + ', "id": "{{ c.id }}"}',
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
    ),
    "llama": template(
        '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
        check=refusing("m.tool_calls and m.tool_calls | length > 1"),
    ),
    "deepseek": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ '' + f.arguments }}<｜tool▁call▁end｜>",
        **_DEEPSEEK,
    ),
    "deepseek fenced": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "olmo": template(
        "{{ f.name }}("
        + _EACH_ARGUMENT
        + "{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})",
        before="<function_calls>",
        between="\n",
        after="</function_calls>",
    ),
    "channels": _CHANNELS,
    # These two never read `tool_calls`. The first asks for calls in its instructions, and the second knows of none.
    "asks for calls": template(
        "", tools=_TOOLS + "{{ 'Use <tool_call> </tool_call> after <think> </think>.' if tools }}"
    ),
    "no markup": template("", tools="", check=refusing("m.role not in ('user', 'assistant')")),
}

_MARKERS = re.compile(
    r"<\|[^\s<>]+>|<[^\s<>]+\|>|<｜[^\s<>]+｜>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|arg_key|arg_value|function_calls)>"
)


class _Target(tiny.Bigram):
    context_length = CONTEXT


class Chatbot:
    """A model with a template, as the server would run it. Nothing is decoded.

    Args:
        special: whether each marker in the template is a special token. Otherwise it is spelt a byte at a time.
    """

    def __init__(self, source, *, special=True, tokenizer=None):
        self.tokenizer = tokenizer or tiny.tokenizer()
        if tokenizer is None:
            self.tokenizer.bos_token = "<start>"
            self.tokenizer.add_tokens(
                sorted(set(_MARKERS.findall(source))) * special, special_tokens=True
            )
        self.tokenizer.chat_template = source
        self.resolver = Resolver(_Target(np.zeros((len(self.tokenizer), 1))), self.tokenizer)
        self._translator = Translator(self.resolver, CONTEXT)
        self._spelling = Spelling(self.tokenizer)

    def tasks(self, **fields):
        fields = fields if "prompt" in fields else {"messages": [HI], **fields}
        body = parse_body(TextBody if "prompt" in fields else ChatBody, json.dumps(fields).encode())
        return self._translator.work(body).tasks

    def prompt(self, messages, **fields):
        """Returns the text of the server's prompt, which has to be that of a `Pipeline` too."""
        [task] = self.tasks(messages=messages, **fields)
        assert self.resolver.task(mcsd.Request(messages, **fields)).tokens == task.tokens
        return self.tokenizer.decode(task.tokens)

    def answer(self, text, **fields):
        """Returns the answer if the model writes `text`, or those tokens, and ends. Any stream has to add up to it."""
        [task] = self.tasks(**fields)
        tokens = (
            self.tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else text
        )
        tokens = [*tokens, task.eos_ids[0]]
        tokens = tokens[: 1 + min(tokens.index(end) for end in task.eos_ids if end in tokens)]
        answers = []
        for step in (1, len(tokens)):
            generation = Generation(0, task, mcsd.Plan(), self._spelling)
            updates = []
            while generation.finish_reason is None:
                start = len(generation.tokens)
                updates.append(_extended(generation, tokens[start : start + step]))
            answer = updates[-1].answer
            assert "".join(update.text for update in updates) == answer.text
            assert "".join(update.reply.thinking for update in updates) == answer.thinking
            assert "".join(update.reply.content for update in updates) == answer.content
            assert [
                call for update in updates for call in update.reply.tool_calls
            ] == answer.tool_calls
            answers.append(answer)
        assert parts(answers[0]) == parts(answers[1]) and answers[0].tokens == answers[1].tokens
        return answers[0]

    def allows(self, text, **fields):
        return self.answer(text, **fields).finish_reason is mcsd.FinishReason.EOS

    def random_answer(self, seed, favourites=(), most=400, **fields):
        """Returns an answer whose tokens are drawn from those allowed. It often begins one of the favourite texts."""
        [task] = self.tasks(**fields)
        generation = Generation(0, task, mcsd.Plan(), self._spelling)
        random = np.random.default_rng(seed)
        wanted = []
        while generation.finish_reason is None and len(generation.tokens) < most:
            words = generation.constraint.allowed(())
            allowed = np.flatnonzero(
                np.unpackbits(words.view(np.uint8), bitorder="little")[: len(self.tokenizer)]
            )
            if not wanted or wanted[0] not in allowed:
                texts = [
                    self.tokenizer.encode(text, add_special_tokens=False) for text in favourites
                ]
                texts = [tokens for tokens in texts if tokens[0] in allowed]
                wanted = (
                    texts[random.integers(len(texts))]
                    if texts and random.random() < 0.8
                    else [random.choice(allowed)]
                )
            _extended(generation, [int(wanted.pop(0))])
        return generation.answer()


@functools.cache
def chatbot(name, special=True):
    return Chatbot(TEMPLATES[name], special=special)


def parts(answer):
    return answer.thinking, answer.content, answer.tool_calls


def tool(name, properties, *, strict=False, **keywords):
    parameters = {"type": "object", "properties": properties, **keywords}
    return {
        "type": "function",
        "function": {
            "name": name,
            "parameters": parameters,
            **({"strict": True} if strict else {}),
        },
    }


def called(*calls, **fields):
    """Returns the assistant's message with these calls, and a result for each, as OpenAI's clients send them."""
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in calls]
    listed = [
        {"id": f"call_{number}", "type": "function", "function": each}
        for number, each in enumerate(functions)
    ]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"result of {call['id']}"}
        for call in listed
    ]
    return [{"role": "assistant", "content": None, "tool_calls": listed, **fields}, *results]


def _extended(generation, tokens):
    has_ended = tokens[-1] in generation.task.eos_ids
    result = types.SimpleNamespace(
        tokens=np.array([tokens]),
        lengths=[len(tokens)],
        finish_reason=[mcsd.FinishReason.EOS if has_ended else RUNNING],
        logprobs=np.zeros((1, len(tokens))),
        sampling_logprobs=np.zeros((1, len(tokens))),
        origins=np.full((1, len(tokens)), next(iter(mcsd.Origin))),
        top_logprobs=None,
        stats=jax.tree.map(lambda count: np.array([count]), Stats.zeros(0)),
    )
    generation.extend(result, 0)
    return generation.update()
