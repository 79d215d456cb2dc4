# An EAGLE-3 drafter for SmolLM2 360M on school mathematics, sized for a CPU. docs/performance.md says where the prompts come from.
version: 1
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
prompts: [data/gsm8k_train_first1000.jsonl]
max-new-tokens: 160
batch-size: 32
vocabulary: 2048
steps: 2
epochs: 3
rows-per-step: 2
out: runs/drafter-smollm2-360m
