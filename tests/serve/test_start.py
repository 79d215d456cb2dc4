"""The server answers after its first few programs, and no answer waits for a later one that it does not need."""

import concurrent.futures
import threading

import jax
import pytest

import mcsd_jax as mcsd
from mcsd_jax.engine.precompile import Stage
from mcsd_jax.serve.compiler import Compiler
from tests import serving, tiny
from tests.marks import slowly
from tests.serve.test_server import TEXT, ask, metric, wait_for


@pytest.fixture
def compiling_threads():
    """The name of the thread on which each program was compiled."""
    names = []

    def listen(event, seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(threading.current_thread().name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("where", slowly("one device", "mesh"))
def test_answers_come_before_the_rest_is_compiled_and_never_compile(
    folders, monkeypatch, compiling_threads, where
):
    mesh = mcsd.make_mesh(data=2) if where == "mesh" else None
    pipe = mcsd.Pipeline.from_pretrained(*folders, dtype="float32", mesh=mesh)
    plan = {"tree": "1", "tail_rows": 1} if mesh is None else {"tree": "none"}
    may_go_on = threading.Event()
    compile_rest = Compiler._compile_rest
    monkeypatch.setattr(
        Compiler,
        "_compile_rest",
        lambda self: may_go_on.wait(serving.PATIENCE) and compile_rest(self),
    )
    compiling_threads.clear()
    with (
        serving.running(pipe, compiled=False, slots=2, context=600, **plan) as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):

        def texts(**fields):
            body = {
                "prompt": ["a" * 350, "b"],
                "max_tokens": 200,
                "ignore_eos": "regex" not in fields,
            } | fields
            return [choice["text"] for choice in ask(server.url, TEXT, body)[1]["choices"]]

        try:
            assert len(compiling_threads) <= 10
            compiling_threads.clear()
            assert ask(server.url, "/health")[1]["compiling"].startswith("step 2 of ")
            constrained = pool.submit(texts, regex="[a-z]{9}")
            wait_for(lambda: metric(server, "mcsd_waiting") == 2)
            first = texts()
            assert not constrained.done()
        finally:
            may_go_on.set()
        assert texts() == first
        assert [len(text) for text in constrained.result()] == [9, 9]
        serving.compile_all(server)
        assert (texts(), texts(regex="[a-z]{9}")) == (first, constrained.result())
        assert texts(prompt="b") == first[1:]
        texts(echo=True, logprobs=1, max_tokens=1)
        assert ask(server.url, "/health") == (200, {"status": "ok"})
    assert set(compiling_threads) == {"compiler"}


@pytest.mark.usefixtures("cpu_shapes")
def test_a_request_whose_programs_cannot_be_compiled_fails_alone(monkeypatch, capfd):
    def fail():
        raise MemoryError

    stages = mcsd.Engine.stages
    monkeypatch.setattr(
        mcsd.Engine, "stages", lambda *given: [stages(*given)[0], Stage("constraints", fail)]
    )
    pipe = mcsd.Pipeline(tiny.Bigram.of([1.0] * 258), None, tiny.tokenizer())
    with serving.running(pipe, compiled=False, slots=1, context=60) as server:
        assert ask(server.url, TEXT, {"prompt": "a", "regex": "b"})[0] == 500
        assert ask(server.url, TEXT, {"prompt": "a"})[0] == 200
    assert "could not compile step 2 of 3, for constraints" in capfd.readouterr().err
