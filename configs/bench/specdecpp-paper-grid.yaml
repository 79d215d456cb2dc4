# The lengths and thresholds of SpecDec++, with a template for each set. Run train/head-smollm2-360m.yaml first.
version: 1
experiment: sweep
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
head: runs/head-smollm2-360m
prompts: [data/alpaca_seed_tasks.jsonl, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
template: ["{prompt}", "{prompt}\nWork through it step by step.", "Complete this Python function:\n\n{prompt}"]
limit: 8
max-new-tokens: 96
temperature: 1
top-k: 50
compare:
  - {tree: ["chain:2", "chain:4", "chain:6", "chain:8", "chain:10", "chain:14"]}
  - {tree: "chain:20", use-head: [true, false], stop-threshold: [0.1, 0.3, 0.5, 0.7, 0.9]}
out: runs/specdecpp-paper-grid.json
plot: runs/specdecpp-paper-grid.png
