"""The drafter of configs/train/drafter-smollm2-360m.yaml, on questions that it never saw.

Run from the repository's root. It resumes from runs/.
"""

from typing import Any

import mcsd_jax as mcsd
from mcsd_jax.text.prompt_files import read_prompts


def main() -> None:
    pipe = mcsd.Pipeline.from_pretrained(
        "HuggingFaceTB/SmolLM2-360M-Instruct", "runs/drafter-smollm2-360m"
    )
    small = mcsd.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tree = {
        "tree": "dynamic:size=4,depth=4,beam=2",
        "stop_threshold": 0.6,
        "min_depth": 1,
        "int8_draft": True,
    }
    systems: dict[str, dict[str, Any]] = {
        "EAGLE-3": {"tree": "auto"},
        "135M draft": {"draft": small, **tree},
    }
    questions = [row.prompt for row in read_prompts("data/gsm8k_test.jsonl", limit=8)]
    print(
        mcsd.compare(pipe, questions, systems, temperature=[0, 1], out="runs/trained-drafter.json")
    )


if __name__ == "__main__":
    main()
