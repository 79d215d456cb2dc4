"""Where speculation cannot help, the defaults must not hurt. Run from the repository's root; it resumes from runs/."""

from typing import Any

import mcsd_jax as mcsd
from mcsd_jax.core.sharding import Placement
from mcsd_jax.lab.bench.shapes import random_model
from mcsd_jax.text.prompt_files import read_prompts

DEFAULT_AGAINST_PLAIN: dict[str, dict[str, Any]] = {"plain": {"tree": "none"}, "default": {}}
LONG_AGAINST_SHORT = {f"a limit of {limit}": {"max_new_tokens": limit} for limit in (128, 4096)}


def main() -> None:
    pair = mcsd.Pipeline.from_pretrained(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    useless = mcsd.Pipeline(
        pair.target, random_model("smollm2-135m", "auto", Placement()), pair.tokenizer
    )
    sentences = [row.prompt for row in read_prompts("data/wmt_ende.json", limit=32)]
    cases = {
        "large-limit": (pair, sentences[:6], LONG_AGAINST_SHORT, {}),
        "useless-draft": (useless, sentences[:4], DEFAULT_AGAINST_PLAIN, {"max_new_tokens": 16}),
        "batch-32": (
            pair,
            sentences,
            DEFAULT_AGAINST_PLAIN,
            {"max_new_tokens": 24, "batch_size": 32},
        ),
    }
    for name, (pipeline, rows, systems, settings) in cases.items():
        report = mcsd.compare(
            pipeline, rows, systems, plain=False, temperature=0, out=f"runs/{name}.json", **settings
        )
        print(name, report, sep="\n\n", end="\n\n")


if __name__ == "__main__":
    main()
