"""The loop: its state, one round, and the drivers that repeat it."""
