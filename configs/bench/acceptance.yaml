# Acceptance against the number of candidates, for each rule, beside the bound for independent draws.
version: 1
experiment: acceptance
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json]
limit: 8
max-new-tokens: 64
temperature: [0, 1]
work: runs/answers-smollm2-360m
out: runs/acceptance.json
plot: runs/acceptance.png
