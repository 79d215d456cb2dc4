"""Loading and saving models, drafters and heads: Hugging Face checkpoints, GGUF files and our own Orbax saves."""
