"""Fitting prompts to the device: batches, memory and compiled programs."""
