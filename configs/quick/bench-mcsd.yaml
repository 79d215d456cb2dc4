# The multi-candidate paper's k-configurations, on the prompts beside this file.
version: 1
experiment: sweep
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: configs/quick/prompts.jsonl
limit: 8
max-new-tokens: 48
temperature: 1
compare: [1x1x1, 2x2x1]
work: runs/quick-answers
out: runs/quick-mcsd.json
