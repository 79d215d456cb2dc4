# What each technique adds, by call counts, on the rows of bench/smollm2-1.7b.yaml.
version: 1
experiment: sweep
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/wmt_ende.json, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
limit: 3
temperature: 0
compare:
  - {lookup: true}
  - chain:3
  - {tree: ["chain:3", "chain:5", "chain:7"], int8-draft: true}
  - {tree: &automatic "dynamic:size=8,depth=7,beam=2", stop-threshold: 0.8, min-depth: 1, int8-draft: true, lookup: [false, true]}
  - {tree: *automatic, stop-threshold: 0.8, min-depth: 1, int8-draft: true, draft-vocabulary: 24576}
work: runs/answers-smollm2-1.7b
out: runs/techniques.json
