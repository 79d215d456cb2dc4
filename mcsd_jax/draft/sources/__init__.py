"""Sources of the logits that candidates are drawn from. `base` states the contract."""
