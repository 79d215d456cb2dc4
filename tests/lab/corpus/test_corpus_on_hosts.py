"""Two processes on this machine fill one corpus, and train on it."""

import json
import socket
import subprocess
import sys

import pytest

import mcsd_jax as mcsd

PROMPTS = [f"Prompt {number}" for number in range(4)]
SIZES = {"max_new_tokens": 6, "batch_size": 2, "progress": False}
HOST = f"""
import json, sys
import jax
address, process, target, draft, out = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 1)
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(
    address, 2, int(process), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import mcsd_jax as mcsd
pipeline = mcsd.Pipeline.from_pretrained(target, draft, mesh=mcsd.make_mesh(data=2), dtype="float32")
recipe = mcsd.DistillRecipe(rows_per_step=2)
print(json.dumps(mcsd.distill(pipeline, {PROMPTS}, out, recipe=recipe, **{SIZES}).report["acceptance"]))
"""


@pytest.mark.thorough
def test_two_hosts_distil_what_one_does(pipeline, folders, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, "-c", HOST, f"127.0.0.1:{probe.getsockname()[1]}"]
    hosts = [
        subprocess.Popen(
            [*command, n, *folders, tmp_path / "two"], stdout=subprocess.PIPE, text=True
        )
        for n in "01"
    ]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    alone = mcsd.distill(pipeline, PROMPTS, tmp_path / "one", **SIZES).report["acceptance"]
    for output in outputs:
        rates = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        assert rates["k=1"]["after"]["value"] == pytest.approx(
            alone["k=1"]["after"]["value"], abs=1e-3
        )
