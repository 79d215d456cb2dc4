"""GGUF, the format of llama.cpp: one file, or a few, with a model's weights, config, tokenizer and chat template."""
