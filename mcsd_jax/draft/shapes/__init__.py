"""Shapes of trees, which decide where candidates go. `base` states the contract."""
