# The headline table of docs/performance.md, which says how to make the files. Name the target with --target-model.
version: 1
draft-model: models/135M-Q8_0.gguf
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
limit: 2
max-new-tokens: 128
temperature: [0, 1]
tree: auto
