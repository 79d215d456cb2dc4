"""The corpus of the target's answers, which training, tuning and the experiments all read."""
