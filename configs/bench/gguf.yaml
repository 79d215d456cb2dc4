# The default plan beside plain decoding, on GGUF files. docs/performance.md says how to make them.
version: 1
target-model: models/1.7B-Q4_K_M.gguf
draft-model: models/135M-Q8_0.gguf
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
limit: 2
max-new-tokens: 128
temperature: [0, 1]
tree: auto
