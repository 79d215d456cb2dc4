"""KV caches and recurrent states. No other folder knows how their arrays are laid out."""
