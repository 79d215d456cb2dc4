"""Research tools: the corpus of answers, replays, tuning, training and benchmarks."""
