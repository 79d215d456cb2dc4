"""No constraint can crash the process or take more than its share of time and memory."""

import concurrent.futures
import contextvars
import gc
import os
import threading
import time

import psutil
import pytest

import mcsd_jax as mcsd
from mcsd_jax.text import grammar_pool
from mcsd_jax.text.parser_process import ABANDONED, AbandonedError, Limits, ParserProcess
from tests import walks

ENDLESS = "a{2000000000}"
COSTLY = {"anyOf": [{"type": "integer", "multipleOf": 9999 - number} for number in range(3000)]}


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setattr(grammar_pool, "FULL_LIMITS", Limits(seconds=0.2, megabytes=64))
    return walks.compiler()


@pytest.fixture
def compiles(monkeypatch):
    """The process of each attempt to compile."""
    processes = []
    run = ParserProcess.run

    def noting(process, limits, command, *arguments):
        if command == "compile":
            processes.append(process)
        return run(process, limits, command, *arguments)

    monkeypatch.setattr(ParserProcess, "run", noting)
    return processes


def compiled(compiler, **constraint):
    return compiler.compile(constraint, [walks.END])


def accepts(grammar, text):
    matcher = grammar.matcher
    return (
        matcher.consume_tokens(grammar.compiler.tokenizer.encode(text)) and matcher.is_accepting()
    )


@pytest.mark.parametrize(
    "constraint",
    [
        {
            "grammar": "start: T0\n"
            + "".join(f'T{n}: T{n + 1} "a"\n' for n in range(30_000))
            + 'T30000: "a"'
        },
        {"schema": COSTLY},
    ],
)
def test_a_constraint_past_the_limits_is_refused_once_and_others_still_compile(
    compiler, compiles, constraint
):
    for _ in range(3):
        with pytest.raises(mcsd.InputError, match="cannot be enforced"):
            compiled(compiler, **constraint)
    assert len(compiles) <= 2
    assert accepts(compiled(compiler, regex="ok"), "ok")


def test_compiling_is_bounded_in_memory(compiler, monkeypatch):
    for name in "QUICK_LIMITS", "FULL_LIMITS":
        monkeypatch.setattr(grammar_pool, name, Limits(seconds=300, megabytes=8))
    with pytest.raises(mcsd.InputError, match="8 MB"):
        compiled(compiler, regex=ENDLESS)


def test_equal_constraints_are_compiled_once_from_any_thread(compiler, compiles):
    compiled(compiler, regex="first")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        grammars = list(pool.map(lambda _: compiled(compiler, schema={"type": "null"}), range(128)))
    assert accepts(grammars[0], "null") and accepts(grammars[-1], "null")
    assert len(compiles) == 2


def test_compiling_ends_when_nobody_waits_for_it(compiles, monkeypatch):
    monkeypatch.setattr(grammar_pool, "QUICK_LIMITS", Limits(seconds=300, megabytes=1024))
    abandoned = threading.Event()
    context = contextvars.copy_context()
    context.run(ABANDONED.set, abandoned)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(context.run, compiled, walks.compiler(), schema=COSTLY)
        while not compiles and not compiling.done():
            time.sleep(0.005)
        abandoned.set()
        assert isinstance(compiling.exception(), AbandonedError)
    assert compiles[0].has_ended


def test_a_mask_past_the_limits_fails_only_its_own_answer(compiler):
    grammar = compiled(compiler, regex=f"x{ENDLESS}|ok")
    other = grammar.matcher
    assert not other.is_error()
    assert not accepts(grammar, "x")
    assert other.consume_tokens(compiler.tokenizer.encode("ok")) and other.is_accepting()


def test_many_constraints_keep_few_processes_and_each_still_works(compiler, compiles):
    grammars = [compiled(compiler, regex=f"{number}") for number in range(50)]
    processes = [process._process for process in compiles]
    compiles.clear()
    gc.collect()
    assert psutil.wait_procs(processes[:10], timeout=300)[1] == []
    assert accepts(grammars[0], "0")


def test_a_costly_constraint_stays_compiled_while_it_is_in_use(compiler, compiles, monkeypatch):
    monkeypatch.setattr(compiler.vocabulary, "_quick", compiler.vocabulary._costly)
    grammars = [compiled(compiler, regex=f"{number}") for number in range(12)]
    compiles.clear()
    assert accepts(grammars[0], "0")
    assert compiles == []

    del grammars
    gc.collect()
    assert len(compiler.vocabulary._pinned) <= 8


def test_threads_that_come_at_once_share_one_reading_of_the_tokenizer():
    compiler = walks.compiler()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        pools = list(threads.map(lambda _: compiler.vocabulary, range(4)))
    assert len(set(pools)) == 1


def test_processes_that_were_killed_are_replaced(compiler, compiles):
    grammar = compiled(compiler, regex="ok")
    for process in compiles[0], compiler.vocabulary._loaded:
        process._process.kill()
        while not process.has_ended:
            time.sleep(0.005)
    assert accepts(grammar, "ok")


def test_constraints_work_where_processes_cannot_fork(compiler, monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert accepts(compiled(compiler, regex="ok"), "ok")
