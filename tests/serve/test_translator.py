"""From a request's body to tasks. Nothing here decodes."""

import json

import pytest

import mcsd_jax as mcsd
from mcsd_jax.engine.resolver import Resolver
from mcsd_jax.serve.bodies import ChatBody, TextBody, parse_body
from mcsd_jax.serve.translator import Translator
from tests import tiny

CONTEXT = 500
HI = {"role": "user", "content": "hi"}


def resolver(tokenizer=None):
    tokenizer = tokenizer or tiny.tokenizer()
    return Resolver(tiny.reciting([], tokenizer).target, tokenizer)


def tasks(tokenizer=None, **fields):
    body = parse_body(TextBody if "prompt" in fields else ChatBody, json.dumps(fields).encode())
    return Translator(resolver(tokenizer), CONTEXT).work(body).tasks


def test_a_bodys_constraint_is_compiled_once_for_all_its_prompts():
    made = tasks(prompt=["a", "b", "c"], regex="a+", n=2)
    assert len(made) == 6
    assert len({id(task.settings.grammar) for task in made}) == 1


def test_the_prompt_cache_key_reaches_the_task_and_no_report():
    [task] = tasks(messages=[HI], prompt_cache_key="tenant")
    assert task.settings.prompt_cache_key == "tenant"
    assert "tenant" not in str(task.settings.reported)


@pytest.mark.parametrize("length", [CONTEXT, 700, 10**5])
def test_a_long_prompt_is_refused_in_the_words_that_clients_look_for(length):
    with pytest.raises(mcsd.InputError, match="prompt is too long"):
        tasks(prompt="a" * length)
