# Multi-Candidate Speculative Decoding on one of its own pairs. Not run here: it needs an accelerator.
# A model that is published only as .bin files must go through mcsd convert first; then name its folder.
version: 1
target-model: huggyllama/llama-13b
draft-model: JackFram/llama-68m
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json]
no-chat: true
fp16: true
temperature: [0, 1]
top-k: 0
top-p: 1
compare:
  - {tree: [1x1x1, 2x2x1, 4x2x2, 8x2x1x1], verifier: [without_replacement, with_replacement]}
out: runs/mcsd-llama-13b.json
plot: runs/mcsd-llama-13b.png
