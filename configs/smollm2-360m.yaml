# SmolLM2 135M drafting for 360M. For mcsd generate and mcsd bench.
version: 1
target-model: HuggingFaceTB/SmolLM2-360M-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
