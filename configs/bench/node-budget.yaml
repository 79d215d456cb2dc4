# 14 candidates, spent on a chain and on trees, with and without replacement.
version: 1
experiment: sweep
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json]
limit: 8
max-new-tokens: 64
temperature: 1
compare:
  - chain:14
  - {tree: [2x1x1x1x1x1x1, 2x2x1x1, 2x2x2, 7x1], verifier: [without_replacement, with_replacement]}
work: runs/answers-smollm2-360m
out: runs/node-budget.json
plot: runs/node-budget.png
