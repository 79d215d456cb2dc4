"""Checks that a seed gives the same sampled answers under every plan and batch. Run from the repository's root."""

import argparse
from pathlib import Path
from typing import Any

import prompt_sets

import mcsd_jax as mcsd

# Only the last two systems use the prefix cache. The chain fills it, so the dynamic tree finds its prompts there.
SYSTEMS: dict[str, dict[str, Any]] = {
    "plain, batch 8": {"tree": "none", "batch_size": 8, "prefix_cache": False},
    "look-up, batch 8": {"tree": "none", "lookup": True, "batch_size": 8, "prefix_cache": False},
    "chain, batch 8": {"tree": "chain:1", "batch_size": 8},
    "dynamic tree, batch 1, prefix hits": {
        "tree": "dynamic:size=4,depth=3",
        "node_threshold": 0.2,
        "batch_size": 1,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("--per-file", type=int, default=10)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--data", type=Path, default="data", help="the folder of the prompt files")
    arguments = parser.parse_args()
    pipeline = mcsd.Pipeline.from_pretrained(arguments.target, arguments.draft)
    prompts = [row.prompt for row in prompt_sets.mixed(arguments.data, arguments.per_file)]
    shared: dict[str, Any] = {
        "temperature": 1,
        "max_new_tokens": arguments.new_tokens,
        "min_new_tokens": arguments.new_tokens,
        "progress": False,
    }
    found: dict[str, list[mcsd.Answer]] = {name: [] for name in SYSTEMS}
    for first in range(0, len(prompts), 8):
        batch = prompts[first : first + 8]
        for name, settings in SYSTEMS.items():
            found[name] += pipeline.generate(batch, seed=first, **shared, **settings)
        pipeline.prefix_cache.clear()
        plain = next(iter(found.values()))
        for name, answers in found.items():
            same = sum(
                answer.tokens == other.tokens for answer, other in zip(answers, plain, strict=True)
            )
            hits = sum(
                answer.cached_tokens >= len(pipeline.encode(answer.prompt)) - 2
                for answer in answers
            )
            accepted = sum(answer.stats.accepted for answer in answers)
            print(
                f"{name}: {same} of {len(answers)} identical; {accepted} drafts accepted; {hits} prompts cached"
            )
        print(flush=True)


if __name__ == "__main__":
    main()
