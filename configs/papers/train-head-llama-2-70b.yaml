# The head of SpecDec++, by its own recipe and on its own pair. Not run here: it needs several accelerators.
version: 1
target-model: meta-llama/Llama-2-70b-chat-hf
draft-model: meta-llama/Llama-2-7b-chat-hf
mesh: 1x8
prompts: [data/alpaca_data.json]  # the full Alpaca set
max-new-tokens: 512
top-k: 50
rejection-weight: 6
mixing-ratio: 0.15
no-calibration: true
no-confidence: true
out: runs/head-llama-2-70b
