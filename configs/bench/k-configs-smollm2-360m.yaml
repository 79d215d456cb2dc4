# Tokens per call and speed-up by k-configuration, with the paper's method alone.
version: 1
experiment: sweep  # or time, for whole answers
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json]
limit: 8
max-new-tokens: 64
temperature: [0, 1]
compare: [1x1x1, 2x1x1, 2x2x1, 4x2x2]
work: runs/answers-smollm2-360m
out: runs/k-configs-smollm2-360m.json
plot: runs/k-configs-smollm2-360m.png
