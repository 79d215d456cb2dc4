"""Requests in, updates out: slots, admission, cached prefixes, memory and compiled programs."""
