"""Tokenizers, chat templates, and the way back from tokens to text."""
