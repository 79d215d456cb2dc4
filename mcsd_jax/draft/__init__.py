"""Ways to grow a tree of candidates. `base` states the contract."""
