"""Adapters for other libraries. Each needs the extra of its own name."""
