"""A model that thinks, and then greets or calls a tool, so that a test knows its answers."""

import itertools

import numpy as np

import mcsd_jax as mcsd
from tests import chats, tiny

THINKING = "Let me see."
GREETING = "Hello, world."
_CALL = '\n{"name": "sky", "arguments": {"days": 1}}\n'
_GREETS = [":", "<think>", "Let me", " see.", "</think>", "Hello,", " world.", "<end>"]
_CALLS = ["<tool_call>", _CALL, "</tool_call>", "<end>"]
_TEMPLATE = (
    "{{ tone }}"
    + chats.TEMPLATES["hermes"]
    + "assistant:{{ '<think></think>' if enable_thinking is false }}"
)


def tokenizer():
    made = tiny.tokenizer()
    made.add_tokens([*_GREETS[1:-1], *_CALLS[:-1]])
    made.chat_template = _TEMPLATE
    return made


def pipeline():
    """After its thinking, the second choice is a call. Any other token is unlikely, but a grammar can force it."""
    made = tokenizer()
    token = made.convert_tokens_to_ids
    table = np.full((len(made), len(made)), 1e-6)
    table[:, token("<end>")] = 1e-3
    for before, after in [*itertools.pairwise(_GREETS), *itertools.pairwise(_CALLS)]:
        table[token(before), token(after)] = 1
    table[token("</think>"), token("<tool_call>")] = 0.5
    return mcsd.Pipeline(tiny.Bigram.of(table / table.sum(axis=1, keepdims=True)), None, made)


def preferring_a_call():
    """Returns the `logit_bias` under which the model chooses the call."""
    return {str(tokenizer().convert_tokens_to_ids("<tool_call>")): 2}
