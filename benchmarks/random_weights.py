"""Times whole answers from a model with random weights, through each interface and beside `transformers`.

Random weights accept drafts by chance alone, so a speculative answer is timed by the round. Nothing is downloaded.
"""

import argparse
import statistics
from collections.abc import Callable

import jax
import numpy as np
import tokenizers
import transformers
from tabulate import tabulate

import mcsd_jax as mcsd
from mcsd_jax.lab.bench.shapes import random_pair, shape_config
from mcsd_jax.system.timing import Stopwatch, in_turns

TREE = "dynamic:size=32,depth=6,beam=8"

# Each answers the prompt, and returns the number of its rounds. Without a draft, a round is one token.
Answerer = Callable[[], int]


def numbers_tokenizer(size: int) -> transformers.PreTrainedTokenizerFast:
    words = tokenizers.models.WordLevel({str(token): token for token in range(size)}, "0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words))


def ours(pipe: mcsd.Pipeline, prompt: list[int], tokens: int) -> dict[str, Answerer]:
    def streamed(plan: mcsd.Plan) -> int:
        stream = pipe.stream(prompt, plan=plan, max_new_tokens=tokens, temperature=1)
        for _ in stream:
            pass
        return int(stream.answer.stats.rounds)

    def jitted() -> int:
        result = mcsd.generate(
            pipe.target, None, [prompt], max_new_tokens=tokens, key=jax.random.key(0)
        )
        return int(result.stats.rounds[0])

    plain = mcsd.Plan(tree=None)
    speculative = mcsd.Plan(tree=TREE, verifier="coupled", min_depth=6)
    return {
        "mcsd.generate, plain": jitted,
        "Pipeline.stream, plain": lambda: streamed(plain),
        "Pipeline.stream, a tree of 32 nodes": lambda: streamed(speculative),
    }


def peer(shape: str, prompt: list[int], tokens: int) -> dict[str, Answerer]:
    import torch

    config = transformers.AutoConfig.for_model(**shape_config(shape))
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.tensor([prompt])

    def answer(cache: str) -> int:
        text = model.generate(
            ids,
            do_sample=True,
            top_k=0,
            max_new_tokens=tokens,
            eos_token_id=None,
            cache_implementation=cache,
        )
        return len(text[0].tolist()) - len(prompt)

    # With a static cache on a GPU, `generate` compiles the model into a CUDA graph.
    return {
        "transformers": lambda: answer("dynamic"),
        "transformers, compiled": lambda: answer("static"),
    }


def timer(answer: Answerer) -> Callable[[], float]:
    def seconds_per_round() -> float:
        watch = Stopwatch()
        rounds = answer()
        return watch.seconds() / rounds

    return seconds_per_round


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target-model", default="llama-3-8b")
    parser.add_argument("--draft-model", default="dflash")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="of our target; default: 16")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--transformers", action="store_true", help="time it too, in bfloat16")
    options = parser.parse_args()

    target, draft = random_pair(
        options.target_model, options.draft_model, "auto", None, target_bits=options.bits
    )
    pipe = mcsd.Pipeline(target, draft, numbers_tokenizer(target.vocab_size))
    pipe.prefix_cache.most_bytes = 0  # Every answer pays for its prefill, as the peer's does.
    prompt = np.random.default_rng(0).integers(target.vocab_size, size=options.prompt_tokens)
    answerers = ours(pipe, prompt.tolist(), options.max_new_tokens)
    if options.transformers:
        answerers |= peer(options.target_model, prompt.tolist(), options.max_new_tokens)

    timers = {name: timer(answer) for name, answer in answerers.items()}
    # One warm-up compiles, and the other records CUDA graphs.
    timings = in_turns(timers, options.repeats, warm_ups=2)
    rows = [
        (name, *(1e3 * summary(seconds) for summary in (statistics.median, min, max)))
        for name, seconds in timings.items()
    ]
    print(tabulate(rows, ["", "ms a round, prefill included", "least", "most"], floatfmt=".2f"))


if __name__ == "__main__":
    main()
