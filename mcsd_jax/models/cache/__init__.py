"""What a model remembers of its tokens. No other folder knows how that is laid out."""
