"""A 4-bit copy of the target as its draft, beside a small draft. Run from the repository's root."""

import mcsd_jax as mcsd
from mcsd_jax.text.prompt_files import read_prompts

FILES = "alpaca_seed_tasks.jsonl", "wmt_ende.json", "gsm8k_test.jsonl", "HumanEval.jsonl.gz"


def main() -> None:
    pair = mcsd.Pipeline.from_pretrained(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
    )
    prompts = [read_prompts(f"data/{name}", limit=1)[0].prompt for name in FILES]
    systems = {
        "135M, 8 bits": {"tree": "chain:3", "int8_draft": True},
        "itself, 4 bits": {"tree": "chain:3", "draft": mcsd.quantize(pair.target, bits=4)},
    }
    print(mcsd.compare(pair, prompts, systems, temperature=0, max_new_tokens=64))


if __name__ == "__main__":
    main()
