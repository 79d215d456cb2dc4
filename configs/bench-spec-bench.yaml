# Spec-Bench by category: the first turn of the first questions of each.
version: 1
experiment: sweep  # or time, for whole answers
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/spec_bench.jsonl]
limit-per-category: 2
max-new-tokens: 64
temperature: 0
compare:  # what tree=auto picks on a CPU
  - {tree: "dynamic:size=8,depth=7,beam=2", stop-threshold: 0.7, min-depth: 1, int8-draft: true}
out: runs/spec-bench.json
plot: runs/spec-bench.png
