"""Fitting prompts to the device: slots, admission, prefixes, memory and compiled programs."""
