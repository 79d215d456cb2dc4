"""Benchmarks: systems timed side by side on real prompts, and the cost of single steps."""
