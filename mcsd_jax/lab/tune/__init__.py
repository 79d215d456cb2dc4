"""Judging plans on stored answers, with no call of the target."""
