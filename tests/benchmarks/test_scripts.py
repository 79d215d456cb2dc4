"""Runs each script of `benchmarks/` on tiny models. No test here judges a time."""

import gzip
import http.server
import importlib
import json
import re
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import mcsd_jax as mcsd
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch, capsys):
    """Runs a script's `main` in this process, and returns what it printed."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("MCSD_CACHE_DIR", "")  # This undoes a script's change to it.

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        run.status = importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def data(tmp_path):
    """A folder with short stand-ins for the four prompt files."""
    rows = [{"prompt": f"Question number {number}?"} for number in range(8)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    (tmp_path / "alpaca_seed_tasks.jsonl").write_text(lines)
    (tmp_path / "gsm8k_test.jsonl").write_text(lines)
    (tmp_path / "wmt_ende.json").write_text(json.dumps(rows))
    (tmp_path / "HumanEval.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    return tmp_path


@pytest.fixture
def models(folders):
    return ["--target-model", str(folders[0]), "--draft-model", str(folders[1])]


@pytest.fixture
def openvino_url(script, monkeypatch):
    """Runs `openvino_server.py` on loopback, with a mock of OpenVINO whose answers have 3 tokens."""
    library = mock.Mock()
    library.LLMPipeline().generate().tokens = [[1, 2, 3]]
    monkeypatch.setitem(sys.modules, "openvino", mock.Mock())
    monkeypatch.setitem(sys.modules, "openvino_genai", library)
    with mock.patch.object(http.server.HTTPServer, "serve_forever", autospec=True) as serve:
        script("openvino_server", "target", "--draft", "draft", "--port", 0)
    with serve.call_args.args[0] as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
    del sys.modules["openvino_server"]


def test_peers_times_decoding_and_prefill_beside_a_server(script, folders, data, openvino_url):
    peer = f"openvino={openvino_url}"
    sizes = "--limit", 1, "--max-new-tokens", 4, "--lengths", 24, "--repeats", 1
    files = "--data", data, "--out", data / "report.json"
    printed = script("peers", *folders, "--decoding", peer, "--prefill", peer, *sizes, *files)
    summary = json.loads((data / "report.json").read_text())["summary"]
    assert {row["system"] for row in summary} == {"plain", "ours", "ours, no draft", "openvino"}
    assert [row["tokens"] for row in summary if row["system"] == "openvino"] == [12, 12]
    assert re.search(r"prefill of +ours +openvino", printed)


@pytest.mark.thorough
def test_peers_times_look_up_on_edits_with_no_draft(script, tmp_path):
    target = tiny.write_text_model(tmp_path / "target", max_position_embeddings=1024)
    sizes = "--limit", 2, "--max-new-tokens", 4, "--temperatures", 0
    printed = script("peers", target, "--decoding", "--prompts", "edits", *sizes)
    assert "| look-up, no draft" in printed
    assert "2 prompts" in printed


def test_scoring_has_a_row_for_each_call(script, folders):
    sizes = "--lengths", 8, "--batch-sizes", 1, "--new-tokens", 4, "--repeats", 1
    rows = script("scoring", folders[0], *sizes).splitlines()[2:]
    names = [row.split("|")[1].strip() for row in rows]
    assert names == ["Pipeline.score", "logprobs", "LoRA gradient", "decoding"]


def test_engine_host_reports_its_steps(script, models):
    sizes = "--rows", 2, "--steps", 6, "--round-ms", 0, "--new-tokens", 64
    printed = script("engine_host", *models, *sizes)
    assert printed.startswith("2 rows")
    assert "between two calls" in printed


def test_gguf_file_reads_the_logits_that_llama_cpp_stores(script, folders, data, monkeypatch):
    tokens = np.arange(16, dtype=np.int32).reshape(2, 8)
    logits = np.asarray(mcsd.logits(mcsd.load_model(folders[0], dtype="float32"), tokens))[:, 4:-1]
    vocab = logits.shape[-1]
    records = np.zeros(logits.shape[:2], [("scale", "f4"), ("min", "f4"), ("codes", "u2", vocab)])
    records["scale"] = 1e-3
    records["codes"] = np.round(1e3 * (logits - logits.min(-1, keepdims=True)))
    header = b"_logits_" + np.array([8, vocab, 2], np.int32).tobytes()
    real_run = subprocess.run

    def perplexity(command, **options):
        if "--kl-divergence-base" not in command:
            return real_run(command, **options)
        stored = Path(command[command.index("--kl-divergence-base") + 1])
        stored.write_bytes(header + tokens.tobytes() + records.tobytes())

    monkeypatch.setattr(subprocess, "run", perplexity)
    sizes = "--context", 8, "--chunks", 2, "--prompts", data / "gsm8k_test.jsonl"
    printed = script("gguf_file", folders[0], data, *sizes)
    assert float(printed.split()[-1]) < 1e-6


def test_gpu_round_imports_and_lists_its_options(script, capsys):
    """Compiling needs XLA's GPU plug-in, so `tests/gpu` covers the functions that this script calls."""
    with pytest.raises(SystemExit):
        script("gpu_round", "--help")
    assert "--capacity" in capsys.readouterr().out


@pytest.mark.thorough
def test_one_text_finds_the_same_answers_under_every_plan(script, folders, data):
    printed = script("one_text", *folders, "--per-file", 1, "--new-tokens", 6, "--data", data)
    assert printed.count("4 of 4 identical") == 4


@pytest.mark.thorough
def test_serving_times_a_server_beside_a_pipeline(script, models, data):
    sizes = "--clients", 1, "--per-client", 1, "--turns", 2, "--new-tokens", 4
    prompts = "--prompts", data / "gsm8k_test.jsonl"
    started = importlib.import_module("serving_process").started
    with started([*models[:2], "--slots", "1", "--context", "128"], compiled=False) as (_, address):
        printed = script(
            "serving", "--url", f"mcsd=http://{address}/v1", *models[:2], *sizes, *prompts
        )
    assert [row.split("|")[2].strip() for row in printed.splitlines()[2:]] == ["mcsd", "Pipeline"]


@pytest.mark.thorough
def test_soak_gets_the_answers_of_an_idle_server(script, models):
    sizes = "--requests", 10, "--distinct", 3, "--clients", 2
    printed = script("serving_soak", *sizes, "--", *models[:2], "--slots", 2, "--dtype", "float32")
    assert "same as alone" in printed
    assert script.status == 0


@pytest.mark.thorough
def test_isolation_reports_small_requests_beside_costly_ones(script, models):
    flags = *models[:2], "--context", 64, "--slots", 2
    printed = script("serving_isolation", "--requests", 1, "--stalled", 1, "--", *flags)
    assert "8 tokens under a new schema" in printed
    assert "unread stream: status 0" in printed


@pytest.mark.thorough
def test_start_up_times_a_first_and_a_later_start(script, folders):
    printed = script("start_up", *folders, "--repeats", 1)
    assert re.fullmatch(r"ours, the very first time: [\d.]+ s\nours: [\d.]+ s\n", printed)


@pytest.mark.thorough
def test_server_start_times_both_commands(script, models):
    printed = script("server_start", "--new-tokens", 2, "--repeats", 1, "--", *models[:2])
    assert re.findall(r"(\w+) start: generate", printed) == ["first", "later"]


def test_random_weights_times_each_interface(script):
    sizes = "--prompt-tokens", 9, "--max-new-tokens", 4, "--repeats", 1
    table = script("random_weights", "--target-model", "tiny", *sizes)
    assert len(re.findall(r"^(mcsd.generate|Pipeline.stream), .*\d\.\d\d$", table, re.M)) == 3
