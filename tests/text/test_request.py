"""Each setting is declared once, in `Request`, and every way of giving it follows from that."""

import json

import pytest

from mcsd_jax.cli import generate, request_flags
from mcsd_jax.cli.config import Parser
from mcsd_jax.serve.bodies import ChatBody, TextBody, parse_body
from mcsd_jax.serve.errors import ApiError
from mcsd_jax.serve.response_body import ResponseBody
from mcsd_jax.system.errors import InputError
from mcsd_jax.text import setting_types as types
from mcsd_jax.text.request import SETTINGS, Request
from mcsd_jax.text.row_settings import settings_of
from tests.chats import HI, chatbot

NUMBERS = [name for name, setting in SETTINGS.items() if isinstance(setting.type, types.Number)]
EXAMPLES = {
    types.Text: "a",
    types.Texts: ["a", "b"],
    types.Json: {"type": "object"},
    types.JsonList: [{"name": "add"}],
    types.TokenNumbers: {13: -5.0},
}


def example(name):
    """Returns a valid value that is not the default."""
    setting = SETTINGS[name]
    if isinstance(setting.type, types.Number):
        return next(value for value in (2, 1, 0.5, 100) if setting.type.range.holds(value))
    if isinstance(setting.type, types.Switch):
        return not setting.default
    return EXAMPLES[type(setting.type)]


def from_flag(name, value):
    parser = Parser()
    generate.add_arguments(parser)
    words = [value if isinstance(value, str) else json.dumps(value)]
    if isinstance(SETTINGS[name].type, types.Switch):
        words = []
    elif isinstance(SETTINGS[name].type, types.Texts):
        words = value
    return request_flags.given(parser.parse_args([request_flags.flag_of(name), *words]))[name]


def from_bodies(name, value):
    """Returns the settings that each of the three endpoints reads from this field."""

    def parsed(kind, **fields):
        return parse_body(kind, json.dumps({name: value, **fields}).encode())

    chat = parsed(ChatBody, messages=[HI])
    response = parsed(ResponseBody, input="a").as_chat()
    return [body.settings() for body in (chat, parsed(TextBody, prompt="a"), response)]


def task_of(**settings):
    return chatbot("hermes").resolver.task(Request("a", **settings))


def having(attribute):
    return [name for name, setting in SETTINGS.items() if getattr(setting, attribute)]


@pytest.mark.parametrize("name", having("has_flag"))
def test_a_setting_has_its_flag(name, tmp_path):
    given = example(name)
    if SETTINGS[name].type == types.Text(flag_names_file=True):
        given = str(tmp_path / "file")
        (tmp_path / "file").write_text(example(name))
    # A flag leaves token ids as JSON's text keys, which Python takes too.
    assert from_flag(name, given) == json.loads(json.dumps(example(name)))


@pytest.mark.parametrize("name", having("has_column"))
def test_a_setting_has_its_column_under_each_name(name):
    value = example(name)
    as_text = value if isinstance(value, str) else json.dumps(value)
    for column in (name, *SETTINGS[name].other_names):
        assert settings_of({column: value}) == settings_of({column: as_text}) == {name: value}


@pytest.mark.parametrize("name", having("has_server_field"))
def test_a_setting_has_its_field_in_every_endpoint_under_each_name(name):
    for field in (name, *SETTINGS[name].other_names):
        assert [each[name] for each in from_bodies(field, example(name))] == [example(name)] * 3


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_reaches_the_task_and_the_results_file(name):
    task = task_of(**{name: example(name)})
    assert getattr(task.request, name) == example(name)
    assert task.reported.get(name) == (example(name) if SETTINGS[name].is_recorded else None)


def test_settings_that_are_left_out_are_recorded_as_every_release_has_recorded_them():
    assert list(task_of().reported) == [
        "max_new_tokens",
        "temperature",
        "top_k",
        "top_p",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
    ]


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_outside_its_range_is_refused_everywhere(name):
    setting = SETTINGS[name]
    valid = setting.type.range
    for value in (valid.min - 2, valid.max + 2):
        if abs(value) == float("inf") and valid.is_whole:
            continue
        with pytest.raises(InputError, match=name):
            task_of(**{name: value})
        if setting.has_flag:
            with pytest.raises(InputError, match=name.replace("_", "-")):
                from_flag(name, value)
        if setting.has_column:
            with pytest.raises(InputError, match=name):
                settings_of({name: value})
        if (
            setting.has_server_field and name != "seed"
        ):  # OpenAI's clients may send a negative seed.
            with pytest.raises(ApiError, match=f"{name}|not valid JSON"):
                from_bodies(name, value)


@pytest.mark.parametrize("name", ["temperature", "repetition_penalty", "frequency_penalty"])
def test_the_server_and_the_flags_take_what_python_takes(name):
    assert task_of(**{name: 200}).reported[name] == from_flag(name, 200) == 200
    assert [each[name] for each in from_bodies(name, 200)] == [200] * 3
