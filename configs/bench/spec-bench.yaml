# Spec-Bench by category: the first turn of the first questions of each, timed against plain decoding.
version: 1
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/spec_bench.jsonl]
limit-per-category: 3
max-new-tokens: 64
temperature: 0
tree: auto
out: runs/spec-bench.json
plot: runs/spec-bench.png
