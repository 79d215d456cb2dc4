# Beside transformers. docs/performance.md says where the prompt files come from. About 30 minutes on 2 cores.
version: 1
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
limit: 3
max-new-tokens: 128
temperature: [0, 1]
tree: auto
peers: [assisted]
out: runs/bench-smollm2-1.7b.json
