# What the stronger rules gain over the paper's, on the automatic tree and on a fixed one of as many nodes.
version: 1
experiment: rules
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
limit: 3
max-new-tokens: 48
temperature: 1
compare:
  - tree: "dynamic:size=8,depth=7,beam=2"
    verifier: [without_replacement, traversal]
    stop-threshold: 0.7
    min-depth: 1
    int8-draft: true
  - {tree: "[-1,0,0,1,1,3,5,6]", verifier: [without_replacement, traversal, univer], int8-draft: true}
out: runs/rules.json
