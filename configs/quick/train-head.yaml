# A small acceptance head, for bench-specdecpp.yaml.
version: 1
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: configs/quick/prompts.jsonl
skip: 8  # the rows before are for the benchmarks
max-new-tokens: 40
draws: 2
out: runs/quick-head
