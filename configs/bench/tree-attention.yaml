# Tree attention against scoring each candidate as its own sequence (--disable-tree-attn): time and memory.
version: 1
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl]
limit: 3
max-new-tokens: 64
temperature: 0
compare:
  - {tree: [2x2x1, 4x2x2], tree-attention: [true, false]}
out: runs/tree-attention.json
plot: runs/tree-attention.png
