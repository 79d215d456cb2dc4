# An acceptance head for SmolLM2 135M drafting for 1.7B. docs/performance.md says where the prompt files come from.
version: 1
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz, data/wmt_ende.json]
skip: 40  # the first 20 rows are the benchmark's, and the next 20 are for tuning
limit: 20
max-new-tokens: 96
batch-size: 20
out: runs/head-smollm2-1.7b
