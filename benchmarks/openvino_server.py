"""Answers `peers.py` with OpenVINO GenAI, in the form of `llama-server`'s `/completion`. It listens on loopback only.

Run it in an environment that has `openvino-genai`, on folders that `optimum-cli export openvino` wrote.
"""

import argparse
import http.server
import json
from typing import Any

import numpy as np
import openvino
import openvino_genai


def load(options: argparse.Namespace) -> openvino_genai.LLMPipeline:
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False  # Every system prefills each prompt whole.
    scheduler.max_num_batched_tokens = options.batch_tokens
    settings = {"INFERENCE_NUM_THREADS": options.threads, "ENABLE_HYPER_THREADING": True}
    draft = {}
    if options.draft:
        draft["draft_model"] = openvino_genai.draft_model(options.draft, "CPU", **settings)
    return openvino_genai.LLMPipeline(
        options.target, "CPU", scheduler_config=scheduler, **settings, **draft
    )


def count_new_tokens(
    pipe: openvino_genai.LLMPipeline, request: dict[str, Any], draft_tokens: int
) -> int:
    """Generates the answer to a request in llama.cpp's format, and returns its number of tokens."""
    config = pipe.get_generation_config()
    config.max_new_tokens = request["n_predict"]
    config.do_sample = request["temperature"] > 0
    config.temperature = request["temperature"] or 1.0
    config.rng_seed = request["seed"]
    config.num_assistant_tokens = draft_tokens
    prompt = openvino.Tensor(np.array([request["prompt"]], np.int64))
    return len(pipe.generate(prompt, config).tokens[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--draft")
    for name, default in {
        "port": 8090,
        "threads": 2,
        "draft-tokens": 3,
        "batch-tokens": 256,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    pipe = load(options)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            count = count_new_tokens(pipe, request, options.draft_tokens if options.draft else 0)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"timings": {"predicted_n": count}}).encode())

    http.server.HTTPServer(("127.0.0.1", options.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
