# SmolLM2 135M drafting for 1.7B. For mcsd generate and mcsd bench.
version: 1
target-model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft-model: HuggingFaceTB/SmolLM2-135M-Instruct
