"""Tokens per second of scoring, of a gradient through a LoRA adapter, and of plain decoding, timed in turns.

The texts are random token ids. Compilation is left out, and the time of decoding includes a short prefill.

    python benchmarks/scoring.py TARGET
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.models.transformer import Transformer
from mcsd_jax.system.timing import time_calls

PROMPT_TOKENS = 8


class Workload(NamedTuple):
    """One row of the table: a call that processes `rows` texts of `tokens_per_row` tokens."""

    name: str
    rows: int
    tokens_per_row: int


def scoring_calls(
    pipe: mcsd.Pipeline, lengths: list[int], rank: int
) -> dict[Workload, Callable[[], object]]:
    """Returns, for each length of text, a call of `Pipeline.score`, of `logprobs` and of its gradient."""
    target = pipe.target
    assert isinstance(target, Transformer)
    adapted = mcsd.add_lora(target, rank=rank, key=jax.random.key(0))
    structure = nnx.graphdef(adapted)
    adapter, base = nnx.state(adapted, nnx.LoRAParam, ...)

    def loss(
        adapter: nnx.State, base: nnx.State, tokens: Int[Array, "1 length"]
    ) -> Float[Array, ""]:
        return -mcsd.logprobs(nnx.merge(structure, adapter, base), tokens).mean()

    def score(text: list[int]) -> object:
        # A repeat would otherwise find its text in the prefix cache.
        pipe.prefix_cache.clear()
        return pipe.score([text[:1]], [text[1:]], progress=False)

    options = mcsd.compiler_options(target)
    logprobs = jax.jit(mcsd.logprobs, compiler_options=options)
    gradient = jax.jit(jax.grad(loss), compiler_options=options)
    calls: dict[Workload, Callable[[], object]] = {}
    for length in lengths:
        tokens = random_tokens(pipe, 1, length)
        calls[Workload("Pipeline.score", 1, length)] = functools.partial(score, tokens[0].tolist())
        calls[Workload("logprobs", 1, length)] = functools.partial(logprobs, target, tokens)
        calls[Workload("LoRA gradient", 1, length)] = functools.partial(
            gradient, adapter, base, tokens
        )
    return calls


def decoding_calls(
    pipe: mcsd.Pipeline, batch_sizes: list[int], new_tokens: int
) -> dict[Workload, Callable[[], object]]:
    """Returns, for each batch size, a call that decodes exactly `new_tokens` tokens in each row."""
    calls: dict[Workload, Callable[[], object]] = {}
    for rows in batch_sizes:
        job = pipe.prepare(
            random_tokens(pipe, rows, PROMPT_TOKENS).tolist(),
            tree="none",
            temperature=0,
            max_new_tokens=new_tokens,
            eos_ids=[],
            batch_size=rows,
            prefix_cache=False,
        )
        calls[Workload("decoding", rows, new_tokens)] = functools.partial(job.run, range(rows))
    return calls


def random_tokens(pipe: mcsd.Pipeline, rows: int, length: int) -> Int[np.ndarray, "rows length"]:
    random = np.random.default_rng(0)
    return random.integers(len(pipe.tokenizer), size=(rows, length), dtype=np.int32)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("target")
    parser.add_argument("--lengths", nargs="+", type=int, default=[64, 512], help="of scored texts")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8], help="of decoding")
    parser.add_argument("--new-tokens", type=int, default=64, help="that each row decodes")
    parser.add_argument("--rank", type=int, default=8, help="of the adapter")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    pipe = mcsd.Pipeline.from_pretrained(arguments.target)
    calls = scoring_calls(pipe, arguments.lengths, arguments.rank)
    calls |= decoding_calls(pipe, arguments.batch_sizes, arguments.new_tokens)
    table = []
    for workload, seconds in time_calls(calls, arguments.repeats).items():
        speeds = [workload.rows * workload.tokens_per_row / each for each in seconds]
        table.append([*workload, statistics.median(speeds), min(speeds), max(speeds)])
    headers = "Call", "Batch", "Tokens per row", "Tokens/s", "Slowest turn", "Fastest turn"
    print(tabulate(table, headers, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
