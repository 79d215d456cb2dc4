# The best setting of each kind in bench-specdecpp-sweep.yaml, timed on the benchmark's rows.
version: 1
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
head: runs/head-smollm2-1.7b
prompts: [data/alpaca_seed_tasks.jsonl, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
limit: 3
temperature: 1
run-baseline: false  # so the first plan is the baseline
compare:
  - {tree: "chain:7", int8-draft: true}
  - {tree: "chain:7", use-head: true, stop-threshold: 0.5, min-depth: 1, int8-draft: true}
  - {tree: "chain:7", stop-threshold: 0.85, min-depth: 1, int8-draft: true}
  - {tree: "[-1,0,0,1,1,3,5,6]", int8-draft: true}
  - {tree: "[-1,0,0,1,3,4,5,6]", use-head: true, stop-threshold: 0.55, min-depth: 1, int8-draft: true}
  - {tree: "[-1,0,0,1,3,4,5,6]", stop-threshold: 0.85, min-depth: 1, int8-draft: true}
out: runs/specdecpp-timing.json
