import argparse
import errno
import json
import shutil
import subprocess
import sys

import pytest

from mcsd_jax.cli import generate
from mcsd_jax.cli.config import Parser, parse_with_config
from mcsd_jax.decode.plan import parse_plans
from mcsd_jax.text.terminal import printable
from tests import tiny


@pytest.fixture
def command(folders, mcsd_command):
    models = "--target-model", folders[0], "--draft-model", folders[1], "--dtype", "float32"
    return lambda *arguments: mcsd_command(
        "generate", *models, "--max-new-tokens", 6, "--batch-size", 1, *arguments
    )


def parsed(*arguments) -> argparse.Namespace:
    generate.add_arguments(parser := Parser())
    return parse_with_config(parser, [str(argument) for argument in arguments])


def test_text_goes_to_stdout_and_figures_to_stderr(command, pipeline):
    status, out, errors = command("Hello", "--run-baseline")
    assert (status, out) == (0, printable(pipeline.generate("Hello", max_new_tokens=6).text) + "\n")
    assert "tokens per call" in errors and "speed-up" in errors


def test_json_has_one_object_per_prompt_in_order(command, pipeline, tmp_path):
    (tmp_path / "more.txt").write_text("Three\n")
    _, out, _ = command(
        "One",
        "--json",
        "Two",
        "--prompts",
        tmp_path / "more.txt",
        "--seed",
        3,
        "--temperature",
        0.8,
    )
    answers = pipeline.generate(
        ["One", "Two", "Three"], max_new_tokens=6, seed=3, temperature=0.8, batch_size=1
    )
    for row, answer in zip(map(json.loads, out.splitlines()), answers, strict=True):
        assert (row["prompt"], row["text"], row["tokens"]) == (
            answer.prompt,
            answer.text,
            answer.tokens,
        )
        assert (row["finish_reason"], row["rounds"]) == (
            answer.finish_reason.name.lower(),
            answer.stats.rounds,
        )
        assert row["settings"]["temperature"] == 0.8


@pytest.mark.parametrize("cut", [0, 5, -1, -40])
def test_interrupted_run_resumes_without_losing_or_repeating_a_row(command, tmp_path, cut):
    out, arguments = (
        tmp_path / "out.jsonl",
        ("One", "Two", "Three", "--temperature", 1, "--samples", 2),
    )
    arguments += ("--no-adaptive",)  # An adaptive plan's counts of rounds depend on the other rows.
    command(*arguments, "--out", out)
    whole = out.read_bytes()
    out.write_bytes(whole[: whole.rindex(b'{"prompt": "Three"') + cut])
    assert command(*arguments, "--out", out)[0] == 0
    assert out.read_bytes() == whole
    places = [(row["index"], row["sample"]) for row in map(json.loads, whole.splitlines())]
    assert places == [(index, sample) for index in range(3) for sample in range(2)]


def test_resumed_run_knows_its_models_by_their_weights(command, folders, tmp_path):
    out, moved = tmp_path / "out.jsonl", shutil.copytree(folders[0], tmp_path / "moved")
    command("One", "--out", out)
    assert command("One", "Two", "--out", out, "--target-model", moved)[0] == 0
    shutil.copytree(folders[1], moved, dirs_exist_ok=True)
    status, _, errors = command("One", "Two", "Three", "--out", out, "--target-model", moved)
    assert (status, "differs in target weights" in errors, len(out.read_text().splitlines())) == (
        2,
        True,
        2,
    )


def test_resumed_run_keeps_its_automatic_plan(command, tmp_path, monkeypatch):
    command("One", "--out", tmp_path / "out.jsonl")
    monkeypatch.setattr(
        "mcsd_jax.planning.measure.measure", lambda *_: tiny.measurement(acceptance=0.0)
    )
    command("One", "Two", "--out", tmp_path / "out.jsonl")
    first, second = (
        json.loads(line)["plan"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    )
    assert first == second and first["tree"]


def test_resumed_run_keeps_the_dtype_that_auto_once_chose(command, tmp_path):
    out = tmp_path / "out.jsonl"
    command("One", "--out", out, "--tree", "none", "--dtype", "bfloat16")
    assert command("One", "Two", "--out", out, "--dtype", "auto")[0] == 0
    assert [json.loads(row)["settings"]["dtype"] for row in out.read_text().splitlines()] == [
        "bfloat16"
    ] * 2
    assert "differs in dtype" in command("One", "Two", "--out", out)[2]


def test_full_disk_names_the_file_and_keeps_earlier_rows(command, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    out = tmp_path / "out.jsonl"
    command("One", "--out", out)
    before = out.read_bytes()
    monkeypatch.setattr("os.fsync", full)
    status, _, errors = command("One", "Two", "--out", out)
    assert (
        status == 2
        and errors.endswith(f"No space left on device: '{out}'\n")
        and out.read_bytes().startswith(before)
    )


def test_edited_results_are_resumed_or_refused_but_never_lost(command, tmp_path):
    out = tmp_path / "out.jsonl"
    command("One", "Two", "--out", out)
    rows = out.read_bytes().splitlines()
    out.write_bytes(b"\r".join(rows))
    assert (command("One", "Two", "Three", "--out", out)[0], out.read_bytes()) == (
        2,
        b"\r".join(rows),
    )
    out.write_bytes(b"\r\n\r\n".join([*rows, b""]))
    assert command("One", "Two", "Three", "--out", out)[0] == 0
    assert [json.loads(line)["prompt"] for line in out.read_text().splitlines() if line] == [
        "One",
        "Two",
        "Three",
    ]


def test_other_runs_output_is_never_overwritten(command, tmp_path):
    out, notes = tmp_path / "out.jsonl", tmp_path / "notes.txt"
    command("One", "--out", out)
    notes.write_text("my notes")
    before = out.read_bytes()
    for arguments, cause in [
        (("Two",), "prompt ('One' then, 'Two' now)"),
        (("One", "--temperature", 1), "temperature (0.0 then, 1.0 now)"),
        (("One", "--tree", "2"), "tree"),
        (("One", "--no-chat"), "prompt_tokens"),
    ]:
        status, _, errors = command(*arguments, "--out", out)
        assert status == 2 and f"differs in {cause}" in errors
    assert command("One", "--out", notes)[0] == 2
    assert (out.read_bytes(), notes.read_text()) == (before, "my notes")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--k-config", "4,2,2"], {"tree": "4,2,2", "verifier": "without_replacement"}),
        (["--replacement", "--k-config", "2"], {"verifier": "with_replacement"}),
        (["--replacement"], {"verifier": "with_replacement"}),
        (["--naive-sampling"], {"verifier": "naive_without_replacement"}),
        (["--naive-sampling", "--replacement"], {"verifier": "naive"}),
        (["--replacement", "--naive-sampling"], {"verifier": "naive"}),
        (["--sampling-type", "argmax"], {"temperature": 0}),
        (["--sampling-type", "sampling"], {"temperature": 1, "top_k": 0, "top_p": 1}),
        (["--datapath", "p.json"], {"chat": False}),
        (["--fp16", "--auto-model", "--disable-tqdm"], {"dtype": "float16", "progress": False}),
        (["--disable-tree-attn"], {"tree_attention": False}),
    ],
)
def test_flags_of_the_papers_code_keep_their_meaning(flags, expected):
    assert vars(parsed(*flags)).items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        (
            "a.yaml",
            b"k_config: [4, 2]\nsampling-type: sampling\ntop-k: 5\nno-chat: true\nprompts: [a, b]\nseed:\n",
        ),
        (
            "b.yaml",
            "Tree: 4,2\r\ntemperature: 1\r\ntop_k: 5\r\nno_chat: yes\r\nprompts:\r\n- a\r\n- b\r\n".encode(
                "utf-16"
            ),
        ),
        (
            "c.json",
            b'\xef\xbb\xbf{\n\t"version": 1, "tree": "4,2", "top-k": 5, "no-chat": true, "prompts": ["a", "b"]}',
        ),
    ],
)
def test_config_gives_settings_and_flags_win(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    arguments = parsed("--temperature", 0.5, "--config", tmp_path / name, "Hello")
    assert (arguments.tree, arguments.temperature, arguments.top_k, arguments.chat) == (
        "4,2",
        0.5,
        5,
        False,
    )
    assert ([path.name for path in arguments.prompts], arguments.prompt) == (["a", "b"], ["Hello"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("temprature: 1", "did you mean 'temperature'"),
        ("top-k: many", "top-k"),
        ("seed: 1\nseed: 2", "twice"),
        ("no-chat: maybe", "true or false"),
        ("version: 2", "upgrade"),
        ("- a list", "must map"),
        ("tree: [4", "not a valid config"),
        ("stop:\n- ###", "line 2.*quote it"),
        ("stop: ###", "quote it"),
        ("stop:\n- User:", "quote it"),
        ("stop: [null]", "quote it"),
        ("template: {prompt}", "quote it"),
        ('stop: "\\ud83d"', "not a valid config"),
    ],
)
def test_bad_config_names_the_file_and_cause(tmp_path, config, cause):
    (tmp_path / "bad.yaml").write_text(config)
    with pytest.raises(ValueError, match=f"bad.yaml.*{cause}"):
        parsed("--config", tmp_path / "bad.yaml")


def test_config_keeps_emoji_and_the_types_of_template_options(tmp_path):
    settings = {
        "stop": ["😀", "a\u2028b"],
        "chat-template-kwargs": {"enable_thinking": False, "n": 2},
    }
    for in_ascii in (True, False):
        (tmp_path / "c.json").write_text(json.dumps(settings, ensure_ascii=in_ascii))
        arguments = parsed("--config", tmp_path / "c.json")
        assert [arguments.stop, arguments.chat_template_kwargs] == list(settings.values())


@pytest.mark.slow
def test_rows_can_carry_log_probabilities_and_the_inputs_other_columns(command, pipeline, tmp_path):
    (prompts := tmp_path / "p.csv").write_text("ID,prompt\n007,One\n8,Two\n")
    flags = (
        "--prompts",
        prompts,
        "--out",
        tmp_path / "out.jsonl",
        "--keep-columns",
        "--top-logprobs",
        2,
        "--samples",
        2,
    )
    flags += "--temperature", 0
    rows = [json.loads(line) for line in command(*flags, "--json")[1].splitlines()]
    answer = pipeline.generate("One", max_new_tokens=6, top_logprobs=2)
    assert [row["columns"] for row in rows] == [{"ID": "007"}] * 2 + [{"ID": "8"}] * 2
    assert (rows[0]["logprobs"], [dict(top) for top in rows[0]["top_logprobs"]]) == (
        answer.logprobs,
        answer.top_logprobs,
    )
    assert "already has all 4" in command(*flags)[2]
    prompts.write_text("ID,prompt\n1,One\n8,Two\n")
    assert "differs in ID" in command(*flags)[2]


def test_closed_pipe_is_a_failure_only_if_a_file_is_left_short(command, tmp_path, monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr(generate, "print", closed, raising=False)
    monkeypatch.setattr("mcsd_jax.cli._drop_output", lambda: None)
    assert (
        command("One", "Two", "--json")[0],
        command("One", "Two", "--json", "--out", tmp_path / "f")[0],
    ) == (0, 141)


@pytest.mark.parametrize("error", [ValueError, TypeError])
def test_fault_of_ours_is_not_blamed_on_the_input(command, monkeypatch, error):
    def broken(*_, **__):
        raise error("shapes differ")

    monkeypatch.setattr("mcsd_jax.text.chat.Chat.tokenize", broken)
    status, _, errors = command("One")
    assert (status, "Traceback" in errors, "not in your input" in errors) == (1, True, True)


def test_list_flags_add_up_and_replace_the_configs(tmp_path):
    (config := tmp_path / "lists.yaml").write_text(
        "stop: ['---', '-->', '--', '# #']\nprompts: [a]\ntemplate: []"
    )
    arguments = parsed("--config", config, "--prompts", "b", "c", "--json", "--prompts", "d")
    assert (arguments.stop, arguments.template) == (["---", "-->", "--", "# #"], None)
    assert [path.name for path in arguments.prompts] == ["b", "c", "d"]
    assert parsed("--stop", "x", "--stop", "y", "--config", config).stop == ["x", "y"]


def test_flags_that_do_nothing_are_named(command):
    status, _, errors = command("One", "--limit", 1)
    assert status == 0 and "ignoring --limit without --prompts" in errors


def test_prompt_that_the_model_cannot_read_is_named_by_file_and_line(command, tmp_path):
    (tmp_path / "long.txt").write_text("One\n\n" + "x" * 700)
    status, _, errors = command("--prompts", tmp_path / "long.txt")
    assert status == 2 and "long.txt, line 3: the prompt has 708 tokens" in errors


def test_prompt_may_look_like_a_flag_after_two_dashes():
    assert parsed("--seed", 1, "--", "-x", "--json").prompt == ["-x", "--json"]


def test_a_rows_own_settings_win_over_the_flags_and_are_resumed(
    mcsd_command, folders, pipeline, tmp_path
):
    rows = [
        {"prompt": "One", "seed": 3, "max_tokens": 2},
        {"prompt": "Two"},
        {"prompt": "Three", "temperature": 0},
    ]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = (
        "--target-model",
        folders[0],
        "--temperature",
        1,
        "--max-new-tokens",
        6,
        "--out",
        tmp_path / "out.jsonl",
    )
    assert [
        mcsd_command("generate", "--prompts", path, *flags, *more)[0]
        for more in (["--limit", 2], [])
    ] == [0, 0]
    first, second, third = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (
        first["tokens"]
        == pipeline.generate("One", temperature=1, seed=3, max_new_tokens=2, tree="none").tokens
    )
    assert third["tokens"] == pipeline.generate("Three", max_new_tokens=6).tokens
    assert first["seed"] == 3 != second["seed"] == third["seed"] and len(second["tokens"]) == 6
    path.write_text(json.dumps({"prompt": "One", "top_p": 2}))
    status, _, errors = mcsd_command("generate", "--prompts", path, *flags[:2])
    assert status == 2 and "rows.jsonl, line 1" in errors and "top_p" in errors


@pytest.mark.parametrize("edit", [{"rope_theta": 500.0}, {"eos_token_id": [257, 5]}], ids=str)
def test_results_of_a_model_whose_config_was_edited_are_not_resumed(mcsd_command, tmp_path, edit):
    flags = (
        "--target-model",
        tiny.write_text_model(tmp_path / "model"),
        "--max-new-tokens",
        1,
        "--out",
        tmp_path / "out",
    )
    assert mcsd_command("generate", "One", *flags)[0] == 0
    tiny.write_text_model(tmp_path / "model", **edit)
    status, _, errors = mcsd_command("generate", "One", "Two", *flags)
    assert status == 2 and "differs in target identity" in errors


def test_shipped_configs_parse(pytestconfig):
    from mcsd_jax.cli import _COMMANDS

    paths = sorted((pytestconfig.rootpath / "configs").rglob("*.yaml"))
    for path in paths:
        spellings = path.name, f"{path.parent.name}-{path.name}"
        name = next(
            (name for name in _COMMANDS if any(each.startswith(name) for each in spellings)),
            "generate",
        )
        _COMMANDS[name].add_arguments(parser := Parser())
        arguments = parse_with_config(parser, ["--config", str(path)])
        assert arguments.target_model and all(map(parse_plans, getattr(arguments, "compare", [])))
    assert len(paths) >= 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "give a prompt"),
        (("--stop", "END", "Hi"), "put the prompt first"),
        (("Hi", "--out", "."), "name a file"),
        (("Hi", "--out", "answers.jsonl.gz"), "not compressed"),
        (("",), "empty"),
        (("x" * 700,), "context"),
        (("Hi", "--temperature", "nan"), "temperature"),
        (("Hi", "--tree", "100x100x100x100"), "limit"),
        (("Hi", "--samples", "10000000000"), "limit"),
        (("Hi", "--out", "gs://bucket/answers.jsonl"), "on this machine"),
        (("Hi", "--logit-bias", "{13: 1}"), "must be JSON"),
        (("Hi", "--verifier", "best"), "verifier"),
        (("Hi", "--max-new-tokens", "0"), "max-new-tokens"),
        (("Hi", "--mesh", "big"), "--mesh"),
        (("Hi", "--unknown"), "--unknown"),
        (("Hi", "--target-model", "./nowhere"), "no folder"),
        (("--prompts", "missing.txt"), "missing.txt"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(command, arguments, cause):
    status, out, errors = command(*arguments)
    assert (status, out, errors.count("\n")) == (2, "", 1) and cause in errors


def test_control_characters_are_shown_not_obeyed():
    assert printable("a\x1b[2J\r\x9b\u202eé\n\t") == "a\\x1b[2J\\r\\x9b\\u202eé\n\t"


def test_help_imports_nothing_slow():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mcsd_jax", "--help"],
        capture_output=True,
        text=True,
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "generate" in result.stdout and not imported & {"jax", "numpy", "transformers"}


@pytest.mark.parametrize("lost", [0, 1, 40])
def test_a_file_that_ends_in_nul_bytes_goes_on_from_its_last_whole_row(
    folders, mcsd_command, tmp_path, lost
):
    command = (
        "generate",
        "--target-model",
        folders[0],
        "One",
        "Two",
        "--max-new-tokens",
        2,
        "--out",
        tmp_path / "out",
    )
    assert "2 cut at --max-new-tokens" in mcsd_command(*command)[2]
    whole = (tmp_path / "out").read_bytes()
    (tmp_path / "out").write_bytes(whole[: len(whole) - lost] + bytes(100))
    assert mcsd_command(*command)[0] == 0
    rows = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
    assert [row["tokens"] for row in rows] == [
        json.loads(line)["tokens"] for line in whole.splitlines()
    ]


def test_a_row_that_is_too_long_is_named_and_can_be_left_out(folders, mcsd_command, tmp_path):
    (tmp_path / "p.txt").write_text(f"One\n{'x' * 700}\nTwo\n")
    command = (
        "generate",
        "--target-model",
        folders[0],
        "--prompts",
        tmp_path / "p.txt",
        "--max-new-tokens",
        2,
        "--json",
    )
    status, _, errors = mcsd_command(*command)
    assert status == 2 and "line 2" in errors and "--skip-long-prompts" in errors
    output = mcsd_command(*command, "--skip-long-prompts", "--system", "Hm")[1]
    expected = [
        [{"role": "system", "content": "Hm"}, {"role": "user", "content": text}]
        for text in ("One", "Two")
    ]
    assert [json.loads(line)["prompt"] for line in output.splitlines()] == expected
