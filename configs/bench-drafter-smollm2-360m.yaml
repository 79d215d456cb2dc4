# The drafter of train-drafter-smollm2-360m.yaml, on questions that it never saw. About 4 minutes on 2 cores.
version: 1
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: runs/drafter-smollm2-360m
prompts: [data/gsm8k_test.jsonl]
limit: 10
max-new-tokens: 128
temperature: [0, 1]
