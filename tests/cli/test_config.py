"""A config gives a flag exactly the text that it holds, or is refused."""

import contextlib
import json
import random

import pytest
import yaml

from mcsd_jax.cli import generate
from mcsd_jax.cli.config import Parser, parse_with_config
from mcsd_jax.system.errors import InputError


def parsed(path, text):
    path.write_text(text)
    generate.add_arguments(parser := Parser())
    return parse_with_config(parser, ["--config", str(path)])


@pytest.mark.parametrize(
    "config",
    [
        "stop: END ###",
        "stop:\n- Step #1",
        "template: Q {prompt} ### Answer:",
        "system: You are our #1 helper",
        "field: column #2",
        "stop: &END",
        "system: !important Be brief",
    ],
)
def test_text_that_yaml_would_cut_is_refused(tmp_path, config):
    with pytest.raises(InputError, match=r"c\.yaml.*line \d.*quote it"):
        parsed(tmp_path / "c.yaml", config)


def test_quoted_text_and_real_comments_are_read(tmp_path):
    arguments = parsed(
        tmp_path / "c.yaml",
        "stop: 'END ###' #why\nsystem: Use C#  # a comment\nseed: 1 #why\ntemplate:",
    )
    assert (arguments.stop, arguments.system, arguments.seed, arguments.template) == (
        ["END ###"],
        "Use C#",
        1,
        None,
    )
    assert parsed(tmp_path / "c.yaml", "system: '--'").system == "--"


@pytest.mark.parametrize(("name", "dump"), [("c.yaml", yaml.safe_dump), ("c.json", json.dumps)])
def test_hostile_text_is_read_back_exactly_and_a_damaged_config_never_crashes(tmp_path, name, dump):
    draw, pieces = random.Random(0), [*"a é😀#:-,!&*'\"\\[]{}\t\n\x85", "null", "no", "0x2", "--"]
    for _ in range(100):
        first, second, system = (
            "".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(3)
        )
        text = dump(
            {"stop": [first, second], "system": system, "chat-template-kwargs": {"n": [1, first]}}
        )
        arguments = parsed(tmp_path / name, text)
        assert (arguments.stop, arguments.system) == ([first, second], system)
        assert arguments.chat_template_kwargs == {"n": [1, first]}
        at = draw.randrange(len(text))
        with contextlib.suppress(InputError):
            parsed(
                tmp_path / name, text[:at] + draw.choice(pieces) + text[at + draw.randrange(3) :]
            )
