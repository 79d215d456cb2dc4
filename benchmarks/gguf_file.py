"""Measures how far our logits for a GGUF file, and llama.cpp's, are from those computed in float32.

Run from the repository's root: `python benchmarks/gguf_file.py FILE FOLDER`, where FOLDER has llama.cpp's programs.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from jaxtyping import Float, Int

import mcsd_jax as mcsd
from mcsd_jax.text.prompt_files import read_prompts

# The header of `llama-perplexity`'s file is 8 letters, then the context, the vocabulary's size and the chunks.
VOCAB_SIZE_OFFSET = 12
HEADER_BYTES = 20

Logits = Float[np.ndarray, "chunks tokens vocab"]


def their_logits(arguments: argparse.Namespace) -> tuple[Int[np.ndarray, "chunks context"], Logits]:
    """Runs `llama-perplexity` on some text. Returns the tokens, and the logits for the second half of each chunk."""
    chunks = arguments.chunks
    rows = read_prompts(arguments.prompts, limit=arguments.limit)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text")
        stored = Path(folder, "logits")
        text.write_text("\n".join(str(row.prompt) for row in rows))
        options = {
            "-m": arguments.file,
            "-f": text,
            "-c": arguments.context,
            "-t": os.cpu_count(),
            "--chunks": chunks,
            "--kl-divergence-base": stored,
        }
        command = [str(arguments.programs / "llama-perplexity")]
        for flag, value in options.items():
            command += [flag, str(value)]
        subprocess.run(command, check=True, capture_output=True)
        data = stored.read_bytes()
    vocab = np.frombuffer(data, np.int32, 1, VOCAB_SIZE_OFFSET)[0]
    tokens = np.frombuffer(data, np.int32, chunks * arguments.context, HEADER_BYTES)
    record = np.dtype([("scale", "f4"), ("min", "f4"), ("codes", "u2", vocab + vocab % 2)])
    records = np.frombuffer(data, record, offset=HEADER_BYTES + tokens.nbytes).reshape(chunks, -1)
    logits = records["scale"][..., None] * records["codes"][..., :vocab]
    return tokens.reshape(chunks, -1), logits


def mean_kl(reference: Logits, other: Logits) -> float:
    """Returns the mean KL divergence of `other` from `reference`. llama.cpp stores no logit more than 16 under the
    largest, so both are clipped there.
    """

    def log_probabilities(logits: Logits) -> Logits:
        logits = np.maximum(logits.astype(np.float64) - logits.max(-1, keepdims=True), -16)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    p, q = map(log_probabilities, (reference, other))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("programs", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--prompts", default="data/gsm8k_test.jsonl", help="the text to read")
    parser.add_argument("--limit", type=int, default=60, help="rows of the prompt file")
    parser.add_argument("--context", type=int, default=256, help="tokens in each chunk of the text")
    parser.add_argument("--chunks", type=int, default=4)
    arguments = parser.parse_args()
    tokens, theirs = their_logits(arguments)

    def our_logits(dtype: str) -> Logits:
        model = mcsd.load_model(arguments.file, dtype=dtype)
        return np.asarray(mcsd.logits(model, tokens))[:, arguments.context // 2 : -1]

    exact = our_logits("float32")
    our_kl = mean_kl(exact, our_logits("auto"))
    their_kl = mean_kl(exact, theirs)
    print(f"mean KL from float32: ours {our_kl:.2e}, llama.cpp {their_kl:.2e}")


if __name__ == "__main__":
    main()
