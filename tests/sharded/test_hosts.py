import json
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import mcsd_jax as mcsd

TOKENS = np.arange(12).reshape(4, 3)
PROMPTS = ["One", "Two words", "Three of them"]
# With these settings a slot is refilled.
SETTINGS = {
    "max_new_tokens": 8,
    "temperature": 1,
    "tree": "2x1",
    "batch_size": 2,
}


@pytest.mark.slow
def test_two_processes_give_the_single_device_tokens(folders, pipeline, tmp_path, pytestconfig):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.sharded.host", str(port)]
    hosts = [
        subprocess.Popen(
            [*command, str(index), *folders, tmp_path],
            stdout=subprocess.PIPE,
            text=True,
            cwd=pytestconfig.rootpath,
        )
        for index in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=600)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    reports = [
        json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        for output in outputs
    ]

    options = {"key": jax.random.key(0), "max_new_tokens": 8, "tree": "2x1"}
    rows = mcsd.generate(pipeline.target, pipeline.draft, TOKENS, **options).tokens.tolist()
    plain = mcsd.generate(pipeline.target, None, TOKENS, **options).tokens.tolist()
    answers = [answer.tokens for answer in pipeline.generate(PROMPTS, seed=0, **SETTINGS)]
    for index, report in enumerate(reports):
        assert report["own_rows"] == rows[2 * index : 2 * index + 2]
        assert (report["split_between_hosts"], report["answers"]) == (plain, answers)
        assert report["share"] == pytest.approx(0.25, abs=0.03)
    assert all(reports[0][name] == reports[1][name] for name in ("fresh_seed", "automatic"))
