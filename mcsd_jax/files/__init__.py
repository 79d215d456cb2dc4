"""Prompt files, and writes that lose nothing."""
