# A short run that fits SmolLM2 135M to 360M. docs/performance.md says where the prompt files come from.
version: 1
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz, data/wmt_ende.json]
skip: 40  # the first 20 rows are the benchmark's, and the next 20 are for tuning
limit: 32
max-prompt-tokens: 256
loss: tv
learning-rate: 5e-5
out: runs/draft-smollm2-360m
