"""Estimates the speed of plans from stored answers, without generating them again, and searches for the fastest."""
