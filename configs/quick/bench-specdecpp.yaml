# SpecDec++'s comparison of fixed lengths with a head's thresholds. Run train-head.yaml first.
version: 1
experiment: sweep
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
head: runs/quick-head
prompts: configs/quick/prompts.jsonl
limit: 8
max-new-tokens: 48
temperature: 1
compare:
  - {tree: ["chain:3", "chain:8"]}
  - {tree: "chain:8", use-head: true, stop-threshold: [0.5, 0.7]}
work: runs/quick-answers
out: runs/quick-specdecpp.json
