# The paper's 4x2x2 against dynamic trees of 8 nodes and of its own 29, on the rows of bench/smollm2-1.7b.yaml.
version: 1
experiment: sweep
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
limit: 3
temperature: [0, 1]
compare:
  - 4x2x2
  - {tree: "dynamic:size=8,depth=7,beam=2", stop-threshold: 0.7, min-depth: 1, int8-draft: true}
  - {tree: "dynamic:size=29,depth=8,beam=4", stop-threshold: 0.95, int8-draft: true}
work: runs/answers-smollm2-1.7b
out: runs/dynamic-trees.json
