"""Real processes, killed at random points or run two at once: nothing is lost, and nothing is repeated."""

import json
import random
import subprocess
import sys

import filelock
import jax
import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import tiny

# Runs a command again and again, each time in a process that kills itself at the given one of its file operations
# in the folder. They are forked after the imports, and before JAX has threads.
KILLED = """
import itertools, json, os, signal, sys
import orbax.checkpoint, mcsd_jax.cli, mcsd_jax.lab.train.head, mcsd_jax.lab.train.loop, mcsd_jax.system.lazy
mcsd_jax.system.lazy.transformers().AutoTokenizer
mcsd_jax.lab.train.loop.SAVE_EVERY_SECONDS = 0
folder, *command = sys.argv[1:]
for line in sys.stdin:
    if not (child := os.fork()):
        count = itertools.count()
        def hook(event, arguments):
            if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and folder in str(arguments[0]):
                if next(count) == int(line):
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        os.dup2(2, 1)
        os._exit(mcsd_jax.cli.main(command))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


@pytest.fixture
def killable(tmp_path, monkeypatch, pytestconfig):
    """Gives a function that runs the command up to some operation on `tmp_path / "run"`, and returns its status."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("MCSD_CACHE_DIR", str(pytestconfig.cache.mkdir("mcsd")))
    started = []

    def start(*command):
        arguments = [sys.executable, "-c", KILLED, tmp_path / "run", *map(str, command)]
        started.append(
            process := subprocess.Popen(
                arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        )

        def run(operations=-1):
            print(operations, file=process.stdin, flush=True)
            return int(process.stdout.readline())

        return run

    yield start
    for process in started:
        process.communicate()


def models(folders):
    return (
        "--target-model",
        folders[0],
        "--draft-model",
        folders[1],
        "--dtype",
        "float32",
        "--max-new-tokens",
        8,
    )


@pytest.mark.slow
def test_generate_killed_at_random_points_writes_each_row_once(
    killable, folders, mcsd_command, tmp_path
):
    command = (
        "generate",
        *"abcdefghijklmnopqrst",
        *models(folders),
        "--tree",
        "2",
        "--seed",
        0,
        "--temperature",
        1,
    )
    run, out = (
        killable(*command, "--out", tmp_path / "run" / "out.jsonl"),
        tmp_path / "run" / "out.jsonl",
    )
    assert [run(point) for point in random.Random(0).sample(range(4, 14), 3)] == [-9] * 3
    assert 0 < len(out.read_text().splitlines()) < 20 and run() == 0
    whole = mcsd_command(*command, "--json")[1]
    ours, expected = (
        [json.loads(line)["tokens"] for line in text.splitlines()]
        for text in (out.read_text(), whole)
    )
    assert ours == expected


@pytest.mark.slow
def test_save_killed_at_random_points_leaves_one_whole_model(killable, folders, tmp_path):
    old, new = (mcsd.load_model(folder) for folder in folders)
    run, found = killable("convert", folders[1], tmp_path / "run"), set()
    for point in [*random.Random(0).sample(range(70), 8), -1]:
        mcsd.save_model(old, tmp_path / "run")
        status, loaded = run(point), mcsd.Pipeline.from_pretrained(tmp_path / "run").target
        same = [
            all(map(np.array_equal, jax.tree.leaves(loaded), jax.tree.leaves(each)))
            for each in (old, new)
        ]
        found.add((status, same.index(True)))
    assert {(-9, 0), (0, 1)} <= found <= {(-9, 0), (-9, 1), (0, 1)}
    assert len(list((tmp_path / "run").glob("save-*/arrays*"))) == 1


@pytest.mark.slow
def test_training_killed_at_random_points_gives_the_same_head(killable, folders, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join("abcdefghijkl"))
    command = (
        "train-head",
        *models(folders),
        "--prompts",
        tmp_path / "prompts.txt",
        "--batch-size",
        4,
        "--epochs",
        4,
    )
    run = killable(*command, "--out", tmp_path / "run" / "head")
    assert [run(random.Random(0).randrange(most // 2, most)) for most in (16, 50, 130)] == [-9] * 3
    assert run() == killable(*command, "--out", tmp_path / "whole")() == 0
    heads = (jax.tree.leaves(mcsd.load_head(tmp_path / name)) for name in ("run/head", "whole"))
    assert all(map(np.array_equal, *heads))


@pytest.mark.parametrize(
    ("command", "lock"),
    [
        (("generate", "Hi"), ".out.lock"),
        (("bench", "--prompts", "prompts.txt"), ".out.lock"),
        (("tune",), ".out.lock"),
        (("train-head", "--prompts", "prompts.txt"), "out-work/.mcsd.lock"),
        (("distill", "--prompts", "prompts.txt"), "out-work/.mcsd.lock"),
    ],
)
def test_second_run_on_one_output_is_refused(
    mcsd_command, folders, tmp_path, monkeypatch, command, lock
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("a\nb\nc")
    with filelock.FileLock(tmp_path / lock):
        status, _, errors = mcsd_command(*command, *models(folders), "--out", "out")
    assert (status, "another run is writing" in errors, (tmp_path / "out").exists()) == (
        2,
        True,
        False,
    )


def test_second_save_to_one_folder_is_refused(tmp_path):
    with (
        filelock.FileLock(tmp_path / ".mcsd.lock"),
        pytest.raises(ValueError, match="another run is writing"),
    ):
        mcsd.save_model(tiny.model(), tmp_path)
