# An acceptance head for bench/specdecpp-paper-grid.yaml, with its templates and sampling settings.
version: 1
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
prompts: [data/alpaca_seed_tasks.jsonl, data/gsm8k_test.jsonl, data/HumanEval.jsonl.gz]
template: ["{prompt}", "{prompt}\nWork through it step by step.", "Complete this Python function:\n\n{prompt}"]
skip: 40  # the rows before are for benchmarks
limit: 32
top-k: 50
judges: fed
out: runs/head-smollm2-360m
