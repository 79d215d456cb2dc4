import io
import re

import pytest

import mcsd_jax as mcsd
from mcsd_jax.cli import options
from mcsd_jax.text.terminal import printable
from tests import scripted
from tests.scripted import GREETING, THINKING

ANSWER = {"role": "assistant", "content": GREETING, "thinking": THINKING}


class Keyboard(io.StringIO):
    """Typed lines, of which `^C` stands for that key."""

    def isatty(self):
        return True

    def readline(self):
        if (line := super().readline()) == "^C\n":
            raise KeyboardInterrupt
        return line


@pytest.fixture(scope="module")
def pipe():
    return scripted.pipeline()


@pytest.fixture
def chat(pipe, mcsd_command, monkeypatch):
    monkeypatch.setattr(options, "pipeline_of", lambda *_: pipe)
    pipe.prefix_cache.clear()

    def run(stdin, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin) if isinstance(stdin, str) else stdin)
        return mcsd_command("chat", "--tree", "none", *arguments)

    return run


@pytest.fixture
def tasks(monkeypatch):
    """The task of each turn."""
    added = []
    add_task = mcsd.Engine.add_task
    monkeypatch.setattr(
        mcsd.Engine, "add_task", lambda self, task: added.append(task) or add_task(self, task)
    )
    return added


@pytest.fixture
def interrupted_answer(monkeypatch):
    """Ctrl-C is pressed once, after the first word of an answer."""
    step = mcsd.Engine.step
    contents = []

    def interrupted_step(self):
        if contents[-1:] == ["Hello,"] and contents.count("Hello,") == 1:
            contents.append("^C")
            raise KeyboardInterrupt
        updates = step(self)
        contents.extend(update.reply.content for update in updates)
        return updates

    monkeypatch.setattr(mcsd.Engine, "step", interrupted_step)


def user(text):
    return {"role": "user", "content": text}


def test_each_piped_line_is_a_turn_that_reuses_the_earlier_ones(chat, tasks):
    status, out, errors = chat(
        "one\n\ntwo\\\nlines", "--system", "Be brief.", "--template", "Q: {prompt}"
    )
    assert (status, out) == (0, f"{GREETING}\n" * 2)
    assert errors.count(THINKING) == 2 and ">>>" not in errors
    system = {"role": "system", "content": "Be brief."}
    assert [(each["role"], each["content"]) for each in tasks[1].prompt] == [
        (each["role"], each["content"])
        for each in (system, user("Q: one"), ANSWER, user("Q: two\nlines"))
    ]
    assert int(re.findall(r"(\d+) prompt tokens reused", errors)[1]) > len(tasks[0].tokens)


def test_clear_forgets_the_turns_and_exit_leaves(chat, tasks):
    assert chat("one\n/clear\ntwo\n/exit\nthree\n")[0] == 0
    assert [task.prompt for task in tasks] == [[user("one")], [user("two")]]


def test_the_first_turn_is_the_pipelines_answer_and_a_later_one_draws_afresh(chat, pipe):
    settings = {
        "temperature": 50,
        "seed": 3,
        "max_new_tokens": 9,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    flags = "--temperature", 50, "--seed", 3, "--max-new-tokens", 9, "--chat-template-kwargs"
    _, out, errors = chat("one\n/clear\none\n", *flags, '{"enable_thinking": false}')
    expected = printable(pipe.generate("one", tree="none", **settings).content) + "\n"
    assert out.startswith(expected) and out != expected * 2
    assert "cut at --max-new-tokens" in errors


def test_ctrl_c_at_the_keyboard_ends_only_the_answer_or_the_line(chat, tasks, interrupted_answer):
    status, out, _ = chat(Keyboard("one\ndropped\\\n^C\ntwo\n"))
    assert (status, out) == (0, f"Hello,\n{GREETING}\n")
    assert [message["content"] for message in tasks[1].prompt] == ["one", "Hello,", "two"]


def test_ctrl_c_ends_a_script(chat, interrupted_answer):
    assert chat("one\ntwo\n")[:2] == (130, "Hello,\n")


def test_a_message_that_is_too_long_ends_a_script_but_not_a_conversation(chat, tasks):
    lines = "a" * 600 + "\ntwo\n"
    assert chat(lines)[:2] == (2, "")
    status, out, errors = chat(Keyboard(lines))
    assert (status, out, tasks[0].prompt) == (0, f"{GREETING}\n", [user("two")])
    assert "too long" in errors


def test_a_model_without_a_template_is_refused(chat, pipe, monkeypatch):
    monkeypatch.setattr(pipe.tokenizer, "chat_template", None)
    status, _, errors = chat("one\n")
    assert status == 2 and "has no chat template" in errors
