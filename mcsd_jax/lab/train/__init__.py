"""Training on the target's own answers: acceptance heads, and better drafts."""
