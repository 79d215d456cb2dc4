# The comparison of SpecDec++: fixed lengths against thresholds, by call counts. Run train/head-smollm2-1.7b.yaml first.
version: 1
experiment: sweep
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
head: runs/head-smollm2-1.7b
prompts: [data/alpaca_seed_tasks.jsonl, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
skip: 20  # the rows for tuning
limit: 6
temperature: 1
compare:
  - {tree: ["chain:3", "chain:5"], int8-draft: true}
  - {tree: "chain:7", use-head: true, stop-threshold: [0.5, 0.65, 0.8], min-depth: 1, int8-draft: true}
  - {tree: "chain:7", stop-threshold: [0.7, 0.85, 0.95], min-depth: 1, int8-draft: true}
  - {tree: dynamic, use-head: [true, false], stop-threshold: [0.55, 0.7], min-depth: 1, int8-draft: true}
out: runs/specdecpp-sweep.json
plot: runs/specdecpp-sweep.png
