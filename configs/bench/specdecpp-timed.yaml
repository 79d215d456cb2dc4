# SpecDec++'s stopping against fixed chains, timed on whole answers. First train a small head:
#   mcsd train-head --config configs/quick/train-head.yaml \
#     --target-model HuggingFaceTB/SmolLM2-1.7B-Instruct --out runs/quick-head-1.7b
version: 1
experiment: time
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
head: runs/quick-head-1.7b
prompts: configs/quick/prompts.jsonl
limit: 6  # the head is trained on later rows
max-new-tokens: 48
temperature: 1
compare:
  - {tree: ["chain:2", "chain:3", "chain:5"]}
  - {tree: "chain:7", use-head: true, stop-threshold: [0.5, 0.7], min-depth: 1}
out: runs/specdecpp-timed.json
