"""A GGUF file beside llama.cpp: how far the logits are from float32's.

Run from the repository's root: `python benchmarks/gguf_file.py FILE FOLDER`, where FOLDER has llama.cpp's programs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

import mcsd_jax as mcsd
from mcsd_jax.text.prompt_files import read_prompts

CONTEXT = 256
CHUNKS = 4
THREADS = "-t", str(os.cpu_count())

Logits = Float[np.ndarray, "chunks tokens vocab"]


def their_logits(file: str, programs: Path) -> tuple[Int[np.ndarray, "chunks context"], Logits]:
    """Some text, and `llama-perplexity`'s log-probabilities for the second half of each chunk of it."""
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        stored = Path(folder, "logits")
        text.write_text(
            "\n".join(str(row.prompt) for row in read_prompts("data/gsm8k_test.jsonl", limit=60))
        )
        options = (
            "-c",
            str(CONTEXT),
            "--chunks",
            str(CHUNKS),
            "--kl-divergence-base",
            stored,
            *THREADS,
        )
        subprocess.run(
            [programs / "llama-perplexity", "-m", file, "-f", text, *options],
            check=True,
            capture_output=True,
        )
        data = stored.read_bytes()
    vocab = np.frombuffer(data, np.int32, 1, 12)[0]
    tokens = np.frombuffer(data, np.int32, CHUNKS * CONTEXT, 20)
    record = np.dtype([("scale", "f4"), ("least", "f4"), ("codes", "u2", vocab + vocab % 2)])
    records = np.frombuffer(data, record, offset=20 + tokens.nbytes).reshape(CHUNKS, -1)
    return tokens.reshape(CHUNKS, -1), records["scale"][..., None] * records["codes"][..., :vocab]


def mean_kl(reference: Logits, other: Logits) -> float:
    """llama.cpp stores no logit more than 16 under the largest, so every system's are cut off there."""

    def log_probabilities(logits: Logits) -> Logits:
        logits = np.maximum(np.float64(logits) - logits.max(-1, keepdims=True), -16)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    p, q = map(log_probabilities, (reference, other))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def main(file: str, programs: str) -> None:
    tokens, theirs = their_logits(file, Path(programs))
    ours, exact = (
        np.asarray(mcsd.logits(model, tokens))[:, CONTEXT // 2 : -1]
        for model in (mcsd.load_model(file), mcsd.load_model(file, dtype="float32"))
    )
    print(
        f"mean KL from float32: ours {mean_kl(exact, ours):.2e}, llama.cpp {mean_kl(exact, theirs):.2e}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
