# The sweep of SpecDec++ on its own pair, after train-head-llama-2-70b.yaml. Not run here.
version: 1
experiment: sweep
target-model: meta-llama/Llama-2-70b-chat-hf
draft-model: meta-llama/Llama-2-7b-chat-hf
mesh: 1x8
head: runs/head-llama-2-70b
prompts: [data/alpaca_seed_tasks.jsonl, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
template: ["{prompt}", "{prompt}\nWork through it step by step.", "Complete this Python function:\n\n{prompt}"]
limit: 150
max-new-tokens: 512
temperature: 1
top-k: 50
top-p: 1
compare:
  - {tree: ["chain:2", "chain:4", "chain:6", "chain:8", "chain:10", "chain:12", "chain:14"]}
  - {tree: "chain:20", use-head: true, stop-threshold: [0.1, 0.3, 0.5, 0.7, 0.9]}
out: runs/specdecpp-llama-2-70b.json
plot: runs/specdecpp-llama-2-70b.png
