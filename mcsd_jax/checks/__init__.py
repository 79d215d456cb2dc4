"""Checks that a user's own model, rule or drafter keeps the output exact."""
